"""The `Batch` class, and the layout of a batch's arrays in a slot."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from streamtrain.data.fields import Spec
from streamtrain.data.text_columns import TextColumn
from streamtrain.stream.sampler import Segment

_ALIGNMENT = 64  # bytes; TensorFlow aborts the process if a buffer is less aligned


class Batch(Mapping[str, np.ndarray]):
    """A mapping from field names to `[B, T, ...]` arrays, padded on the right with zeros.

    It stays valid for as long as anything refers to it or to one of its arrays. A text field is given
    by name too, but iterating leaves it out, so that every value can become a tensor.

    Attributes:
        texts: each text field as a `[B, T]` array of strings, padded with empty ones.
        mask: bool `[B, T]`, true on real steps and false on padding.
        loss_mask: like `mask`, but also false on the burn-in steps before each window.
        episode_keys: the episode of each row.
        starts: int `[B]`, the step of its episode at which each row begins.
    """

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        segments: Sequence[Segment],
        lengths: Sequence[int],
        staged: Any = None,
        texts: Sequence[Mapping[str, TextColumn]] = (),
    ) -> None:
        self._texts = texts
        self._staged = staged
        self._arrays = arrays
        self._segments = segments
        self.mask = np.arange(next(iter(arrays.values())).shape[1]) < np.array(lengths)[:, None]
        self.episode_keys = [segment.key for segment in segments]

    @property
    def starts(self) -> np.ndarray:
        return np.array([segment.start for segment in self._segments])

    @property
    def loss_mask(self) -> np.ndarray:
        leads = np.array([segment.lead for segment in self._segments])
        return self.mask & (np.arange(self.mask.shape[1]) >= leads[:, None])

    @cached_property
    def texts(self) -> dict[str, np.ndarray]:
        texts = {}
        for name in self._texts[0] if self._texts else ():
            steps = np.concatenate([row[name].read() for row in self._texts])
            texts[name] = np.zeros(self.mask.shape, steps.dtype)
            texts[name][self.mask] = steps
        return texts

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name] if name in self._arrays else self.texts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in self.items())
        return f"Batch({fields})"


def blank_batch(spec: Spec) -> Batch:
    """A one-step batch with no loss, for a worker that gets no row of a batch but must join the update."""
    arrays = field_views(aligned_copy(np.zeros(batch_bytes(spec, 1, 1), np.uint8)), spec, 1, 1)
    for array in arrays.values():
        array.fill(1)  # a Masking layer would take zeros for an empty sequence, which cuDNN rejects
    return Batch(arrays, [Segment("", 0, 1, lead=1)], [1])


def excerpt(batch: Batch, rows: int, steps: int) -> Batch:
    """A copy of the start of a batch, in which every real step has a loss."""
    parts = {name: np.ascontiguousarray(array[:rows, :steps]) for name, array in batch.items()}
    arrays = {
        name: aligned_copy(it.reshape(-1).view(np.uint8)).view(it.dtype).reshape(it.shape)
        for name, it in parts.items()
    }
    segments = [it._replace(lead=0) for it in batch._segments[:rows]]
    return Batch(arrays, segments, batch.mask[:rows, :steps].sum(axis=1).tolist())


def batch_bytes(spec: Spec, rows: int, steps: int) -> int:
    return max(_ALIGNMENT, sum(_aligned(rows * steps * field.step_bytes) for field in spec.values()))


def field_views(memory: np.ndarray, spec: Spec, rows: int, steps: int) -> dict[str, np.ndarray]:
    """Divide `memory` into one aligned `[rows, steps, ...]` view per field."""
    arrays = {}
    offset = 0
    for name, field in spec.items():
        size = rows * steps * field.step_bytes
        arrays[name] = memory[offset : offset + size].view(field.dtype).reshape(rows, steps, *field.shape)
        offset += _aligned(size)
    return arrays


def aligned_copy(memory: np.ndarray) -> np.ndarray:
    """Copy a byte array into private memory that is aligned for TensorFlow."""
    block = np.empty(memory.size + _ALIGNMENT, np.uint8)
    copy = block[-block.ctypes.data % _ALIGNMENT :][: memory.size]
    copy[:] = memory
    return copy


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def staged(batch: Batch) -> Any:
    """What its `Feed`'s `stage` made of the batch, if that ran in time."""
    return batch._staged
