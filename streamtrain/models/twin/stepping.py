"""Runs a sequence model on one step, with the state of its layers passed in and out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from streamtrain.errors import StreamtrainError
from streamtrain.models.compat import all_layers
from streamtrain.models.interception import intercepting, layers_of
from streamtrain.models.layers.core import FrameHistory
from streamtrain.models.twin.memory import HistoryMemory, Memory, RecurrentMemory

_WITH_MEMORY = (keras.layers.RNN, keras.layers.Bidirectional, FrameHistory, Memory)


class CannotStepError(StreamtrainError):
    def __init__(self, layer: keras.Operation, why: str) -> None:
        super().__init__(
            f"layer {layer.name!r} ({type(layer).__name__}) cannot run one step at a time: {why}. "
            "Replace it, bring your own twin (--twin file.py:function), or train without one (--twin none)."
        )


class Stepper:
    """Runs a model once, with T = 1.

    The state is a flat list of `[B, ...]` tensors, all zero at the start of an episode. The first says
    whether the episode has started. The others belong to the *calls* of layers, in order, so a layer that
    is used twice has two states. Saved twins store the state by position, so this order must not change.

    Args:
        state: the state after the previous step; or None at the start, when its shapes are not yet known.
    """

    def __init__(self, state: Sequence[Any] | None, count: Any) -> None:
        self._given = None if state is None else iter(state)
        self._started = self._previous(tf.zeros((count, 1)))[:, 0] > 0
        self.state = [tf.ones((count, 1))]

    def over(self, model: keras.Model) -> AbstractContextManager[None]:
        """Within the block, calling the model reads the given state and fills `self.state` with the next."""
        per_step = layers_of(model, keras.layers.TimeDistributed)
        inside = {id(inner) for layer in per_step for inner in all_layers(layer)}
        return intercepting([it for it in layers_of(model, _WITH_MEMORY) if id(it) not in inside], self._call)

    def _call(self, layer: keras.Layer, call: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        if x.shape[1] != 1:  # the layer runs along an axis other than time
            return call(x, *args, **kwargs)
        memory: Memory
        if isinstance(layer, Memory):
            memory = layer
        elif isinstance(layer, FrameHistory):
            memory = HistoryMemory(layer, x)
        elif isinstance(layer, keras.layers.Bidirectional) or layer.go_backwards:
            raise CannotStepError(layer, "it reads the future")
        else:
            initial_state = args[0] if args else kwargs.get("initial_state")
            memory = RecurrentMemory(layer, x, initial_state, kwargs.get("mask"))
        before = [self._previous(zeros) for zeros in memory.initial_state(tf.shape(x)[0])]
        place = len(self.state)  # before the state of any layer that `step` calls, as it was read
        output, self.state[place:place] = memory.step(x, before, self._started)
        return output

    def _previous(self, zeros: Any) -> Any:
        return zeros if self._given is None else tf.cast(next(self._given), zeros.dtype)
