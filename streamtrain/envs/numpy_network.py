"""A copy of a small network in NumPy, with which a simulator process runs an episode on its own.

For a cheap environment, a message to the training process and a call of TensorFlow cost more than the step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.runtime.signature import RAW_SUFFIX, Arrays, OutputPort


class Operation(NamedTuple):
    """`function(*earlier results, *constants)`. A result's place counts the inputs first."""

    function: Callable[..., np.ndarray]
    places: tuple[int, ...]
    constants: tuple[Any, ...]


@dataclass(frozen=True)
class NumpyNetwork:
    """Its last operation gives the raw output. One that names its own place gets its previous result."""

    inputs: Sequence[str]
    operations: Sequence[Operation]
    port: OutputPort

    def start(self) -> list[Any]:
        """The state of a new episode."""
        return [None] * (len(self.inputs) + len(self.operations))

    def __call__(self, inputs: Arrays, state: list[Any]) -> Arrays:
        """Take a step on a batch of one, and update the state."""
        state[: len(self.inputs)] = (inputs[name][0] for name in self.inputs)
        for place, (function, places, constants) in enumerate(self.operations, len(self.inputs)):
            state[place] = function(*map(state.__getitem__, places), *constants)
        raw, labels = state[-1], HEAD_KINDS[self.port.head].labels
        raw = raw.reshape(*self.port.shape, -1) if labels == "classes" else raw.reshape(self.port.shape)
        action = (
            raw.argmax(-1)
            if labels == "classes"
            else (raw > 0).astype(np.int64)
            if labels == "flags"
            else raw
        )
        return {self.port.name: action, self.port.name + RAW_SUFFIX: raw}


def normalize(values: np.ndarray, mean: np.ndarray, gain: np.ndarray, limit: np.ndarray) -> np.ndarray:
    scaled = (values.astype(mean.dtype, copy=False) - mean) * gain
    return np.maximum(np.minimum(scaled, limit), -limit).astype(np.float32, copy=False)


def denormalize(values: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return values * spread + mean


def reshape(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return values.reshape(shape)


def concatenate(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis=-1)


def dense(values: np.ndarray, kernel: np.ndarray, bias: np.ndarray, activation: str) -> np.ndarray:
    sums = values @ kernel + bias
    return np.maximum(sums, 0) if activation == "relu" else np.tanh(sums) if activation == "tanh" else sums


def gru(
    values: np.ndarray, state: np.ndarray | None, kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    state = np.zeros(len(recurrent), np.float32) if state is None else state
    given, held = (values @ kernel + bias[0]).reshape(3, -1), (state @ recurrent + bias[1]).reshape(3, -1)
    keep, reset = (1 + np.tanh((given[:2] + held[:2]) / 2)) / 2  # a sigmoid that cannot overflow
    return keep * state + (1 - keep) * np.tanh(given[2] + reset * held[2])
