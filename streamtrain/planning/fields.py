"""Chooses and checks the input and output fields of a run."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial

from streamtrain.data.coding import Coding
from streamtrain.data.dataset import Dataset, unreadable_fields
from streamtrain.data.defaults import role
from streamtrain.data.examples import GOAL_PREFIX, ExampleReader
from streamtrain.data.fields import Output, Spec, check_inputs, check_numeric, image_layout, is_colour
from streamtrain.data.health.blank_cameras import blank_cameras
from streamtrain.data.loader import EpisodeLoader
from streamtrain.data.text import TextCoding, TextEncoder
from streamtrain.errors import StreamtrainError, listing, printable, unknown, warn
from streamtrain.formats.blend import OWN_FIELDS, SOURCE_FIELD, SOURCE_SPEC, Blend, source_labels
from streamtrain.planning.codings import with_codings
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import flag
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import map_episodes

_REASONS = {  # by the role of a field that is left out
    "future": "known only after the action",
    "reward": "known only after the action",
    "flag": "known only after the action",
    "bookkeeping": "bookkeeping",
    "action": "not among the --outputs",
}
_NO_WORDS = TextEncoder(TextCoding(1))  # for reading episodes before there is a vocabulary


@dataclass(frozen=True)
class Fields:
    inputs: tuple[str, ...]
    outputs: tuple[Output, ...]
    history: int
    notes: tuple[str, ...]
    no_loss: str | None
    goals: tuple[str, ...]
    random_goals: bool
    codings: Mapping[str, Coding]  # of the inputs that hold rotations
    given_heads: frozenset[str] = frozenset()  # the outputs whose head the user named
    given_inputs: bool = True  # they are not the format's defaults
    blank: dict[str, str] = field(default_factory=dict)  # the cameras that are not default inputs, and why
    encoders: Mapping[str, TextEncoder] = field(default_factory=dict)  # of the text inputs, once chosen

    @classmethod
    def of_run(cls, settings: Settings, spec: Spec, no_loss: str | None) -> "Fields":
        """The fields of a run whose inputs and outputs are already resolved in its settings."""
        outputs, codings = _outputs(settings, spec)
        history, random_goals = settings.history or 1, settings.goal_frame == "later"
        return cls(settings.inputs, outputs, history, (), no_loss, settings.goal, random_goals, codings)

    def reader(self, loader: EpisodeLoader, spec: Spec) -> ExampleReader:
        extra = [SOURCE_FIELD] if source_labels(loader) else []
        spec = spec | dict.fromkeys(extra, SOURCE_SPEC)
        encoders = {name: self.encoders.get(name, _NO_WORDS) for name in self.texts(spec)}
        goals = self.goals, self.random_goals
        return ExampleReader(loader, spec, self.inputs, self.outputs, self.no_loss, *goals, extra, encoders)

    def texts(self, spec: Spec) -> list[str]:
        return [name for name in self.inputs if spec[name].is_text]

    def plain(self) -> "Fields":
        """A copy without chunks, relative labels or goals, so that each label is read as it is stored."""
        outputs = tuple(replace(output, chunk=0, relative=None) for output in self.outputs)
        return replace(self, outputs=outputs, goals=())

    def left_out(self, dataset: Dataset) -> dict[str, str]:
        """The fields that the run uses in no way, each with the reason."""
        used = {*self.goals, *self.inputs, *(it.field for it in self.outputs), *filter(None, [self.no_loss])}
        if isinstance(dataset.loader, Blend):
            used |= {*OWN_FIELDS, *dataset.loader.made_from(used)}
        other = "not among the --inputs" if self.given_inputs else "not a default input; see --inputs"
        return {
            name: self.blank.get(name) or (_REASONS.get(role(name), other) if own.is_numeric else "text")
            for name, own in dataset.spec.items()
            if name not in used
        }


def left_out_text(reasons: Mapping[str, str]) -> str:
    """A line for each reason, with its fields."""
    return "\n".join(
        f"{listing((printable(name) for name in reasons if reasons[name] == reason), 30)} ({reason})"
        for reason in dict.fromkeys(reasons.values())
    )


def without_blank_cameras(pool: Pool, dataset: Dataset, fields: Fields, settings: Settings) -> Fields:
    """Drop from the default inputs the cameras that never change, unless a setting needs them."""
    if fields.given_inputs:
        return fields
    inputs = {name: dataset.spec[name] for name in fields.inputs}
    blank = blank_cameras(dataset.loader, inputs, dataset.episode_keys, partial(map_episodes, pool))
    blank = {name: reason for name, reason in blank.items() if name not in fields.goals}
    fewer = replace(fields, inputs=tuple(name for name in inputs if name not in blank), blank=blank)
    try:
        _check_uses(fewer, settings, dataset.spec)
    except StreamtrainError:
        return fields
    return fewer


def check_named_fields(dataset: Dataset, settings: Settings) -> None:
    for name, error in unreadable_fields(dataset).items():
        if name in settings.inputs or name in settings.outputs:
            raise error
    if isinstance(dataset.loader, Blend):
        for text in (*settings.inputs, *settings.goal, *settings.outputs):
            dataset.loader.check_shared(re.split(r"[\[@:]", text.rpartition("=")[2])[0])
    check_inputs(settings.inputs, dataset.spec)
    check_numeric(settings.goal, dataset.spec)
    for text in settings.outputs:
        Output.parse(text, dataset.spec)


def choose_fields(dataset: Dataset, settings: Settings) -> Fields:
    spec = dataset.spec
    defaults = dataset.loader.default_fields(spec)
    if not defaults.outputs:  # a format's advice on that is needless once they are given
        kept = tuple(it for it in defaults.notes if not (settings.outputs and "--outputs" in it))
        defaults = replace(defaults, notes=kept)
    notes = "".join(f" {note}" for note in defaults.notes)
    texts = tuple(settings.outputs or defaults.outputs)
    outputs = tuple(Output.parse(text, spec) for text in texts)
    if not outputs:
        advice = " Say what to predict with --outputs, as FIELD or for the next step's value FIELD@1."
        raise StreamtrainError(
            f"no field looks like an action.{advice * ('@1' not in notes)} "
            f"The fields: {listing(spec, 30)}.{notes}"
        )
    for name, count in Counter(output.name for output in outputs).items():
        if count > 1:
            raise StreamtrainError(
                f"two outputs are called {name!r}. Give them different names, as NAME=FIELD."
            )
    for name in settings.loss_weights.keys() - {output.name for output in outputs}:
        raise StreamtrainError(
            f"--loss-weights: {unknown('output', name, (output.name for output in outputs))}"
        )
    if all(settings.loss_weights.get(output.name) == 0 for output in outputs):
        raise StreamtrainError("--loss-weights leaves nothing to learn: every weight is 0")
    labels = {output.field for output in outputs if output.shift <= 0}
    inputs = tuple(dict.fromkeys(settings.inputs or (name for name in defaults.inputs if name not in labels)))
    if not inputs:
        raise StreamtrainError(
            f"no field looks like an observation. Choose --inputs from: {listing(spec, 30)}.{notes}"
        )
    check_inputs(inputs, spec)
    resolved = replace(settings, inputs=inputs, outputs=texts, history=settings.history or defaults.history)
    named = frozenset(
        it.name for it, text in zip(outputs, texts, strict=True) if Output.names_head(text, spec)
    )
    fields = Fields.of_run(resolved, spec, defaults.no_loss)
    fields = replace(fields, notes=defaults.notes, given_heads=named, given_inputs=bool(settings.inputs))
    _check_uses(fields, settings, spec)
    return fields


def _outputs(settings: Settings, spec: Spec) -> tuple[tuple[Output, ...], dict[str, Coding]]:
    """The outputs, and the codings of the inputs."""
    outputs = [Output.parse(text, spec) for text in settings.outputs]
    continuous = [output.name for output in outputs if not output.kind.discrete]
    if settings.chunk and not continuous:
        raise StreamtrainError("--chunk is for continuous outputs, and there is none")
    chunks = dict.fromkeys(continuous, settings.chunk or 0)
    outputs = [replace(output, chunk=chunks.get(output.name, 0)) for output in outputs]
    seen = {name: spec[name] for name in settings.inputs if spec[name].is_numeric}
    return with_codings(outputs, seen | {GOAL_PREFIX + it: spec[it] for it in settings.goal}, settings, spec)


def _check_uses(fields: Fields, settings: Settings, spec: Spec) -> None:
    """Reject a setting that names a field the run does not use, or that would have no effect."""
    seen = [name for name in (*fields.inputs, *fields.goals) if spec[name].is_numeric]
    for name in settings.grids:
        if name not in settings.ids or len(spec[name].shape if name in spec else ()) < 2:
            raise StreamtrainError(
                f"--grids: {name!r} must be among the --ids, and have a height and a width"
            )
    for name in set(settings.ids) - set(seen):
        raise StreamtrainError(f"--ids: {unknown('input', name, seen)}")
    names = [*seen, *(name for output in fields.outputs for name in (output.name, output.field))]
    for pattern in settings.normalize:
        if not any(name == pattern or fnmatchcase(name, pattern) for name in names):
            raise StreamtrainError(
                f"--normalize: {unknown('input or output', pattern, dict.fromkeys(names))}"
            )
    for name in (GOAL_PREFIX + name for name in fields.goals):
        if name in fields.inputs:
            raise StreamtrainError(f"--goal would make an input {name!r}, and the data has one already")
    for needs, kind, present in (
        (("shift", "crop"), "an image", any(image_layout(name, spec[name]) for name in seen)),
        (("jitter", "encoder"), "a uint8 colour image", any(is_colour(name, spec[name]) for name in seen)),
    ):
        for name in needs:
            if getattr(settings, name) and not present:
                raise StreamtrainError(f"--{name} needs {kind} among the inputs, which are: {listing(seen)}")


def with_instruction(fields: Fields, instruction: str | None, spec: Spec) -> Fields:
    """Add the instruction to inputs that have no text."""
    if instruction is None or fields.texts(spec):
        return fields
    return replace(fields, inputs=(*fields.inputs, instruction))


def check_language(fields: Fields, instruction: str | None, settings: Settings, spec: Spec) -> None:
    """Reject a setting for language that would have no effect."""
    others = [name for name, own in spec.items() if own.is_text]
    remedy = f"Add one to --inputs: {listing(others)}" if others else "The data has no text field."
    for name in ("text_encoder", "text_dropout"):
        if getattr(settings, name) and not fields.texts(spec):
            raise StreamtrainError(f"{flag(name)} needs a text field among the inputs. {remedy}")
    if settings.balance_tasks and not instruction:
        raise StreamtrainError(f"--balance-tasks needs a text field that names each episode's task. {remedy}")


def warn_of_leaks(fields: Fields) -> None:
    for name in fields.inputs:
        if any(output.field == name and output.shift <= 0 for output in fields.outputs):
            warn(f"input {name!r} is also a label, so the model can learn to copy it")
        elif role(name) in ("future", "reward", "flag"):
            warn(
                f"input {name!r} seems to be known only after the action, so a deployed policy would lack it"
            )
