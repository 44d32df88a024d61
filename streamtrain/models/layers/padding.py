"""Keeps padding out of the layers that would otherwise look at it.

Keras's own masks are dropped by recurrent layers, so the mask travels beside the model instead.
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
    """Declare which steps are real (bool `[B, T]`), or with None that all are."""
    token = _mask.set(mask)
    try:
        yield
    finally:
        _mask.reset(token)


def mask_for(tensor: Any, folded: bool = False) -> Any:
    """The declared mask if `tensor` is `[B, T, ...]`, or with `folded` `[B * T, ...]`. Else None."""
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
    """Give `real_steps` to batch normalisation, activity penalties, and layers that start from the end."""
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
    if mask is not None and normalizes:  # it wants one flag for every position but the channel
        missing = len(inputs.shape) - 1 - len(mask.shape)
        mask = tf.broadcast_to(mask[(..., *[None] * missing)], tf.shape(inputs)[:-1])
    return call(inputs, *args, **(kwargs if mask is None else {**kwargs, "mask": mask}))
