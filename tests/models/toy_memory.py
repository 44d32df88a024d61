"""A memory layer in one file: the mean of the last 64 steps, computed from a cache."""

import keras
import tensorflow as tf

from streamtrain.models.layers.core import serializable


@serializable
class MovingMean(keras.Layer):
    """Steps before the start of the episode count as zeros."""

    span = 64

    def call(self, x):
        padded = tf.pad(x, [[0, 0], [self.span - 1, 0], [0, 0]])
        return tf.nn.avg_pool1d(padded, self.span, 1, "VALID")

    def build(self, input_shape):
        self.width = input_shape[-1]

    def compute_output_shape(self, input_shape):
        return input_shape

    def initial_state(self, batch_size):
        return [tf.zeros((batch_size, self.span, self.width))]

    def step(self, x, state, started):
        cache = tf.concat([state[0][:, 1:], x], axis=1)
        return tf.reduce_mean(cache, axis=1, keepdims=True), [cache]
