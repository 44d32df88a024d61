"""Layers for `[B, T, ...]` sequences. They do all preprocessing, so that it is part of the model."""

import math
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from streamtrain.models.compat import all_layers, change_class
from streamtrain.models.interception import layers_of
from streamtrain.models.layers.padding import mask_for, real_steps

serializable = keras.saving.register_keras_serializable(package="streamtrain")


def fold(sequences: Any) -> Any:
    """`[B, T, ...]` to `[B * T, ...]`."""
    rows = tf.reshape(sequences, tf.concat([[-1], tf.shape(sequences)[2:]], axis=0))
    return tf.ensure_shape(rows, [None, *sequences.shape[2:]])


def unfold(rows: Any, like: Any) -> Any:
    """`[B * T, ...]` to `[B, T, ...]`, with the B and T of `like`."""
    sequences = tf.reshape(rows, tf.concat([tf.shape(like)[:2], tf.shape(rows)[1:]], axis=0))
    return tf.ensure_shape(sequences, [*like.shape[:2], *rows.shape[1:]])


@serializable
class PerStep(keras.layers.TimeDistributed):
    """Applies a layer to every step, by folding time into the batch. In training it skips the padding.

    It replaces `TimeDistributed`, which gives wrong results in a graph when T is not known. For a layer
    with several inputs, it takes a list of sequences.
    """

    def build(self, input_shape: Any) -> None:
        if _is_one_shape(input_shape):
            super().build(input_shape)
        elif not self.layer.built:
            self.layer.build([(it[0], *it[2:]) for it in input_shape])

    def compute_output_shape(self, input_shape: Any) -> Any:
        if _is_one_shape(input_shape):
            return super().compute_output_shape(input_shape)
        step = self.layer.compute_output_shape([(it[0], *it[2:]) for it in input_shape])
        return (*input_shape[0][:2], *step[1:])

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        rows, first = keras.tree.map_structure(fold, inputs), keras.tree.flatten(inputs)[0]
        real = mask_for(first)
        places = None if real is None else tf.where(tf.reshape(real, [-1]))
        if places is not None:
            rows = keras.tree.map_structure(lambda it: tf.gather(it, places[:, 0]), rows)
        with real_steps(None):
            outputs = self.layer(rows, training=training)
        if places is not None:
            shape = tf.concat([[tf.size(real, tf.int64)], tf.shape(outputs, tf.int64)[1:]], axis=0)
            outputs = tf.ensure_shape(tf.scatter_nd(places, outputs, shape), [None, *outputs.shape[1:]])
        return unfold(outputs, first)


def _is_one_shape(shape: Any) -> bool:
    return not isinstance(shape[0], list | tuple)


def replace_time_distributed(model: keras.Model) -> None:
    """Turn each `TimeDistributed` of a model into a `PerStep`, in place, keeping its weights."""
    for layer in all_layers(model):
        if type(layer) is keras.layers.TimeDistributed:
            change_class(layer, PerStep)


@serializable
class FrameHistory(keras.Layer):
    """Concatenates the last `frames` steps on the last axis, oldest first.

    An episode's first step is repeated in place of the steps before it.
    """

    def __init__(self, frames: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.frames = frames

    def call(self, inputs: Any) -> Any:
        steps = tf.range(tf.shape(inputs)[1])
        past = [
            tf.gather(inputs, tf.maximum(steps - age, 0), axis=1) for age in range(self.frames - 1, 0, -1)
        ]
        return tf.ensure_shape(tf.concat([*past, inputs], axis=-1), self.compute_output_shape(inputs.shape))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], input_shape[-1] * self.frames)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "frames": self.frames}


class _Scaling(keras.Layer):
    """Stores statistics as non-trainable weights of dtype `precision`, so they are saved with the model."""

    statistics: tuple[str, ...]

    def __init__(self, shape: tuple[int, ...], precision: str = "float32", **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.shape = tuple(shape)
        self.precision = precision
        for name in self.statistics:
            fixed = {"dtype": precision, "trainable": False, "autocast": False}
            setattr(self, name, self.add_weight(shape=self.shape, initializer="ones", name=name, **fixed))
        self.built = True

    def set_statistics(self, **values: np.ndarray | float) -> Self:
        for name, value in values.items():
            getattr(self, name).assign(np.broadcast_to(value, self.shape).astype(self.precision))
        return self

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "shape": self.shape, "precision": self.precision}


