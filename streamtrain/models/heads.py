"""Each kind of output: its loss, its metric, and how its raw value becomes an action."""

from abc import ABC, abstractmethod
from typing import Any

import tensorflow as tf

from streamtrain.runtime.signature import OutputPort

_SMALLEST_PROBABILITY = 1e-7


class Head(ABC):
    """Losses and metrics are per element, with the shape of the label.

    Args:
        unit: what a continuous error is divided by before it enters the loss.
    """

    metric_name: str

    def __init__(self, port: OutputPort, unit: Any = 1.0) -> None:
        self.port = port
        self.unit = unit

    @abstractmethod
    def loss(self, raw: Any, label: Any) -> Any: ...

    @abstractmethod
    def metric(self, raw: Any, label: Any) -> Any: ...

    @abstractmethod
    def action(self, raw: Any) -> Any: ...


class _Continuous(Head):
    metric_name = "mae"  # in the data's own units

    def error(self, raw: Any, label: Any) -> Any:
        return tf.cast((raw - tf.cast(label, raw.dtype)) / tf.cast(self.unit, raw.dtype), tf.float32)

    def metric(self, raw: Any, label: Any) -> Any:
        return tf.abs(raw - tf.cast(label, raw.dtype))

    def action(self, raw: Any) -> Any:
        return raw


class _Squared(_Continuous):
    def loss(self, raw: Any, label: Any) -> Any:
        return tf.square(self.error(raw, label))


class _Absolute(_Continuous):
    def loss(self, raw: Any, label: Any) -> Any:
        return tf.abs(self.error(raw, label))


class _Categorical(Head):
    metric_name = "accuracy"

    def loss(self, raw: Any, label: Any) -> Any:
        logits = _log(raw) if self.port.probabilities else raw
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(label, tf.int32), logits)

    def metric(self, raw: Any, label: Any) -> Any:
        return self.action(raw) == tf.cast(label, tf.int64)

    def action(self, raw: Any) -> Any:
        return tf.argmax(raw, axis=-1)


class _Binary(Head):
    metric_name = "accuracy"

    def loss(self, raw: Any, label: Any) -> Any:
        logits = _log(raw) - _log(1 - raw) if self.port.probabilities else raw
        return tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(label, raw.dtype), logits)

    def metric(self, raw: Any, label: Any) -> Any:
        return self._chosen(raw) == (tf.cast(label, tf.float32) > 0.5)

    def action(self, raw: Any) -> Any:
        return tf.cast(self._chosen(raw), tf.float32 if "float" in self.port.dtype else tf.int64)

    def _chosen(self, raw: Any) -> Any:
        return raw > (0.5 if self.port.probabilities else 0.0)


def _log(probabilities: Any) -> Any:
    return tf.math.log(tf.maximum(probabilities, _SMALLEST_PROBABILITY))


_HEADS: dict[str, type[Head]] = {
    "mse": _Squared,
    "l1": _Absolute,
    "categorical": _Categorical,
    "binary": _Binary,
}


def head_for(port: OutputPort, unit: Any = 1.0) -> Head:
    return _HEADS[port.head](port, unit)
