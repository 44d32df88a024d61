"""The recipe while it is being chosen: what is known about the data, and the choices so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from streamtrain.data.examples import GOAL_PREFIX, ExampleReader, label_key
from streamtrain.data.fields import Output, image_layout
from streamtrain.data.metadata import Metadata
from streamtrain.data.sample import Sample
from streamtrain.errors import printable
from streamtrain.formats.embeddings import embeddings_behind
from streamtrain.settings.definitions import Settings
from streamtrain.settings.own_objects import name_and_source
from streamtrain.settings.resolve import overridden


@dataclass(frozen=True)
class Choice:
    reason: str  # one line: what was found, and what follows from it. Empty for a fixed part of the recipe
    settings: dict[str, Any]


@dataclass
class Draft:
    """
    Attributes:
        given: the settings that the user gave, or that `--init-from` took over. They win.
        reader: reads the inputs and single-step labels.
        free_heads: the outputs whose head the user did not give.
        episodes: the number of training episodes, of which `sample` holds some.
    """

    given: Mapping[str, Any]
    reader: ExampleReader
    free_heads: frozenset[str]
    sample: Sample
    episodes: int
    metadata: Metadata
    choices: list[Choice] = field(default_factory=list)

    def choose(self, reason: str, **settings: Any) -> None:
        """Record a choice of those settings that are not given. If the first is given, drop the choice."""
        if next(iter(settings)) not in self.given:
            own = {name: value for name, value in settings.items() if name not in self.given}
            self.choices.append(Choice(reason, own))

    def note(self, reason: str) -> None:
        self.choices.append(Choice(reason, {}))

    @property
    def reasons(self) -> list[str]:
        return [printable(choice.reason) for choice in self.choices if choice.reason]

    @property
    def values(self) -> dict[str, Any]:
        """The chosen settings. Lists and dicts of several choices are joined."""
        values: dict[str, Any] = {}
        for choice in self.choices:
            for name, value in choice.settings.items():
                if isinstance(value, dict):
                    value = values.get(name, {}) | value
                elif isinstance(value, list):
                    value = [*values.get(name, []), *value]
                values[name] = value
        return values

    def __getitem__(self, name: str) -> Any:
        """A setting as it stands: given, chosen, or its default."""
        return overridden(Settings().to_values() | self.values, self.given).get(name)

    @cached_property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.sample.episodes]

    @property
    def steps(self) -> int:
        """The number of training steps; an estimate if the sample holds only some of the episodes."""
        return round(sum(self.lengths) / len(self.lengths) * self.episodes)

    @cached_property
    def cameras(self) -> list[str]:
        return [name for name in self.reader.inputs if image_layout(name, self.reader.spec[name])]

    @cached_property
    def embedded(self) -> list[str]:
        """The inputs that hold an encoder's features of a camera."""
        embeddings = embeddings_behind(self.reader.loader)
        cameras = embeddings.record["cameras"] if embeddings else ()
        return [name for name in self.reader.inputs if name.removeprefix(GOAL_PREFIX) in cameras]

    @property
    def sees(self) -> bool:
        return bool(self.cameras or self.embedded)

    @property
    def states(self) -> list[str]:
        """The sampled inputs that are scaled, rather than embedded."""
        ids = self["ids"]
        sampled = (it for it in self.reader.inputs if it in self.sample and it not in self.embedded)
        return [name for name in sampled if name.removeprefix(GOAL_PREFIX) not in ids]

    @cached_property
    def continuous(self) -> list[Output]:
        return [output for output in self.reader.outputs if not output.kind.discrete]

    @cached_property
    def commands(self) -> list[Output]:
        """The continuous outputs that are small enough to be sampled and decoded."""
        return [output for output in self.continuous if label_key(output.name) in self.sample]

    @cached_property
    def may_decode(self) -> bool:
        """False if a command has a loss of the user's own, which needs a plain prediction."""
        named = {name_and_source(entry)[0] for entry in self["loss"]}
        return not any("" in named or output.name in named for output in self.commands)
