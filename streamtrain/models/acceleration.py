"""Faster implementations of built-in Keras layers, used while tracing. The model itself does not change."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.models.compat import all_layers, overriding, taking_any_shape
from streamtrain.models.fused_rnn import recur
from streamtrain.models.interception import intercepting, layers_of
from streamtrain.models.layers.core import PerStep, fold, unfold
from streamtrain.models.layers.language import Words, once_per_sentence
from streamtrain.models.layers.pretrained import Pretrained

_HEAVY = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_KINDS = {keras.layers.LSTM: "lstm", keras.layers.GRU: "gru"}


@contextmanager
def accelerated(model: keras.Model, precision: str, chunk: int, is_compiled: bool = False) -> Iterator[None]:
    """Use the faster layers within the block. `chunk` is passed to `recur`. On a GPU, RNNs keep cuDNN.

    Args:
        is_compiled: XLA compiles the whole block, so no shape may depend on a value.
    """
    layers = all_layers(model)
    with ExitStack() as stack:
        stack.enter_context(taking_any_shape(model))
        if not is_compiled:
            stack.enter_context(intercepting(layers_of(model, Words), once_per_sentence))
        if precision != "float32":
            stack.enter_context(_computing_in(precision, layers))
        if tf.config.get_visible_devices("GPU"):
            encoders = [layer.layer for layer in layers if type(layer) is PerStep]
            stack.enter_context(intercepting(filter(_can_pad, encoders), _with_rounded_rows))
        else:
            dense = [layer for layer in layers if type(layer) is keras.layers.Dense]
            stack.enter_context(intercepting(filter(_can_fuse, layers), partial(_recurrent, chunk)))
            stack.enter_context(intercepting(dense, _dense))
        yield


@cache
def prepare_xla() -> None:
    """Make XLA multiply matrices with Eigen. Its newer CPU library is slower for the sizes in a policy.

    XLA reads its flags once, and aborts on one that it does not know. So this is done only for the version
    that it was measured on, and the variable is not left for other programs to find.
    """
    if tf.__version__.startswith("2.22.") and "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
        try:
            with tf.device("CPU"):
                tf.function(tf.negative, jit_compile=True, autograph=False)(tf.ones(1))
        finally:
            del os.environ["XLA_FLAGS"]


def cheaper_noise() -> AbstractContextManager[None]:
    """Within the block, random layers use Threefry. Only XLA has it, and XLA's Philox is slow on a CPU."""
    names = ("stateless_normal", "stateless_uniform")
    return overriding(
        [tf.random], lambda it: {name: partial(getattr(it, name), alg="threefry") for name in names}
    )


def padding_single_images(model: keras.Model) -> AbstractContextManager[None]:
    """Within the block, a batch of one image is padded to two before it is convolved.

    With AVX2, oneDNN has only its reference code for a batch of one, which is about fifty times slower.
    """
    return intercepting(filter(_convolves, layers_of(model, keras.layers.TimeDistributed)), _padded_to_two)


def _padded_to_two(
    layer: keras.Layer, call: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    first = keras.tree.flatten(inputs)[0]
    rows = tf.shape(first)[0]
    padded = keras.tree.map_structure(lambda it: tf.concat([it, it[: tf.maximum(2 - rows, 0)]], 0), inputs)
    outputs = call(padded, *args, **kwargs)[:rows]
    return tf.ensure_shape(outputs, [*first.shape[:2], *outputs.shape[2:]])


def _can_pad(encoder: keras.Layer) -> bool:
    """Whether an encoder convolves, and is known to treat each row by itself."""
    parts = [encoder] if isinstance(encoder, Pretrained) else all_layers(encoder)
    is_known = all(type(it).__module__.startswith(("keras.", "streamtrain.")) for it in parts)
    mixes = any(isinstance(it, keras.layers.BatchNormalization) or it.activity_regularizer for it in parts)
    return is_known and not mixes and _convolves(encoder)


def _convolves(layer: keras.Layer) -> bool:
    return any(len(weight.shape) >= 4 for weight in layer.weights)


def rounded_rows(count: Any) -> Any:
    """The next of eight sizes in each doubling, which is at most an eighth more."""
    step = 2 ** tf.reduce_sum(tf.cast(count > 2 ** np.arange(4, 31, dtype=np.int32), tf.int32))
    return -(-count // step) * step


def _with_rounded_rows(
    layer: keras.Layer, call: Callable[..., Any], rows: Any, *args: Any, **kwargs: Any
) -> Any:
    """cuDNN times its algorithms again for each new shape, and the number of real steps varies by batch."""
    count = tf.shape(keras.tree.flatten(rows)[0])[0]

    def padded(part: Any) -> Any:
        padding = [[0, rounded_rows(count) - count]] + [[0, 0]] * (len(part.shape) - 1)
        return tf.ensure_shape(tf.pad(part, padding), [None, *part.shape[1:]])

    return call(keras.tree.map_structure(padded, rows), *args, **kwargs)[:count]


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
