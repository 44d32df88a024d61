"""A transformer whose twin has no cache: it keeps the last inputs, and runs the block on all of them."""

from typing import Any

from streamtrain.models import Blueprint, TransformerBlock

# isort: split
import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="benchmarks")
class Recomputing(TransformerBlock):
    def initial_state(self, batch_size: Any) -> list[Any]:
        return [
            tf.zeros((batch_size, self.context - 1, self.units)),
            tf.zeros((batch_size, self.context - 1)),
        ]

    def step(self, x: Any, state: list[Any], started: Any) -> tuple[Any, list[Any]]:
        steps, width = self.context, self.units // self.heads
        window, filled = tf.concat([state[0], x], 1), tf.concat([state[1], tf.ones_like(state[1][:, :1])], 1)
        rows, parts = self._before_attention(tf.reshape(window, [-1, self.units]))
        query, key, value = (
            tf.transpose(tf.reshape(it, [-1, steps, self.heads, width]), [0, 2, 1, 3]) for it in parts
        )
        ages = tf.range(steps)[:, None] - tf.range(steps)
        bias = self._bias_of(ages) - 1e9 * (tf.cast(ages < 0, tf.float32) + 1 - filled[:, None, None])
        attended = tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True) + bias), value)
        output = self._after_attention(
            rows, tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, self.units])
        )
        return tf.reshape(output, [-1, steps, self.units])[:, -1:], [window[:, 1:], filled[:, 1:]]


def network(blueprint: Blueprint, context: int, cached: bool) -> keras.Model:
    features = keras.layers.Dense(128, activation="relu")(blueprint.vectors["observation"])
    return blueprint.model((TransformerBlock if cached else Recomputing)(128, context)(features))
