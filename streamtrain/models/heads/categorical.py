"""The head that picks one class for each element of the label."""

import math
from typing import Any

import tensorflow as tf

from streamtrain.data.task import Label
from streamtrain.models.heads.base import Head, HeadBuilder, safe_log, step_means


class CategoricalHead(Head):
    metric_name = "accuracy"
    activation = "Softmax"

    @classmethod
    def build(cls, builder: HeadBuilder, features: Any) -> Any:
        return builder.linear(features)

    @classmethod
    def fits(cls, label: Label, step: tuple[int, ...]) -> bool:
        return bool(step) and math.prod(step[:-1]) == label.field.size and step[-1] >= label.classes

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        logits = safe_log(raw) if self.port.probabilities else raw
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(label, tf.int32), logits)
        return step_means(losses, present)

    def choose(self, raw: Any, noise: Any = None) -> Any:
        return tf.argmax(raw, axis=-1)

    def metric(self, chosen: Any, label: Any) -> Any:
        return chosen == tf.cast(label, tf.int64)
