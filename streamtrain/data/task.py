"""What a model has to learn: its inputs, its labels, and their statistics."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import numpy as np

from streamtrain.data.coding import Coding
from streamtrain.data.examples import GOAL_PREFIX, ExampleReader, label_key
from streamtrain.data.fields import FieldSpec, Output, Spec
from streamtrain.data.sample import Sample
from streamtrain.data.statistics import CONSTANT_STD, Moments, Statistics
from streamtrain.data.text import TextEncoder
from streamtrain.errors import StreamtrainError, listing, warn

_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Label:
    output: Output
    field: FieldSpec  # with the axis of a chunk, if any
    moments: Moments  # of the training split
    classes: int  # 0 unless categorical

    @property
    def step_moments(self) -> Moments:
        """The moments of one step, which are those of a chunk's first."""
        return self.moments.mapped(lambda it: it[0]) if self.output.chunk else self.moments

    @property
    def raw_shape(self) -> tuple[int, ...]:
        """The shape of the model's output for one step: a value per element, or a logit per class."""
        return (*self.field.shape, self.classes) if self.classes else self.field.shape

    @property
    def action_shape(self) -> tuple[int, ...]:
        return self.field.shape[1:] if self.output.chunk else self.field.shape


@dataclass(frozen=True)
class Task:
    inputs: Spec
    labels: dict[str, Label]
    statistics: Statistics  # of the training split; uint8 images have none
    embedded: frozenset[str] = frozenset()  # the inputs that hold an encoder's features instead of an image
    codings: Mapping[str, Coding] = field(default_factory=dict)  # of the inputs that hold rotations
    sample: Sample | None = None  # only if an output is continuous, or a setting needs it
    encoders: Mapping[str, TextEncoder] = field(default_factory=dict)  # of the text inputs


def define_task(
    reader: ExampleReader, training: Statistics, validation: Statistics, embedded: Collection[str] = ()
) -> Task:
    """Make the task. `validation` is used only to count classes and to check that labels suit their heads."""
    labels = {}
    for output in reader.outputs:
        key = label_key(output.name)
        if key not in training:
            raise StreamtrainError(f"output {output} has no label: every episode is too short for its shift")
        classes = check_label(output, training[key].merged(validation.get(key)))
        labels[output.name] = Label(output, reader.spec[key], training[key], classes)
    inputs = {name: reader.spec[name] for name in reader.inputs}
    features = frozenset(name for name in inputs if name.removeprefix(GOAL_PREFIX) in embedded)
    return Task(inputs, labels, training, features, encoders=reader.encoders)


def method_for(choices: Mapping[str, str], *names: str) -> str:
    """The `--normalize` method of a field with these names. An exact name wins over a pattern."""
    names += (names[0].removeprefix(GOAL_PREFIX),)
    exact = (choices[name] for name in names if name in choices)
    matching = (how for pattern, how in choices.items() if any(fnmatchcase(name, pattern) for name in names))
    return next(exact, None) or next(matching, "standard")


def with_sample(task: Task, sample: Sample, normalize: Mapping[str, str]) -> Task:
    """Add the sample to a task, and take the glitches out of the statistics of fields with robust scaling."""
    statistics, labels = dict(task.statistics), dict(task.labels)
    for name in task.inputs:
        if name in sample and method_for(normalize, name) == "robust":
            statistics[name] = statistics[name].without_glitches(sample.stored(name), sample.rows(name))
    for name, label in task.labels.items():
        is_robust = method_for(normalize, name, label.output.field) == "robust"
        if is_robust and label_key(name) in sample and not label.output.relative:
            rows = sample.stored(label_key(name)), sample.rows(label_key(name))
            labels[name] = replace(label, moments=label.moments.without_glitches(*rows))
    return replace(task, statistics=statistics, labels=labels, sample=sample)


def check_label(output: Output, moments: Moments) -> int:
    """Check that a label's values suit its head. Return its number of classes, or 0 if it has none."""
    low, high = moments.low.min(), moments.high.max()
    found = (
        f"{output.field} holds {'whole' if moments.whole else 'fractional'} values from {low:g} to {high:g}"
    )
    remedy = f"Use :mse instead of :{output.head}, or convert the field in a loader's format()."
    if output.kind.labels == "flags" and (low < 0 or high > 1):
        raise StreamtrainError(f"output {output} needs labels from 0 to 1, but {found}. {remedy}")
    if output.kind.labels != "classes":
        return 0
    if not moments.whole or low < 0 or high >= _MOST_CLASSES:
        raise StreamtrainError(f"output {output} needs class indices 0, 1, 2..., but {found}. {remedy}")
    return max(2, int(high) + 1)


def warn_of_constant_columns(scaled: Statistics) -> None:
    ignored: list[str] = []
    amplified: list[str] = []
    for name, moments in scaled.items():
        for index in np.argwhere(np.atleast_1d(moments.std <= CONSTANT_STD)).tolist():
            column = f"{name}{index}" if np.ndim(moments.std) else name
            (ignored if np.atleast_1d(moments.constant)[tuple(index)] else amplified).append(column)
    if ignored:
        warn(
            f"constant or nearly so in the training data, and so ignored when normalising: {listing(ignored)}"
        )
    if amplified:
        warn(
            f"nearly constant (spread below {CONSTANT_STD:g}), "
            f"and scaled up, noise included: {listing(amplified)}"
        )
