"""Heads that predict a continuous label directly."""

from typing import Any

import keras
import tensorflow as tf

from streamtrain.models.heads.base import Head, step_means
from streamtrain.models.layers.core import output_scalings
from streamtrain.runtime.signature import OutputPort


class MseHead(Head):
    """If the output ends in a `Denormalize` layer, the loss measures errors in that layer's `unit`."""

    penalty = staticmethod(tf.square)

    def __init__(self, port: OutputPort, model: keras.Model) -> None:
        super().__init__(port, model)
        scaling = output_scalings(model).get(port.name)
        self._unit = 1.0 if scaling is None else scaling.unit

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        error = tf.cast((raw - tf.cast(label, raw.dtype)) / tf.cast(self._unit, raw.dtype), tf.float32)
        return step_means(self.penalty(error), present)


class L1Head(MseHead):
    penalty = staticmethod(tf.abs)
