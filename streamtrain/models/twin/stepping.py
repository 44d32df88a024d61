"""Runs a sequence model on one step, with the memory of its layers passed in and out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from streamtrain.errors import StreamtrainError
from streamtrain.models.compat import all_layers
from streamtrain.models.interception import intercepting
from streamtrain.models.layers.core import FrameHistory

_REMEMBERING = (keras.layers.RNN, keras.layers.Bidirectional, FrameHistory)


class CannotStepError(StreamtrainError):
    def __init__(self, layer: keras.Operation, why: str) -> None:
        super().__init__(
            f"layer {layer.name!r} ({type(layer).__name__}) cannot run one step at a time: {why}. "
            "Replace it, bring your own twin (--twin file.py:function), or train without one (--twin none)."
        )


class Stepper:
    """One pass over a model with T = 1.

    The state is a flat list of `[B, ...]` tensors, all zero at the start of an episode. The first says
    whether the episode has begun. The others belong to the *calls* of layers, in order, so a layer that
    is used twice has two memories.

    Args:
        state: from the step before; or None for the start, when its shapes are not yet known.
    """

    def __init__(self, state: Sequence[Any] | None, count: Any) -> None:
        self._given = None if state is None else iter(state)
        self._begun = self._recall(tf.zeros((count, 1))) > 0
        self.state = [tf.ones((count, 1))]

    def over(self, model: keras.Model) -> AbstractContextManager[None]:
        """Within this block, a call of the model reads the given state and adds to `self.state`."""
        layers = all_layers(model)
        per_step = [layer for layer in layers if isinstance(layer, keras.layers.TimeDistributed)]
        timeless = {id(inner) for layer in per_step for inner in all_layers(layer)}
        return intercepting(
            [layer for layer in layers if isinstance(layer, _REMEMBERING) and id(layer) not in timeless],
            self._call,
        )

    def _call(
        self, layer: keras.Layer, call: Callable[..., Any], sequences: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if sequences.shape[1] != 1:  # it runs along some other axis than time
            return call(sequences, *args, **kwargs)
        if isinstance(layer, FrameHistory):
            return self._history(layer, sequences[:, 0])
        if isinstance(layer, keras.layers.Bidirectional) or layer.go_backwards:
            raise CannotStepError(layer, "it reads the future")
        initial_state = args[0] if args else kwargs.get("initial_state")
        return self._recurrence(
            layer, sequences[:, 0], initial_state, keras.tree.flatten(kwargs.get("mask"))[0]
        )

    def _recall(self, like: Any) -> Any:
        return tf.zeros_like(like) if self._given is None else tf.cast(next(self._given), like.dtype)

    def _recall_or(self, first: Any) -> Any:
        return _by_row(self._begun, self._recall(first), first)

    def _history(self, layer: FrameHistory, frame: Any) -> Any:
        if layer.frames == 1:
            return frame[:, None]
        past = self._recall_or(tf.concat([frame] * (layer.frames - 1), axis=-1))
        stacked = tf.concat([past, frame], axis=-1)
        self.state.append(stacked[..., frame.shape[-1] :])
        return stacked[:, None]

    def _recurrence(self, layer: keras.layers.RNN, inputs: Any, initial_state: Any, mask: Any) -> Any:
        default = layer.get_initial_state(tf.shape(inputs)[0])
        stock = all(type(part).__module__.startswith("keras.") for part in all_layers(layer))
        recall = self._recall if initial_state is None and stock else self._recall_or
        first = keras.tree.flatten(default if initial_state is None else initial_state)
        states = keras.tree.pack_sequence_as(default, [recall(tf.convert_to_tensor(part)) for part in first])
        before = keras.tree.flatten(states)
        output, states = layer.cell(inputs, states)
        after = keras.tree.flatten(states)
        if mask is not None:  # a masked step keeps the state, and repeats the last output
            after = [_by_row(mask, new, old) for new, old in zip(after, before, strict=True)]
            states = keras.tree.pack_sequence_as(states, after)
        self.state += after
        if mask is not None and layer.zero_output_for_mask:
            output = _by_row(mask, output, tf.zeros_like(output))
        elif mask is not None:
            output = _by_row(mask, output, self._recall(output))
            self.state.append(output)
        output = output[:, None] if layer.return_sequences else output
        if layer.return_state:
            return output, *(states if keras.tree.is_nested(states) else [states])
        return output


def _by_row(flags: Any, where_set: Any, elsewhere: Any) -> Any:
    return tf.where(tf.reshape(flags, [-1, *[1] * (len(where_set.shape) - 1)]), where_set, elsewhere)
