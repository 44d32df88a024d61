"""The head that samples by flow matching."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from streamtrain.data.statistics import Moments
from streamtrain.data.task import Label
from streamtrain.errors import warn
from streamtrain.models.heads.base import HeadBuilder
from streamtrain.models.heads.sampling import Density, SamplingHead
from streamtrain.models.layers.core import serializable

_TIME_FREQUENCIES = np.pi * 2.0 ** np.arange(-1, 5, dtype=np.float32)


@serializable
class Flow(Density):
    """A velocity field that moves Gaussian noise to a label along straight lines, given the features."""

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

    def limit_to(self, labels: Moments) -> None:
        """Clip samples to the range of the labels, which a few Euler steps can overshoot."""
        mean, unit = self.scaling.mean.numpy(), self.scaling.unit.numpy()
        ends = ((np.reshape(end, mean.shape) - mean) / unit for end in (labels.low, labels.high))
        self.reach.assign([np.broadcast_to(end, self.shape).ravel() for end in ends])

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

    def total_loss(self, raw: Any, target: Any, present: Any, training: bool) -> Any:
        """Outside training the noise is fixed, so that validation losses differ only by the weights."""
        noise = keras.random.normal(tf.shape(target), seed=self.seeds if training else 0)
        time = keras.random.uniform(tf.shape(target[:, :1]), seed=self.seeds if training else 1)
        velocity = self._velocity(
            self.context(raw), noise + time * (target - noise), time * _TIME_FREQUENCIES
        )
        return tf.reduce_sum(tf.square(velocity - (target - noise)) * present, axis=1)

    def draw(self, raw: Any, noise: Any) -> Any:
        context, point = self.context(raw), tf.reshape(noise, [-1, self.size])
        ones = tf.ones_like(point[:, :1])
        for step in range(self.steps):
            point += (
                self._velocity(context, point, ones * (step / self.steps * _TIME_FREQUENCIES)) / self.steps
            )
        return tf.minimum(tf.maximum(point, self.reach[0]), self.reach[1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, "blocks": len(self.norms), "steps": self.steps}


class FlowHead(SamplingHead):
    tolerance = 1e-3  # each Euler step amplifies the rounding of the ones before, most of all between modes
    metric_in_training = False  # a sample costs several times as much as the update

    @classmethod
    def make_density(cls, builder: HeadBuilder, **arguments: Any) -> Density:
        settings = builder.settings
        flow = Flow(settings.flow_units, settings.flow_blocks, settings.flow_steps, **arguments)
        if flow.size > flow.units:
            warn(
                f"the flow head predicts {flow.size} numbers at once through a width of {flow.units}. "
                "Their noise cannot pass through it, so its actions will be noisy. "
                f"Give --flow-units {2 * flow.size}, a shorter --chunk, or the denoiser head."
            )
        flow.limit_to(builder.label.moments)
        return flow

    def adapt(self, label: Label) -> None:
        self.density.limit_to(label.moments)
