"""The head that learns by flow matching, and acts the same way after every reset."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from streamtrain.models.heads.base import HeadBuilder
from streamtrain.models.heads.sampling import Density, SamplingHead
from streamtrain.models.layers.core import serializable

_TIME_FREQUENCIES = np.pi / 2 * np.arange(1, 9, dtype=np.float32)
_STARTS = 61  # a prime, so that every start is used whatever --execute is
_LEAST_TIME_LEFT = 0.1  # bounds the weight of the loss near the end of the path


@serializable
class Denoiser(Density):
    """Predicts the clean label from a point on the straight line between Gaussian noise and that label.

    `Flow` predicts the velocity along the line, which contains the noise and so needs a network as wide as
    the label. A chunk of smooth actions has few degrees of freedom, so this network can be much narrower.

    It takes no random input. Its starting noise is one of a few fixed draws, used in turn, one for each step
    of the episode. So it is a `Memory`, and the last column of its raw output counts the steps.

    Args:
        noise: the deviation of those draws. With 0, a policy that comes to rest stays there.
        draws: noisy copies of each label in training. More make better use of costly features.
    """

    span = 0

    def __init__(self, units: int, blocks: int, steps: int, draws: int, noise: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.steps, self.draws, self.noise = units, steps, draws, noise
        self.starts = self.add_weight(
            shape=(_STARTS if noise else 1, self.size),
            initializer=keras.initializers.RandomNormal(stddev=noise),
            trainable=False,
            name="starts",
        )
        self.entry = layers.Dense(units)
        self.inner = [layers.Dense(units, activation="silu") for _ in range(blocks)]
        self.outer = [layers.Dense(units, kernel_initializer="zeros") for _ in range(blocks)]
        self.exit = layers.Dense(self.size, kernel_initializer="zeros")
        self.seeds = keras.random.SeedGenerator()

    def build(self, input_shape: Any) -> None:
        context = input_shape[-1] + 2 * len(_TIME_FREQUENCIES)
        self.entry.build((None, self.size + context))
        for layer in self.inner:
            layer.build((None, self.units + context))
        for layer in (*self.outer, self.exit):
            layer.build((None, self.units))

    def call(self, features: Any) -> Any:
        steps = tf.cast(tf.range(tf.shape(features)[1]) % self.starts.shape[0], tf.float32)
        return self._with_count(features, steps[None, :, None])

    def initial_state(self, batch_size: Any) -> list[Any]:
        return [tf.zeros((batch_size, 1))]

    def step(self, x: Any, state: list[Any], started: Any) -> tuple[Any, list[Any]]:
        following = state[0] + 1
        following *= tf.cast(following < self.starts.shape[0], tf.float32)
        return self._with_count(x, state[0][:, None]), [following]

    def _with_count(self, features: Any, count: Any) -> Any:
        features = tf.cast(features, tf.float32)
        return tf.concat([features, tf.zeros_like(features[..., :1]) + count / _STARTS], 2)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], input_shape[-1] + 1)

    def _clean(self, features: Any, point: Any, time: Any) -> Any:
        """Every block sees the features and the time again."""
        context = tf.concat([features, tf.sin(time * _TIME_FREQUENCIES), tf.cos(time * _TIME_FREQUENCIES)], 1)
        hidden = tf.cast(self.entry(tf.concat([point, context], 1)), tf.float32)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            hidden += tf.cast(outer(inner(tf.concat([_unit_scaled(hidden), context], 1))), tf.float32)
        return tf.cast(self.exit(_unit_scaled(hidden)), tf.float32)

    def total_loss(self, raw: Any, target: Any, present: Any, training: bool) -> Any:
        """Outside training the noise is fixed, so that validation losses differ only by the weights."""
        draws = self.draws if training else 1
        raw, target, present = (tf.concat([part] * draws, 0) for part in (raw[:, :-1], target, present))
        noise = keras.random.normal(tf.shape(target), seed=self.seeds if training else 0)
        time = keras.random.uniform(tf.shape(target[:, :1]), seed=self.seeds if training else 1)
        error = self._clean(raw, noise + time * (target - noise), time) - target
        losses = (
            tf.reduce_sum(tf.square(error) * present, 1) / tf.maximum(1 - time[:, 0], _LEAST_TIME_LEFT) ** 2
        )
        return tf.reduce_mean(tf.reshape(losses, [draws, -1]), 0)

    def draw(self, raw: Any, noise: Any) -> Any:
        features, ones = raw[:, :-1], tf.ones_like(raw[:, :1])
        point = tf.gather(self.starts.value, tf.cast(raw[:, -1] * _STARTS + 0.5, tf.int32))
        for step in range(self.steps):
            point += (self._clean(features, point, ones * (step / self.steps)) - point) / (self.steps - step)
        return point

    def get_config(self) -> dict[str, Any]:
        own = {"units": self.units, "blocks": len(self.inner), "steps": self.steps, "draws": self.draws}
        return {**super().get_config(), **own, "noise": self.noise}


def _unit_scaled(rows: Any) -> Any:
    return rows * tf.math.rsqrt(tf.reduce_mean(tf.square(rows), 1, keepdims=True) + 1e-5)


class DenoiserHead(SamplingHead):
    tolerance = 1e-3  # as for flow
    metric_in_training = False

    @classmethod
    def make_density(cls, builder: HeadBuilder, **arguments: Any) -> Density:
        it = builder.settings
        return Denoiser(
            it.flow_units, it.flow_blocks, it.flow_steps, it.denoiser_draws, it.denoiser_noise, **arguments
        )
