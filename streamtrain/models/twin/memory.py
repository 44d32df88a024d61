"""The interface of layers that remember earlier steps, and adapters for Keras RNNs and `FrameHistory`."""

from typing import Any, Protocol, runtime_checkable

import keras
import tensorflow as tf

from streamtrain.models.compat import all_layers
from streamtrain.models.heads.denoiser import Denoiser
from streamtrain.models.interception import layers_of
from streamtrain.models.layers.core import FrameHistory


@runtime_checkable
class Memory(Protocol):
    """A Keras layer on `[B, T, ...]` that the twin can step. It needs these members, and no base class."""

    span: int  # steps until its state is full, such as the length of a cache; 0 for an RNN

    def initial_state(self, batch_size: Any) -> list[Any]:
        """The state before an episode: a flat list of `[B, ...]` tensors of fixed shape, all zero."""

    def step(self, x: Any, state: list[Any], started: Any) -> tuple[Any, list[Any]]:
        """What `call` gives for the one step `x`, which is `[B, 1, ...]`, and the next state.

        `started` is bool `[B]`, and false on an episode's first step.
        """


def remembers(model: keras.Model) -> bool:
    """Whether the model's outputs depend on earlier observations. A denoiser only counts the steps."""
    histories = [layer for layer in layers_of(model, FrameHistory) if layer.frames > 1]
    memories = [layer for layer in layers_of(model, Memory) if not isinstance(layer, Denoiser)]
    return bool(histories or memories or layers_of(model, keras.layers.RNN))


def steps_to_check(model: keras.Model) -> int:
    """The length of a sequence that fills every memory of the model and then overwrites it."""
    histories = [layer.frames - 1 for layer in layers_of(model, FrameHistory)]
    return 2 * sum([*histories, *(layer.span for layer in layers_of(model, Memory))]) + 1


class HistoryMemory:
    """Adapts one call of a `FrameHistory` to `Memory`. The state is the earlier frames, concatenated."""

    def __init__(self, layer: FrameHistory, x: Any) -> None:
        self.span = layer.frames - 1
        self._shape, self._dtype = (*x.shape[2:-1], x.shape[-1] * self.span), x.dtype

    def initial_state(self, batch_size: Any) -> list[Any]:
        return [tf.zeros((batch_size, *self._shape), self._dtype)] if self.span else []

    def step(self, x: Any, state: list[Any], started: Any) -> tuple[Any, list[Any]]:
        if not self.span:
            return x, []
        frame = x[:, 0]
        stacked = tf.concat([_by_row(started, state[0], tf.concat([frame] * self.span, -1)), frame], -1)
        return stacked[:, None], [stacked[..., frame.shape[-1] :]]


class RecurrentMemory:
    """Adapts one call of a Keras RNN to `Memory`.

    The state is the cell's. If masked steps repeat the last output, that output comes after it.
    """

    span = 0

    def __init__(self, layer: keras.layers.RNN, x: Any, initial_state: Any, mask: Any) -> None:
        self._layer, self._x, self._mask = layer, x, keras.tree.flatten(mask)[0]
        default = layer.get_initial_state(tf.shape(x)[0])
        first = keras.tree.flatten(default if initial_state is None else initial_state)
        self._first = keras.tree.pack_sequence_as(default, list(map(tf.convert_to_tensor, first)))
        built_in = all(type(part).__module__.startswith("keras.") for part in all_layers(layer))
        self._starts_at_zero = built_in and initial_state is None
        self._keeps_output = self._mask is not None and not layer.zero_output_for_mask

    def initial_state(self, batch_size: Any) -> list[Any]:
        outputs = [self._layer.cell(self._x[:, 0], self._first)[0]] if self._keeps_output else []
        return [tf.zeros_like(part) for part in (*keras.tree.flatten(self._first), *outputs)]

    def step(self, x: Any, state: list[Any], started: Any) -> tuple[Any, list[Any]]:
        layer, mask, first = self._layer, self._mask, keras.tree.flatten(self._first)
        before = state[: len(first)]
        if not self._starts_at_zero:
            before = [_by_row(started, *pair) for pair in zip(before, first, strict=True)]
        output, states = layer.cell(x[:, 0], keras.tree.pack_sequence_as(self._first, before))
        after = keras.tree.flatten(states)
        if mask is not None:  # a masked step leaves the state unchanged
            after = [_by_row(mask, *pair) for pair in zip(after, before, strict=True)]
            states = keras.tree.pack_sequence_as(states, after)
            output = _by_row(mask, output, state[-1] if self._keeps_output else tf.zeros_like(output))
        result = output[:, None] if layer.return_sequences else output
        if layer.return_state:
            result = result, *(states if keras.tree.is_nested(states) else [states])
        return result, [*after, output] if self._keeps_output else after


def _by_row(flags: Any, if_true: Any, if_false: Any) -> Any:
    return tf.where(tf.reshape(flags, [-1, *[1] * (len(if_true.shape) - 1)]), if_true, if_false)
