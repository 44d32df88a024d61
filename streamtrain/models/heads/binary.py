"""The head that predicts 0 or 1 for each element of the label."""

from typing import Any

import tensorflow as tf

from streamtrain.models.heads.base import Head, HeadBuilder, safe_log, step_means


class BinaryHead(Head):
    metric_name = "accuracy"
    activation = "Sigmoid"

    @classmethod
    def build(cls, builder: HeadBuilder, features: Any) -> Any:
        return builder.linear(features)

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        logits = safe_log(raw) - safe_log(1 - raw) if self.port.probabilities else raw
        return step_means(tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(label, raw.dtype), logits), present)

    def choose(self, raw: Any, noise: Any = None) -> Any:
        chosen = raw > (0.5 if self.port.probabilities else 0.0)
        return tf.cast(chosen, tf.float32 if "float" in self.port.dtype else tf.int64)

    def metric(self, chosen: Any, label: Any) -> Any:
        return (chosen > 0) == (tf.cast(label, tf.float32) > 0.5)
