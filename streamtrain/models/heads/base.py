"""The base class of heads. A head defines an output's layers, loss and metric, and chooses its action."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import keras
import tensorflow as tf

from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.data.task import Label
from streamtrain.models import scaling
from streamtrain.models.layers.core import Denormalize, StepShape
from streamtrain.runtime.signature import OutputPort, Signature
from streamtrain.settings.definitions import Settings

_SMALLEST_PROBABILITY = 1e-7


@dataclass(frozen=True)
class HeadBuilder:
    """What `Head.build` needs to make the layers of one output."""

    label: Label
    settings: Settings
    unique_name: Callable[[str], str]

    def layer_name(self, suffix: str) -> str:
        return self.unique_name(f"{self.label.output.name}_{suffix}")

    def linear(self, features: Any) -> Any:
        """A dense layer from the features to `[B, T, *label.raw_shape]`."""
        shape = self.label.raw_shape
        values = keras.layers.Dense(math.prod(shape), name=self.layer_name("head"))(features)
        return values if len(shape) == 1 else StepShape(shape, name=self.layer_name("shape"))(values)

    def denormalizer(self) -> Denormalize:
        """A new layer that converts normalised values to the label's units."""
        return scaling.denormalizer(self.label, self.settings.normalize, self.layer_name("units"))


class Head(ABC):
    """One output of a model. Its methods take `[N, ...]` tensors, with one row per step.

    `raw` is what the model gives for the output. The defaults suit a continuous label.
    """

    metric_name = "mae"
    metric_in_training = True  # False if `choose` is too slow to run in every update
    tolerance = 0.0  # for its actions in the twin and export checks, if that check's own is too tight
    activation: str | None = None  # the TensorFlow op that a user's model ends in if it gives probabilities

    def __init__(self, port: OutputPort, model: keras.Model) -> None:
        self.port = port

    @classmethod
    def build(cls, builder: HeadBuilder, features: Any) -> Any:
        """Add the head's layers after the `[B, T, ...]` features, and return the raw output."""
        return builder.denormalizer()(builder.linear(features))

    @classmethod
    def fits(cls, label: Label, step: tuple[int, ...]) -> bool:
        """Whether a raw output with this shape per step can predict the label."""
        return math.prod(step) == label.field.size

    @abstractmethod
    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        """The `[N]` losses. `present` masks the label's elements, as in `step_means`."""

    def choose(self, raw: Any, noise: Any = None) -> Any:
        """The prediction, in the label's shape and units. Any randomness must come from `noise`."""
        return raw

    def to_action(self, chosen: Any) -> Any:
        """Convert what `choose` gave, or an average of that over chunks, to the label's shape and units."""
        return chosen

    def metric(self, chosen: Any, label: Any) -> Any:
        """The metric of each element of the prediction."""
        return tf.abs(chosen - tf.cast(label, chosen.dtype))

    def adapt(self, label: Label) -> None:  # noqa: B027
        """Adjust to this run's labels, after `--init-from` has loaded another run's weights."""


def head_class(name: str) -> type[Head]:
    return resolve_name(HEAD_KINDS[name].head_class)


def class_of(port: OutputPort) -> type[Head]:
    return resolve_name(f"{__package__}.decoded:DecodedHead") if port.decoded else head_class(port.head)


def heads_of(model: keras.Model, signature: Signature) -> dict[str, Head]:
    return {port.name: class_of(port)(port, model) for port in signature.outputs}


def step_means(values: Any, present: Any) -> Any:
    """Average `[N, ...]` values to `[N]`, over the elements where `present` is true (all, if it is None)."""
    values = values if values.dtype.is_floating else tf.cast(values, tf.float32)
    axes = list(range(1, values.shape.rank))
    if present is None:
        return tf.reduce_mean(values, axes)
    total = tf.reduce_sum(tf.where(present, values, 0), axes)
    return total / tf.reduce_sum(tf.cast(present, values.dtype), axes)


def safe_log(probabilities: Any) -> Any:
    return tf.math.log(tf.maximum(probabilities, _SMALLEST_PROBABILITY))