@serializable
class Normalize(_Scaling):
    """`(x - mean) * gain`, clipped to plus or minus `limit` so that an outlier gives a bounded action."""

    statistics = ("mean", "gain", "limit")

    def call(self, inputs: Any) -> Any:
        scaled = (tf.cast(inputs, self.precision) - self.mean) * self.gain
        limit = tf.convert_to_tensor(self.limit)
        return tf.cast(tf.maximum(tf.minimum(scaled, limit), -limit), self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


@serializable
class Denormalize(_Scaling):
    """`x * spread + mean`, which converts the output named `output` to the data's units.

    The loss divides errors by `unit`, which equals the spread wherever that is not zero.
    """

    statistics = ("mean", "spread", "unit")

    def __init__(self, output: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_name = output

    def call(self, inputs: Any) -> Any:
        return tf.cast(inputs, self.precision) * self.spread + self.mean

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor(inputs.shape, self.precision)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "output": self.output_name}


def output_scalings(model: keras.Model) -> dict[str, Denormalize]:
    return {layer.output_name: layer for layer in layers_of(model, Denormalize)}


@serializable
class Ids(keras.Layer):
    """Embeds each integer of a step, and flattens the result. Each index on the last axis has its own table.

    A value outside `low` to `high` gives zeros.
    """

    def __init__(self, low: int, high: int, size: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.low, self.high, self.size = low, high, size

    def build(self, input_shape: Any) -> None:
        self.tables = input_shape[-1] if len(input_shape) > 2 else 1
        # The lowest id is a weight, so that it is saved and loaded with the table.
        self.first = self.add_weight(
            shape=(), initializer=keras.initializers.Constant(self.low), trainable=False, name="first"
        )
        self.table = self.add_weight(
            shape=(self.tables * (self.high - self.low + 1), self.size),
            initializer=keras.initializers.RandomNormal(stddev=self.size**-0.5),
            name="table",
        )

    def call(self, inputs: Any) -> Any:
        first = tf.cast(self.first.value, tf.int32)
        values = tf.reshape(tf.cast(inputs, tf.int32), [-1, self.tables]) - first
        known = tf.minimum(tf.maximum(values, 0), self.high - self.low)
        rows = known + np.arange(self.tables, dtype=np.int32) * (self.high - self.low + 1)
        found = tf.gather(self.table.value, rows) * tf.cast(known == values, self.table.dtype)[..., None]
        return unfold(tf.reshape(found, [-1, self.compute_output_shape(inputs.shape)[-1]]), inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:2], math.prod(input_shape[2:]) * self.size)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "low": self.low, "high": self.high, "size": self.size}


@serializable
class StepShape(keras.Layer):
    """Reshapes each step."""

    def __init__(self, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = tuple(shape)

    def call(self, inputs: Any) -> Any:
        return unfold(tf.reshape(inputs, [-1, *self.shape]), inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:2], *self.shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "shape": self.shape}


@serializable
class Legal(keras.Layer):
    """Sets a logit to minus infinity if its class is never `allowed`, or if the step's mask rules it out.

    A mask that rules out everything, as on padding or after an episode's end, is ignored.
    """

    def __init__(self, allowed: Any, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.allowed = np.asarray(allowed, bool)

    def call(self, inputs: Any) -> Any:
        logits, *masks = inputs
        legal = tf.constant(self.allowed, tf.float32)
        for mask in masks:
            left = legal * tf.cast(mask, tf.float32)
            legal = left + legal * (1 - tf.reduce_max(left, axis=-1, keepdims=True))
        return tf.where(legal > 0, logits, -np.inf)

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "allowed": self.allowed.tolist()}
