"""Each kind of output: its loss, its metric, and how its raw value becomes an action."""

from abc import ABC, abstractmethod
from typing import Any

import keras
import tensorflow as tf

from streamtrain.models.compat import all_layers
from streamtrain.models.heads.densities import Density
from streamtrain.models.layers.core import output_scalings
from streamtrain.runtime.signature import OutputPort, Signature

_SMALLEST_PROBABILITY = 1e-7


def step_means(values: Any, present: Any) -> Any:
    """`[N, ...]` to `[N]`, over the elements that are `present`. None stands for all."""
    values = values if values.dtype.is_floating else tf.cast(values, tf.float32)
    axes = list(range(1, values.shape.rank))
    if present is None:
        return tf.reduce_mean(values, axes)
    return tf.reduce_sum(tf.where(present, values, 0), axes) / tf.reduce_sum(
        tf.cast(present, values.dtype), axes
    )


class Head(ABC):
    """Works on `[N, ...]` rows, one for each step."""

    metric_name: str

    def __init__(self, port: OutputPort, model: keras.Model) -> None:
        self.port = port

    @abstractmethod
    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        """`[N]`. `present` is as for `step_means`."""

    @abstractmethod
    def choose(self, raw: Any, noise: Any = None) -> Any:
        """A value in the shape and units of the label."""

    @abstractmethod
    def metric(self, chosen: Any, label: Any) -> Any:
        """For each element."""


class _Continuous(Head):
    """If the output ends in `Denormalize`, its error enters the loss in that layer's units."""

    metric_name = "mae"  # in the data's own units

    def __init__(self, port: OutputPort, model: keras.Model) -> None:
        super().__init__(port, model)
        scaling = output_scalings(model).get(port.name)
        self._unit = 1.0 if scaling is None else scaling.unit

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        error = tf.cast((raw - tf.cast(label, raw.dtype)) / tf.cast(self._unit, raw.dtype), tf.float32)
        return step_means(tf.square(error) if self.port.head == "mse" else tf.abs(error), present)

    def choose(self, raw: Any, noise: Any = None) -> Any:
        return raw

    def metric(self, chosen: Any, label: Any) -> Any:
        return tf.abs(chosen - tf.cast(label, chosen.dtype))


class _Sampling(_Continuous):
    def __init__(self, port: OutputPort, model: keras.Model) -> None:
        super().__init__(port, model)
        self._density = densities(model)[port.name]

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        return self._density.loss(raw, label, tf.ones_like(label) if present is None else present, training)

    def choose(self, raw: Any, noise: Any = None) -> Any:
        return self._density.sample(raw, noise)


class _Categorical(Head):
    metric_name = "accuracy"

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        logits = _log(raw) if self.port.probabilities else raw
        return step_means(
            tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(label, tf.int32), logits), present
        )

    def choose(self, raw: Any, noise: Any = None) -> Any:
        return tf.argmax(raw, axis=-1)

    def metric(self, chosen: Any, label: Any) -> Any:
        return chosen == tf.cast(label, tf.int64)


class _Binary(Head):
    metric_name = "accuracy"

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        logits = _log(raw) - _log(1 - raw) if self.port.probabilities else raw
        return step_means(tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(label, raw.dtype), logits), present)

    def choose(self, raw: Any, noise: Any = None) -> Any:
        chosen = raw > (0.5 if self.port.probabilities else 0.0)
        return tf.cast(chosen, tf.float32 if "float" in self.port.dtype else tf.int64)

    def metric(self, chosen: Any, label: Any) -> Any:
        return (chosen > 0) == (tf.cast(label, tf.float32) > 0.5)


def _log(probabilities: Any) -> Any:
    return tf.math.log(tf.maximum(probabilities, _SMALLEST_PROBABILITY))


_HEADS: dict[str, type[Head]] = {
    "mse": _Continuous,
    "l1": _Continuous,
    "categorical": _Categorical,
    "binary": _Binary,
    "mixture": _Sampling,
    "flow": _Sampling,
}


def densities(model: keras.Model) -> dict[str, Density]:
    return {layer.output_name: layer for layer in all_layers(model) if isinstance(layer, Density)}


def heads_of(model: keras.Model, signature: Signature) -> dict[str, Head]:
    return {port.name: _HEADS[port.head](port, model) for port in signature.outputs}
