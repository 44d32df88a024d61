"""The head that samples from a mixture of Gaussians."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from streamtrain.models.heads.base import HeadBuilder
from streamtrain.models.heads.sampling import Density, SamplingHead
from streamtrain.models.layers.core import serializable

_LEAST_DEVIATION = 0.01  # in the label's standard deviations. A narrower Gaussian would fit single demos.


@serializable
class Mixture(Density):
    """Diagonal Gaussians over the whole label. A sample is the mean of one, chosen by its weight."""

    def __init__(self, components: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.components = components
        # Means that start apart converge to different modes.
        self.means = layers.Dense(
            components * self.size, bias_initializer=keras.initializers.RandomNormal(stddev=0.5)
        )
        self.rest = layers.Dense(components * (self.size + 1))

    def build(self, input_shape: Any) -> None:
        self.means.build(input_shape)
        self.rest.build(input_shape)

    def call(self, features: Any) -> Any:
        return tf.cast(tf.concat([self.means(features), self.rest(features)], axis=-1), tf.float32)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.components * (2 * self.size + 1))

    def _parts(self, raw: Any) -> tuple[Any, Any, Any]:
        each = self.components * self.size
        means, widths = (
            tf.reshape(raw[:, at : at + each], [-1, self.components, self.size]) for at in (0, each)
        )
        return means, widths, raw[:, 2 * each :]

    def total_loss(self, raw: Any, target: Any, present: Any, training: bool) -> Any:
        means, widths, logits = self._parts(raw)
        deviations = tf.nn.softplus(widths) + _LEAST_DEVIATION
        costs = tf.square((target[:, None] - means) / deviations) / 2 + tf.math.log(
            deviations * math.sqrt(math.tau)
        )
        return -tf.reduce_logsumexp(tf.nn.log_softmax(logits) - tf.reduce_sum(costs * present[:, None], 2), 1)

    def draw(self, raw: Any, noise: Any) -> Any:
        means, _, logits = self._parts(raw)
        below = np.triu(np.ones((self.components, self.components), np.float32), 1)
        reached = tf.cast(tf.matmul(tf.nn.softmax(logits), below) <= noise, tf.float32)
        # Pick the last component whose cumulative weight starts below the noise.
        chosen = reached - tf.pad(reached[:, 1:], [[0, 0], [0, 1]])
        return tf.reduce_sum(means * chosen[..., None], axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "components": self.components}


class MixtureHead(SamplingHead):
    @classmethod
    def make_density(cls, builder: HeadBuilder, **arguments: Any) -> Density:
        return Mixture(builder.settings.components, **arguments)
