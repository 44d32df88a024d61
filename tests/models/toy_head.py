"""A sampling head in one file: a Gaussian with a learned mean and one learned width for all elements."""

import keras
import tensorflow as tf

from streamtrain.models.heads.sampling import Density, SamplingHead
from streamtrain.models.layers.core import serializable


@serializable
class Gaussian(Density):
    def build(self, input_shape):
        self.dense = keras.layers.Dense(self.size + 1)
        self.dense.build(input_shape)

    def call(self, features):
        return self.dense(features)

    def total_loss(self, raw, target, present, training):
        mean, log_width = raw[:, :-1], raw[:, -1:]
        return tf.reduce_sum((tf.square((target - mean) / tf.exp(log_width)) / 2 + log_width) * present, 1)

    def draw(self, raw, noise):
        return raw[:, :-1] + tf.exp(raw[:, -1:]) * tf.reshape(noise, [-1, self.size])


class GaussianHead(SamplingHead):
    @classmethod
    def make_density(cls, builder, **arguments):
        return Gaussian(**arguments)
