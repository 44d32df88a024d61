"""The progress of an online run."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from streamtrain.algorithms.options import RoundOptions
from streamtrain.runs.checkpoints import Checkpoint
from streamtrain.runs.progress import Progress
from streamtrain.settings.definitions import Settings


@dataclass
class RoundProgress(Progress):
    """An epoch is a round, and `position` counts within it. `steps` and `episodes` count those collected."""

    most_episodes: int | None = None
    streak: int | None = None  # successes in a row that end the run
    steps_before: int = 0  # `steps` before the latest round
    episodes_before: int = 0
    broken: int = 0  # episodes that a simulator error ended
    logs: dict[str, float] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, start: Checkpoint | None, options: RoundOptions) -> Self:
        limits = {"most_episodes": options.episodes, "streak": getattr(options, "streak", None)}
        return cls(**(start.state["progress"] if start else {"layout": "", "per_epoch": 1}) | limits)

    @property
    def place(self) -> int:
        return self.position

    @property
    def epoch_is_complete(self) -> bool:
        return self.position >= self.per_epoch

    def begin_round(self, episodes: int, steps: int) -> None:
        self.episodes_before, self.steps_before = self.episodes, self.steps
        self.episodes += episodes
        self.steps += steps

    def close_epoch(self) -> None:
        super().close_epoch()
        self.position = 0

    def counters(self) -> dict[str, int]:
        return super().counters() | {"epoch": self.epochs + bool(self.position)}

    def asked(self, settings: Settings) -> int:
        return (settings.steps or 0) + (self.most_episodes or 0) + (self.streak or 0)

    def done(self, settings: Settings) -> float:
        """The fraction of the run that is done. A round's steps count gradually, as its updates are made."""
        before, after = self._shares(settings)
        return before + (after - before) * self.position / self.per_epoch if self.position else after

    def undone(self, settings: Settings) -> str:
        share = 1 - self.done(settings)
        total, unit = (settings.steps, "steps") if settings.steps else (self.most_episodes or 0, "episodes")
        return f"{round(share * total):,} of {total:,} {unit} ({share:.0%})"

    def is_over(self, settings: Settings) -> bool:
        return (not self.position and self.done(settings) >= 1) or self.ended_at == self.asked(settings)

    def has_crossed(self, parts: int, settings: Settings) -> bool:
        """Whether the latest round crossed the end of one of `parts` equal parts of the run."""
        before, after = self._shares(settings)
        return int(before * parts) < int(after * parts)

    def is_at_one_of(self, parts: int, settings: Settings, epochs: int | None) -> bool:
        return (self.epoch_is_complete or not self.position) and self.has_crossed(parts, settings)

    def _shares(self, settings: Settings) -> list[float]:
        return [
            min(1.0, max(steps / (settings.steps or math.inf), episodes / (self.most_episodes or math.inf)))
            for steps, episodes in ((self.steps_before, self.episodes_before), (self.steps, self.episodes))
        ]
