"""Layers that present a robot's state vector to the network."""

from dataclasses import asdict
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.coding import Coding
from streamtrain.models.layers.core import fold, serializable, unfold

# Added to the variance in each direction before it is scaled to 1. Without it, a direction in which the
# demonstrations barely vary is magnified until a small error in acting looks like a state never seen.
_LEAST_VARIANCE = 0.03
_LEAST_CHANGE = 0.01  # the same for the deviation of a change between steps
_CHANGE_LIMIT = 10.0


def encoded(coding: Coding, values: Any) -> Any:
    """`Coding.encode` for a tensor whose angles are already in radians."""
    if not coding.has_rotations:
        return values
    parts = [tf.gather(values, coding.ordinary, axis=-1)] if coding.ordinary else []
    if coding.angles:
        radians = tf.gather(values, coding.angle_columns, axis=-1)
        parts += [tf.sin(radians), tf.cos(radians)]
    if coding.quaternions:
        first, second = (tf.gather(values, columns, axis=-1) for columns in coding.factors)
        parts.append(first * second)
    return tf.concat(parts, axis=-1)


@serializable
class Rotations(keras.Layer):
    """Encodes the angles, in radians, and the quaternions of `[B, T, size]` vectors; see `Coding`."""

    def __init__(self, coding: Coding, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.coding = coding

    def call(self, inputs: Any) -> Any:
        return encoded(self.coding, inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:2], len(self.coding.sources))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "coding": asdict(self.coding)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Rotations":
        coding = Coding.from_json(keras.saving.deserialize_keras_object(config["coding"]))
        return cls(**{**config, "coding": coding})


@serializable
class Whiten(keras.Layer):
    """Decorrelates the newest of `frames` stacked states, and gives each earlier one as a scaled change.

    Small differences, between columns or between steps, then reach the network at full size.

    Args:
        noise: the typical deviation of the noise on the changes in training. Without it, a policy can learn
            to continue its last motion instead of looking at the state.
    """

    def __init__(self, size: int, frames: int, noise: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size, self.frames, self.noise = size, frames, noise
        fixed = {"initializer": "zeros", "trainable": False}
        self.mean = self.add_weight(shape=(size,), name="mean", **fixed)
        self.matrix = self.add_weight(shape=(size, size), name="matrix", **fixed)
        self.gain = self.add_weight(shape=(size * frames,), name="gain", **fixed)
        self.seeds = keras.random.SeedGenerator()
        self.built = True

    def set_statistics(self, states: np.ndarray, changes: np.ndarray) -> Self:
        """From `[N, size]` states, and their `[N, size * frames]` changes since each stacked step."""
        centred = states - states.mean(axis=0)
        variances, directions = np.linalg.eigh(centred.T @ centred / len(states))
        self.mean.assign(states.mean(axis=0))
        self.matrix.assign(directions / np.sqrt(np.abs(variances) + _LEAST_VARIANCE) @ directions.T)
        self.gain.assign(1 / np.maximum(changes.std(axis=0), _LEAST_CHANGE))
        return self

    def call(self, inputs: Any, training: bool = False) -> Any:
        rows = fold(inputs)
        newest = rows[:, -self.size :]
        parts = [tf.matmul(newest - self.mean, self.matrix)]
        if self.frames > 1:
            changes = tf.concat([newest] * (self.frames - 1), axis=1) - rows[:, : -self.size]
            changes = tf.clip_by_value(changes * self.gain[: -self.size], -_CHANGE_LIMIT, _CHANGE_LIMIT)
            if training and self.noise:
                level = keras.random.uniform(tf.shape(rows[:, :1]), 0, 2 * self.noise, seed=self.seeds)
                changes += level * keras.random.normal(tf.shape(changes), seed=self.seeds)
            parts.append(changes)
        return unfold(tf.concat(parts, axis=1), inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size, "frames": self.frames, "noise": self.noise}


@serializable
class StateDropout(keras.Layer):
    """In training, sets all features of a random share of the batch's rows to zero. The rest is unchanged."""

    hidden = 0

    def __init__(self, rate: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = rate
        self.seeds = keras.random.SeedGenerator()

    def call(self, inputs: Any, training: bool = False) -> Any:
        if not training:
            return inputs
        draws = keras.random.uniform(tf.shape(inputs[:, :1, :1]), seed=self.seeds)
        return tf.where(draws >= self.rate, inputs, tf.cast(self.hidden, inputs.dtype))

    def compute_output_spec(self, inputs: Any, training: bool = False) -> Any:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate}
