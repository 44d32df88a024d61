"""LSTM and GRU over whole sequences with hand-derived gradients, on the built-in layers' weights.

Only the product with the hidden state stays inside the time loop. The input projection and the weight
gradients are single large products. Sequences here are `[T, B, ...]`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import tensorflow as tf

Tensors = Sequence[Any]
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # (carry, inputs) -> (carry, outputs)
Cell = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]  # a Body that takes weights first


def recur(kind: str, sequences: Any, weights: Tensors, chunk: int) -> Any:
    """The outputs `[B, T, units]` of an `lstm` or `gru` that starts from zero.

    Args:
        weights: the Keras cell's kernel, recurrent kernel and bias.
        chunk: the number of steps that XLA compiles as one loop, or 0 for no XLA. It is fixed, so that a new
            sequence length causes no new compilation.
    """
    if not chunk:
        return _layer(kind, sequences, weights, chunk)
    rows, steps = tf.shape(sequences)[0], tf.shape(sequences)[1]
    padded = tf.pad(sequences, [[0, rows % 2], [0, -steps % chunk], [0, 0]])
    # A compiled loop uses one core, so the two halves of the batch run side by side.
    return tf.concat([_layer(kind, half, weights, chunk) for half in tf.split(padded, 2)], 0)[:rows, :steps]


def _layer(kind: str, sequences: Any, weights: Tensors, chunk: int) -> Any:
    kernel, recurrent, bias = weights
    batch, inputs = tf.shape(sequences)[0], tf.transpose(sequences, [1, 0, 2])
    projected = tf.nn.bias_add(tf.matmul(_flat(inputs), kernel), bias if kind == "lstm" else bias[0])
    projected = tf.reshape(projected, [-1, batch, kernel.shape[1]])
    if kind == "lstm":
        hidden = tf.custom_gradient(lambda *tensors: _lstm(chunk, *tensors))(projected, recurrent)
    else:
        hidden = tf.custom_gradient(lambda *tensors: _gru(chunk, *tensors))(projected, recurrent, bias[1])
    return tf.transpose(hidden, [1, 0, 2])


def _lstm(chunk: int, projected: Any, kernel: Any) -> tuple[Any, Callable[[Any], Any]]:
    zeros = tf.zeros((tf.shape(projected)[1], kernel.shape[0]), projected.dtype)
    hidden, *kept = _scan(_lstm_step, [kernel], [zeros, zeros], [projected], 7, chunk)

    def gradient(upstream: Any) -> Any:
        (d_gates,) = _scan(
            _lstm_step_back, [tf.transpose(kernel)], [zeros, zeros], [upstream, *kept], 1, chunk, True
        )
        return d_gates, tf.matmul(_flat(_delayed(hidden)), _flat(d_gates), transpose_a=True)

    return hidden, gradient


def _lstm_step(weights: Tensors, carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
    hidden, before = carry
    i, f, g, o = tf.split(inputs[0] + tf.matmul(hidden, weights[0]), 4, axis=1)
    i, f, g, o = tf.sigmoid(i), tf.sigmoid(f), tf.tanh(g), tf.sigmoid(o)
    cell = f * before + i * g
    squashed = tf.tanh(cell)
    hidden = o * squashed
    return [hidden, cell], [hidden, i, f, g, o, before, squashed]


def _lstm_step_back(weights: Tensors, carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
    upstream, i, f, g, o, before, squashed = inputs
    d_hidden = carry[0] + upstream
    d_cell = carry[1] + _through_tanh(squashed, d_hidden * o)
    parts = [
        _through_sigmoid(i, d_cell * g),
        _through_sigmoid(f, d_cell * before),
        _through_tanh(g, d_cell * i),
        _through_sigmoid(o, d_hidden * squashed),
    ]
    d_gates = tf.concat(parts, axis=1)
    return [tf.matmul(d_gates, weights[0]), d_cell * f], [d_gates]


def _gru(chunk: int, projected: Any, kernel: Any, bias: Any) -> tuple[Any, Callable[[Any], Any]]:
    zeros = tf.zeros((tf.shape(projected)[1], kernel.shape[0]), projected.dtype)
    hidden, *kept = _scan(_gru_step, [kernel, bias], [zeros], [projected], 6, chunk)

    def gradient(upstream: Any) -> Any:
        d_outer, d_inner = _scan(
            _gru_step_back, [tf.transpose(kernel)], [zeros], [upstream, *kept], 2, chunk, True
        )
        d_inner = _flat(d_inner)
        d_kernel = tf.matmul(_flat(_delayed(hidden)), d_inner, transpose_a=True)
        return d_outer, d_kernel, tf.reduce_sum(d_inner, 0)

    return hidden, gradient


def _gru_step(weights: Tensors, carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
    x_z, x_r, x_n = tf.split(inputs[0], 3, axis=1)
    h_z, h_r, h_n = tf.split(tf.nn.bias_add(tf.matmul(carry[0], weights[0]), weights[1]), 3, axis=1)
    z, r = tf.sigmoid(x_z + h_z), tf.sigmoid(x_r + h_r)
    n = tf.tanh(x_n + r * h_n)
    gap = carry[0] - n
    hidden = n + z * gap
    return [hidden], [hidden, z, r, n, h_n, gap]


def _gru_step_back(weights: Tensors, carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
    upstream, z, r, n, h_n, gap = inputs
    d_hidden = carry[0] + upstream
    kept = d_hidden * z
    d_n = _through_tanh(n, d_hidden - kept)
    d_z, d_r = _through_sigmoid(z, d_hidden * gap), _through_sigmoid(r, d_n * h_n)
    d_inner = tf.concat([d_z, d_r, d_n * r], axis=1)
    return [kept + tf.matmul(d_inner, weights[0])], [tf.concat([d_z, d_r, d_n], axis=1), d_inner]


def _through_sigmoid(output: Any, upstream: Any) -> Any:
    return tf.raw_ops.SigmoidGrad(y=output, dy=upstream)


def _through_tanh(output: Any, upstream: Any) -> Any:
    return tf.raw_ops.TanhGrad(y=output, dy=upstream)


def _flat(sequences: Any) -> Any:
    return tf.reshape(sequences, [-1, sequences.shape[-1]])


def _delayed(sequences: Any) -> Any:
    return tf.pad(sequences[:-1], [[1, 0], [0, 0], [0, 0]])


def _scan(
    cell: Cell,
    weights: Tensors,
    carry: Tensors,
    inputs: Tensors,
    outputs: int,
    chunk: int,
    backwards: bool = False,
) -> Tensors:
    """Run `cell` over time and stack its `outputs` results, in compiled chunks unless `chunk` is 0."""
    if not chunk:
        return _loop(partial(cell, weights), carry, inputs, outputs, backwards)[1]
    batch = tf.shape(inputs[0])[1]
    chunks = [tf.reshape(part, [-1, chunk, batch, part.shape[-1]]) for part in inputs]
    compiled = partial(_compiled_loop(cell, outputs, backwards), weights)
    _, results = _loop(compiled, carry, chunks, outputs, backwards)
    return [tf.reshape(part, [-1, batch, part.shape[-1]]) for part in results]


@cache
def _compiled_loop(cell: Cell, outputs: int, backwards: bool) -> Cell:
    def run(weights: Tensors, carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        return _loop(partial(cell, weights), carry, inputs, outputs, backwards)

    return tf.function(run, jit_compile=True, autograph=False)


def _loop(
    body: Body, carry: Tensors, inputs: Tensors, outputs: int, backwards: bool
) -> tuple[Tensors, Tensors]:
    """Run `body` along the first axis of the inputs, and stack its outputs."""
    count = inputs[0].shape[0] or tf.shape(inputs[0])[0]

    def advance(done: Any, carry: Tensors, stacks: Tensors) -> tuple[Any, Tensors, Tensors]:
        index = count - 1 - done if backwards else done
        carry, results = body(carry, [part[index] for part in inputs])
        stacks = [stack.write(index, part) for stack, part in zip(stacks, results, strict=True)]
        return done + 1, carry, stacks

    stacks = [tf.TensorArray(inputs[0].dtype, count) for _ in range(outputs)]
    _, carry, stacks = tf.while_loop(lambda done, *_: done < count, advance, (0, carry, stacks))
    return carry, [stack.stack() for stack in stacks]
