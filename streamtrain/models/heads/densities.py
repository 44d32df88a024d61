"""Layers that learn the distribution of a label, so that its modes are not averaged.

Their `call` gives what is known of a step: a mixture's parameters, or the features that steer a flow.
`loss` and `sample` go on from there, on `[N, ...]` rows.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from streamtrain.models.layers.core import Denormalize, serializable

_LEAST_DEVIATION = 0.01  # of a Gaussian, in those of the label: a narrower one would fit single demos
_TIME_FREQUENCIES = np.pi * 2.0 ** np.arange(-1, 5, dtype=np.float32)


class Density(keras.Layer):
    """Of the output called `output`, whose label has `shape`. `scaling` holds that label's units."""

    def __init__(self, output: str, shape: tuple[int, ...], scaling: Denormalize, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_name = output
        self.shape = tuple(shape)
        self.size = math.prod(shape)
        self.scaling = scaling

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        """`[N]`. `present` is 1 on the elements of the label that count, else 0."""
        scaled = (tf.cast(label, self.scaling.precision) - self.scaling.mean) / self.scaling.unit
        target, present = (
            tf.reshape(tf.cast(part, tf.float32), [-1, self.size]) for part in (scaled, present)
        )
        return self._total_loss(raw, target, present, training) / tf.reduce_sum(present, axis=1)

    def sample(self, raw: Any, noise: Any) -> Any:
        """Labels in the data's own units."""
        return self.scaling(tf.reshape(self._draw(raw, noise), [-1, *self.shape]))

    def _total_loss(self, raw: Any, target: Any, present: Any, training: bool) -> Any:
        raise NotImplementedError

    def _draw(self, raw: Any, noise: Any) -> Any:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        scaling = keras.saving.serialize_keras_object(self.scaling)
        return {**super().get_config(), "output": self.output_name, "shape": self.shape, "scaling": scaling}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Density":
        return cls(**{**config, "scaling": keras.saving.deserialize_keras_object(config["scaling"])})


@serializable
class Mixture(Density):
    """Diagonal Gaussians over the whole label. A sample is the mean of one, drawn by its weight."""

    def __init__(self, components: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.components = components
        # Means that start apart settle on different modes.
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

    def _total_loss(self, raw: Any, target: Any, present: Any, training: bool) -> Any:
        means, widths, logits = self._parts(raw)
        deviations = tf.nn.softplus(widths) + _LEAST_DEVIATION
        costs = tf.square((target[:, None] - means) / deviations) / 2 + tf.math.log(
            deviations * math.sqrt(math.tau)
        )
        return -tf.reduce_logsumexp(tf.nn.log_softmax(logits) - tf.reduce_sum(costs * present[:, None], 2), 1)

    def _draw(self, raw: Any, noise: Any) -> Any:
        means, _, logits = self._parts(raw)
        below = np.triu(np.ones((self.components, self.components), np.float32), 1)
        reached = tf.cast(tf.matmul(tf.nn.softmax(logits), below) <= noise, tf.float32)
        # The last share that starts below the noise.
        chosen = reached - tf.pad(reached[:, 1:], [[0, 0], [0, 1]])
        return tf.reduce_sum(means * chosen[..., None], axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "components": self.components}


@serializable
class Flow(Density):
    """Flow matching: a velocity field that carries Gaussian noise to a label, along straight lines."""

    def __init__(self, units: int, blocks: int, steps: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.steps = steps
        self.context = layers.Dense(units)
        self.entry = layers.Dense(units, use_bias=False)
        self.norms = [layers.LayerNormalization() for _ in range(blocks)]
        self.inner = [layers.Dense(units, activation="silu") for _ in range(blocks)]
        self.outer = [layers.Dense(units) for _ in range(blocks)]
        self.exit = layers.Dense(self.size, kernel_initializer="zeros")
        self.seeds = keras.random.SeedGenerator()
        self.reach = self.add_weight(shape=(2, self.size), initializer="zeros", trainable=False, name="reach")

    def within(self, low: np.ndarray, high: np.ndarray) -> "Flow":
        """Keep samples in the range of the labels, which a few Euler steps can overshoot."""
        mean, unit = self.scaling.mean.numpy(), self.scaling.unit.numpy()
        ends = ((np.reshape(end, mean.shape) - mean) / unit for end in (low, high))
        self.reach.assign([np.broadcast_to(end, self.shape).ravel() for end in ends])
        return self

    def build(self, input_shape: Any) -> None:
        self.context.build((None, input_shape[-1]))
        self.entry.build((None, self.size + 2 * len(_TIME_FREQUENCIES)))
        for layer in (*self.norms, *self.inner, *self.outer, self.exit):
            layer.build((None, self.units))

    def call(self, features: Any) -> Any:
        return tf.cast(features, tf.float32)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def _velocity(self, context: Any, point: Any, angles: Any) -> Any:
        hidden = tf.cast(
            context + self.entry(tf.concat([point, tf.sin(angles), tf.cos(angles)], 1)), tf.float32
        )
        for norm, inner, outer in zip(self.norms, self.inner, self.outer, strict=True):
            hidden += tf.cast(outer(inner(norm(hidden))), tf.float32)
        return tf.cast(self.exit(hidden), tf.float32)

    def _total_loss(self, raw: Any, target: Any, present: Any, training: bool) -> Any:
        """Outside training the draws are fixed, so that two held-out losses differ by the weights alone."""
        noise = keras.random.normal(tf.shape(target), seed=self.seeds if training else 0)
        time = keras.random.uniform(tf.shape(target[:, :1]), seed=self.seeds if training else 1)
        velocity = self._velocity(
            self.context(raw), noise + time * (target - noise), time * _TIME_FREQUENCIES
        )
        return tf.reduce_sum(tf.square(velocity - (target - noise)) * present, axis=1)

    def _draw(self, raw: Any, noise: Any) -> Any:
        context, point = self.context(raw), tf.reshape(noise, [-1, self.size])
        ones = tf.ones_like(point[:, :1])
        for step in range(self.steps):
            point += (
                self._velocity(context, point, ones * (step / self.steps * _TIME_FREQUENCIES)) / self.steps
            )
        return tf.minimum(tf.maximum(point, self.reach[0]), self.reach[1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, "blocks": len(self.norms), "steps": self.steps}
