"""The layer that wraps a continuous head, which then learns encoded labels, while the model gives actions."""

import math
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.coding import Coding
from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.models.heads.base import Head, head_class
from streamtrain.models.interception import intercepting, layers_of
from streamtrain.models.layers.core import Denormalize, fold, serializable, unfold
from streamtrain.models.layers.state import encoded
from streamtrain.runtime.signature import OutputPort

ENCODED = "encoded"  # the output name of the wrapped head
_ORIGIN_MARGIN = 10.0  # deviations beyond the labels' range at which an origin is clipped
_SQUARINGS = 4
_PRODUCT_OF = np.zeros((4, 4), np.int32)  # the index of each product of two components of a quaternion
_PRODUCT_OF[np.triu_indices(4)] = _PRODUCT_OF[np.triu_indices(4)[::-1]] = np.arange(10)


@serializable
class ActionDecoder(keras.Layer):
    """The last layer of an output. From `[features, *origin fields]` it gives the next action.

    Training and the twin call `raw` instead, which gives the head's raw output and the encoded origin.

    Args:
        head: the layers of a head, from features to its raw output for `[chunk, encoded columns]` labels.
        kind: the name of that head.
        units: converts one action from normalised values, with angles in radians, to the data's units.
    """

    def __init__(
        self, head: keras.Model, kind: str, chunk: int, coding: Coding, units: Denormalize, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.head, self.kind, self.chunk, self.coding, self.units = head, kind, chunk, coding, units
        self.width = len(coding.sources)
        fixed = {"initializer": "zeros", "trainable": False, "autocast": False}
        self.ends = self.add_weight(shape=(2, coding.size), dtype=units.precision, name="ends", **fixed)
        self.typical = self.add_weight(shape=(coding.size,), name="typical", **fixed)  # of each quaternion
        self.built = True

    def inner(self) -> Head:
        shape, kind = (max(1, self.chunk), self.width), HEAD_KINDS[self.kind]
        port = OutputPort(ENCODED, shape, "float32", self.kind, 0)
        port = replace(port, noise_distribution=kind.noise, noise_shape=kind.noise_shape or shape)
        return head_class(self.kind)(port, self.head)

    def call(self, inputs: list[Any], training: bool = False) -> Any:
        raw, port = fold(self.raw(inputs, training)), self.inner().port.noise
        middle = 0.5 if port and port.distribution == "uniform" else 0.0
        noise = port and tf.fill([tf.shape(raw)[0], *port.shape], middle)
        return unfold(self.to_action(self.choose(raw, noise)[:, 0]), inputs[0])

    def raw(self, inputs: list[Any], training: bool = False) -> Any:
        features, *fields = inputs
        own = tf.cast(self.head(features, training=training), tf.float32)
        own = tf.reshape(own, [-1, math.prod(own.shape[2:])])
        return unfold(tf.concat([own, self._origin(fields)], 1) if fields else own, features)

    def _origin(self, fields: list[Any]) -> Any:
        """The `[N, width]` encoded values that the labels are relative to; zero for absolute columns."""
        coding, precision = self.coding, self.units.precision
        rows = [tf.reshape(tf.cast(it, precision), [-1, math.prod(it.shape[2:])]) for it in fields]
        starts = dict(zip(coding.origin_fields, np.cumsum([0, *(it.shape[1] for it in rows)]), strict=False))
        places = {column: int(starts[field]) + at for column, field, at in coding.origins}
        values = tf.gather(tf.concat(rows, 1), [places.get(it, 0) for it in range(coding.size)], axis=1)
        relative = np.array([column in places for column in coding.sources], np.float32)
        return self.encode(values, _ORIGIN_MARGIN) * relative

    def _normalized(self, values: Any) -> Any:
        mean, unit = (tf.reshape(it, [-1]) for it in (self.units.mean, self.units.unit))
        return tf.cast(tf.cast(values, self.units.precision) - mean, tf.float32) / tf.cast(unit, tf.float32)

    def _limited(self, normalized: Any, margin: float = 0.0) -> Any:
        """Clip the ordinary columns to the range of the labels."""
        low, high = tf.unstack(self._normalized(self.ends))
        margins = np.full(self.coding.size, 1e30, np.float32)
        margins[self.coding.ordinary] = margin
        return tf.minimum(tf.maximum(normalized, low - margins), high + margins)

    def encode(self, values: Any, margin: float = 0.0) -> Any:
        """Encode `[..., size]` values in the data's units."""
        return encoded(self.coding, self._limited(self._normalized(values), margin))

    def parts(self, raw: Any) -> tuple[Any, Any]:
        """Split `[N, ...]` rows of `raw` into the head's raw output and the `[N, 1, width]` origin."""
        shape = self.head.output.shape[2:]
        origin = raw[:, None, -self.width :] if self.coding.origins else 0.0
        return tf.reshape(raw[:, : math.prod(shape)], [-1, *shape]), origin

    def choose(self, raw: Any, noise: Any) -> Any:
        """The `[N, chunk, width]` encoded actions. They are absolute, so chunks can be averaged."""
        own, origin = self.parts(raw)
        return tf.cast(self.inner().choose(own, noise), tf.float32) + origin

    def to_action(self, values: Any) -> Any:
        """Decode `[N, width]` values into actions in the data's units, within the demonstrated range."""
        coding = self.coding
        ordinary, angles = len(coding.ordinary), len(coding.angles)
        parts = [values[:, :ordinary]] if ordinary else []
        if angles:
            sines, cosines = (values[:, at : at + angles] for at in (ordinary, ordinary + angles))
            parts.append(tf.atan2(sines, cosines))
        for index, start in enumerate(coding.quaternions):
            products = values[:, ordinary + 2 * angles + 10 * index :][:, :10]
            parts.append(_quaternions(products, self.typical[start : start + 4]))
        order = np.argsort([*coding.ordinary, *coding.angle_columns, *coding.quaternion_columns]).tolist()
        normalized = tf.gather(tf.concat(parts, 1), order, axis=1) if coding.has_rotations else values
        switches = np.isin(np.arange(coding.size), coding.two_valued).astype(np.float32)
        if coding.two_valued:  # pushed past the nearer end of the range, and then clipped to it
            normalized += switches * (4 * tf.cast(normalized > 0, tf.float32) - 2)
        shape = self.units.shape
        if self.units.precision != "float32":  # an export cannot compare in float64
            return self.units(tf.reshape(self._limited(normalized), [-1, *shape]))
        low, high = (tf.reshape(end, shape) for end in tf.unstack(self.ends))
        return tf.minimum(tf.maximum(self.units(tf.reshape(normalized, [-1, *shape])), low), high)

    def compute_output_spec(self, inputs: list[Any], training: bool = False) -> Any:
        return keras.KerasTensor((*inputs[0].shape[:2], *self.units.shape), self.units.precision)

    def get_config(self) -> dict[str, Any]:
        layers = {
            name: keras.saving.serialize_keras_object(getattr(self, name)) for name in ("head", "units")
        }
        own = {"kind": self.kind, "chunk": self.chunk, "coding": asdict(self.coding)}
        return {**super().get_config(), **layers, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ActionDecoder":
        own = {it: keras.saving.deserialize_keras_object(config[it]) for it in ("head", "units", "coding")}
        return cls(**{**config, **own, "coding": Coding.from_json(own["coding"])})


def _quaternions(products: Any, typical: Any) -> Any:
    """The unit quaternions that best explain `[N, 10]` products, with the sign that is nearer to `typical`.

    That is the leading eigenvector of the products' matrix, which repeated squaring finds.
    """
    matrix = tf.reshape(tf.gather(products, _PRODUCT_OF.ravel(), axis=1), [-1, 4, 4])
    for _ in range(_SQUARINGS):
        matrix = tf.reduce_sum(matrix[:, :, None] * matrix[:, None], 3)
        matrix *= tf.math.rsqrt(tf.reduce_sum(tf.square(matrix), [1, 2], keepdims=True) + 1e-30)
    found = tf.reduce_sum(matrix * typical, 2) + 1e-12 * typical
    return found * tf.math.rsqrt(tf.reduce_sum(tf.square(found), 1, keepdims=True))


def giving_raw_outputs(model: keras.Model, outputs: Collection[str]) -> AbstractContextManager[None]:
    """Within the block, the decoders of these outputs give their `raw` output instead of an action."""
    found = layers_of(model, ActionDecoder) if outputs else []
    return intercepting(
        [layer for layer in found if layer.units.output_name in outputs],
        lambda layer, _, *args, **kwargs: layer.raw(*args, **kwargs),
    )
