"""A transformer block that attends only to recent steps, so that a twin can keep a cache of fixed size."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.errors import StreamtrainError, check_whole
from streamtrain.models.layers.core import fold, serializable, unfold

_MASKED = -1e9  # added to the score of a step that may not be seen
_BIAS_GAIN = 4.0  # so that the bias by distance is learned about as fast as the scores


@serializable
class TransformerBlock(keras.Layer):
    """Causal self-attention over the last `context` steps, and then a dense network.

    It maps `[B, T, any]` to `[B, T, units]`, which are not normalised. Each head has a learned bias for each
    distance in time, and there is no absolute position. So an episode may be longer than any in training.

    Args:
        context: the steps that each step attends to, itself included.
        heads: must divide `units`.
    """

    def __init__(self, units: int, context: int, heads: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name, value, least in (("units", units, 1), ("context", context, 2), ("heads", heads, 1)):
            check_whole(f"`{name}`", value, least)
        if units % heads:
            raise StreamtrainError(f"`units` must be a multiple of the {heads} heads, not {units}")
        self.units, self.context, self.heads = int(units), int(context), int(heads)

    @property
    def span(self) -> int:
        return self.context

    def build(self, input_shape: Any) -> None:
        if len(input_shape) != 3:
            raise StreamtrainError(f"a TransformerBlock takes [B, T, features], not {tuple(input_shape)}")
        units, dense = self.units, keras.layers.Dense
        self.entry = dense(units, name="entry") if input_shape[-1] != units else None
        self.mixing, self.merging = dense(3 * units, name="mixing"), dense(units, name="merging")
        self.widening, self.narrowing = (
            dense(2 * units, "relu", name="widening"),
            dense(units, name="narrowing"),
        )
        self.norms = [keras.layers.LayerNormalization(name=f"norm_{number}") for number in range(2)]
        widths = [(self.entry, input_shape[-1]), (self.narrowing, 2 * units)]
        for layer, width in (
            *widths,
            *((it, units) for it in (self.mixing, self.merging, self.widening, *self.norms)),
        ):
            if layer is not None:
                layer.build((None, width))
        # The first head starts with no preference, and each further one prefers more recent steps.
        slopes = np.arange(self.heads)[None] / max(1, self.heads - 1) * 2
        first = -slopes * np.log1p(np.arange(self.context))[:, None] / _BIAS_GAIN
        self.bias = self.add_weight(first.shape, lambda shape, dtype: first.astype(dtype), name="bias")

    def call(self, inputs: Any) -> Any:
        """Steps are taken in blocks of at most a context, so time and memory grow in proportion to T."""
        x, parts = self._before_attention(fold(inputs))
        rows, steps = tf.shape(inputs)[0], tf.shape(inputs)[1]
        count = -(-steps // self.context)
        size = -(-steps // count)
        earlier = tf.minimum(self.context - 1, (count - 1) * size)
        starts = tf.range(count)[:, None] * size
        asking, seen = starts + tf.range(size), starts + tf.range(-earlier, size)

        def blocks(part: Any, places: Any) -> Any:  # [B, blocks, heads, places, width]
            part = tf.reshape(part, [rows, steps, self.heads, self.units // self.heads])
            return tf.transpose(
                tf.gather(part, tf.clip_by_value(places, 0, steps - 1), axis=1), [0, 1, 3, 2, 4]
            )

        query, key, value = map(blocks, parts, (asking, seen, seen))
        ages = tf.range(size)[:, None] - tf.range(-earlier, size)
        allowed = (ages >= 0) & (ages < self.context) & (seen[:, None, None] >= 0)
        bias = tf.where(allowed, self._bias_of(ages), _MASKED)
        attended = tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True) + bias), value)
        attended = tf.reshape(tf.transpose(attended, [0, 1, 3, 2, 4]), [rows, count * size, self.units])
        return unfold(self._after_attention(x, fold(attended[:, :steps])), inputs)

    def initial_state(self, batch_size: Any) -> list[Any]:
        """The keys and values of the earlier steps, oldest first, and a 1 for each that has happened."""
        shape = (batch_size, self.heads, self.context - 1, self.units // self.heads)
        return [tf.zeros(shape), tf.zeros(shape), tf.zeros((batch_size, self.context - 1))]

    def step(self, x: Any, state: list[Any], started: Any) -> tuple[Any, list[Any]]:
        x, parts = self._before_attention(x[:, 0])
        query, key, value = (tf.reshape(it, [-1, self.heads, 1, self.units // self.heads]) for it in parts)
        keys, values = tf.concat([state[0], key], 2), tf.concat([state[1], value], 2)
        filled = tf.concat([state[2], tf.ones_like(state[2][:, :1])], 1)
        bias = self._bias_of(tf.range(self.context)[None, ::-1]) + _MASKED * (1 - filled[:, None, None])
        attended = tf.matmul(tf.nn.softmax(tf.matmul(query, keys, transpose_b=True) + bias), values)
        output = self._after_attention(x, tf.reshape(attended, [-1, self.units]))
        return output[:, None], [keys[:, :, 1:], values[:, :, 1:], filled[:, 1:]]

    def _bias_of(self, ages: Any) -> Any:
        """`[heads, queries, keys]`, for the `[queries, keys]` numbers of steps from each key to its query."""
        bias = tf.gather(self.bias.value, tf.clip_by_value(ages, 0, self.context - 1))
        return _BIAS_GAIN * tf.transpose(bias, [2, 0, 1])

    def _before_attention(self, rows: Any) -> tuple[Any, list[Any]]:
        x = tf.cast(rows if self.entry is None else self.entry(rows), tf.float32)
        query, key, value = tf.split(tf.cast(self.mixing(self.norms[0](x)), tf.float32), 3, axis=1)
        return x, [query * (self.units // self.heads) ** -0.5, key, value]

    def _after_attention(self, x: Any, attended: Any) -> Any:
        x += tf.cast(self.merging(attended), tf.float32)
        return x + tf.cast(self.narrowing(self.widening(self.norms[1](x))), tf.float32)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:2], self.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, "context": self.context, "heads": self.heads}
