"""Hides padding from the layers whose results would otherwise depend on it.

Recurrent layers drop Keras's own masks, so the mask is passed in a context variable instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from streamtrain.models.compat import all_layers, overriding
from streamtrain.models.interception import intercepting

_mask: ContextVar[Any] = ContextVar("real_steps", default=None)


@contextmanager
def real_steps(mask: Any) -> Iterator[None]:
    """Within the block, `mask` (bool `[B, T]`) marks the steps that are not padding. None marks all."""
    token = _mask.set(mask)
    try:
        yield
    finally:
        _mask.reset(token)


def mask_for(tensor: Any, folded: bool = False) -> Any:
    """The current mask for a `[B, T, ...]` tensor (`[B * T, ...]` if `folded`), or None for any other."""
    mask = _mask.get()
    axes = 1 if folded else 2
    if mask is None or len(tensor.shape) < axes or tensor.shape[axes - 1] is not None:
        return None
    mask = tf.reshape(mask, [-1]) if folded else mask
    leading = tf.shape(tensor)[:axes]
    fits = tf.reduce_all(leading == tf.shape(mask))  # a model may have changed the number of steps
    return tf.ensure_shape(tf.cond(fits, lambda: mask, lambda: tf.ones(leading, tf.bool)), [None] * axes)


@contextmanager
def ignoring_padding(model: keras.Layer) -> Iterator[None]:
    """Pass the `real_steps` mask to batch normalisation, activity penalties and backward RNNs."""
    layers = [
        layer
        for layer in all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization | keras.layers.Bidirectional)
        or (isinstance(layer, keras.layers.RNN) and layer.go_backwards)
    ]
    with (
        overriding(
            [layer for layer in all_layers(model) if layer.activity_regularizer],
            lambda layer: {"activity_regularizer": partial(_penalize_real_steps, layer.activity_regularizer)},
        ),
        intercepting(layers, _call_with_mask),
    ):
        yield


def _penalize_real_steps(penalty: Callable[[Any], Any], outputs: Any) -> Any:
    mask = mask_for(outputs)
    return penalty(outputs if mask is None else tf.boolean_mask(outputs, mask))


def _call_with_mask(
    layer: keras.Layer, call: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    normalizes = isinstance(layer, keras.layers.BatchNormalization)
    folded = normalizes and (len(inputs.shape) == 2 or inputs.shape[1] is not None)
    mask = mask_for(inputs, folded) if kwargs.get("mask") is None else None
    if mask is not None and normalizes:  # its mask has every axis but the channels
        missing = len(inputs.shape) - 1 - len(mask.shape)
        mask = tf.broadcast_to(mask[(..., *[None] * missing)], tf.shape(inputs)[:-1])
    return call(inputs, *args, **(kwargs if mask is None else {**kwargs, "mask": mask}))
