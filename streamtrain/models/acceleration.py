"""Faster implementations of built-in Keras layers, used while tracing. The model itself does not change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from streamtrain.models.compat import all_layers, overriding
from streamtrain.models.fused_rnn import recur
from streamtrain.models.interception import intercepting, layers_of
from streamtrain.models.layers.core import fold, unfold

_HEAVY = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_KINDS = {keras.layers.LSTM: "lstm", keras.layers.GRU: "gru"}


@contextmanager
def accelerated(model: keras.Model, precision: str, chunk: int) -> Iterator[None]:
    """Use the faster layers within the block. `chunk` is passed to `recur`. On a GPU, RNNs keep cuDNN."""
    layers = all_layers(model)
    with ExitStack() as stack:
        if precision != "float32":
            stack.enter_context(_computing_in(precision, layers))
        if not tf.config.get_visible_devices("GPU"):
            dense = [layer for layer in layers if type(layer) is keras.layers.Dense]
            stack.enter_context(intercepting(filter(_can_fuse, layers), partial(_recurrent, chunk)))
            stack.enter_context(intercepting(dense, _dense))
        yield


def padding_single_images(model: keras.Model) -> AbstractContextManager[None]:
    """Within the block, a batch of one image is padded to two before it is convolved.

    With AVX2, oneDNN has only its reference code for a batch of one, which is about fifty times slower.
    """
    convolving = [
        layer
        for layer in layers_of(model, keras.layers.TimeDistributed)
        if any(len(weight.shape) >= 4 for weight in layer.weights)
    ]
    return intercepting(convolving, _padded_to_two)


def _padded_to_two(
    layer: keras.Layer, call: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    rows = tf.shape(inputs)[0]
    padded = tf.concat([inputs, inputs[: tf.maximum(2 - rows, 0)]], axis=0)
    outputs = call(padded, *args, **kwargs)[:rows]
    return tf.ensure_shape(outputs, [*inputs.shape[:2], *outputs.shape[2:]])


def _can_fuse(layer: keras.Layer) -> bool:
    """Whether `recur` can replace the layer: an LSTM or GRU with default options that returns sequences."""
    if type(layer) not in _KINDS:
        return False
    cell, activations = layer.cell, keras.activations
    default = cell.activation is activations.tanh and cell.recurrent_activation is activations.sigmoid
    default = default and cell.use_bias and getattr(cell, "reset_after", True)
    special = (
        cell.dropout or cell.recurrent_dropout or layer.go_backwards or layer.return_state or layer.stateful
    )
    return default and layer.return_sequences and not special


def _recurrent(
    chunk: int, layer: keras.Layer, call: Callable[..., Any], sequences: Any, *args: Any, **kwargs: Any
) -> Any:
    if args or kwargs.get("initial_state") is not None or kwargs.get("mask") is not None:
        return call(sequences, *args, **kwargs)
    weights = [weight.value for weight in (layer.cell.kernel, layer.cell.recurrent_kernel, layer.cell.bias)]
    return recur(_KINDS[type(layer)], sequences, weights, chunk)


def _dense(layer: keras.Layer, call: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a dense layer as one large product. Keras would make one per episode and sum their gradients."""
    if len(inputs.shape) != 3 or not str(layer.activation.__module__).startswith("keras."):
        return call(inputs, *args, **kwargs)
    return unfold(call(fold(inputs), *args, **kwargs), inputs)


@contextmanager
def _computing_in(precision: str, layers: list[keras.Layer]) -> Iterator[None]:
    """Lower the precision of convolutions and dense layers, which take most of the time, and no others."""
    lowered = [
        layer for layer in layers if isinstance(layer, _HEAVY) and layer.dtype_policy.name == "float32"
    ]
    for layer in lowered:
        layer.dtype_policy = f"mixed_{precision}"
    try:
        with intercepting([layer for layer in lowered if layer.use_bias], _with_exact_bias_gradient):
            yield
    finally:
        for layer in lowered:
            layer.dtype_policy = "float32"


def _with_exact_bias_gradient(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Sum the bias's gradient in float32. TensorFlow would use bfloat16, which stalls after 256 terms."""
    with overriding([layer], lambda _: {"use_bias": False, "bias": None, "activation": None}):
        products = call(*args, **kwargs)
    axis = 1 if getattr(layer, "data_format", None) == "channels_first" else len(products.shape) - 1
    others = [other for other in range(len(products.shape)) if other != axis]

    @tf.custom_gradient
    def add(products: Any, bias: Any) -> tuple[Any, Callable[[Any], Any]]:
        def gradient(upstream: Any) -> Any:
            return upstream, tf.cast(tf.reduce_sum(tf.cast(upstream, tf.float32), others), bias.dtype)

        return products + tf.reshape(bias, [-1, *[1] * (len(others) - axis)]), gradient

    return layer.activation(add(products, layer.bias.value))
