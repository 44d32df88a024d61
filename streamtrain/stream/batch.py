"""A batch, and where its arrays lie in a slot."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from streamtrain.data.fields import Spec
from streamtrain.stream.sampler import Segment

_ALIGNMENT = 64  # TensorFlow aborts the process when handed a buffer that is aligned any less


class Batch(Mapping[str, np.ndarray]):
    """Field names to `[B, T, ...]` arrays, padded on the right with zeros.

    It stays valid for as long as anything refers to it or to one of its arrays.

    Attributes:
        mask: bool `[B, T]`, true on real steps.
        loss_mask: the same, less the burn-in before each window.
        episode_keys: the episode of each row.
        starts: int `[B]`, the step of its episode at which each row begins.
    """

    def __init__(
        self, arrays: dict[str, np.ndarray], segments: Sequence[Segment], lengths: Sequence[int]
    ) -> None:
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

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in self.items())
        return f"Batch({fields})"


def blank_batch(spec: Spec) -> Batch:
    """One step with no loss, for a machine that has no row of a batch but must join its update."""
    arrays = carve(aligned_copy(np.zeros(batch_bytes(spec, 1, 1), np.uint8)), spec, 1, 1)
    for array in arrays.values():
        array.fill(1)  # a Masking layer would take zeros for an empty sequence, which cuDNN refuses
    return Batch(arrays, [Segment("", 0, 1, lead=1)], [1])


def batch_bytes(spec: Spec, rows: int, steps: int) -> int:
    return max(_ALIGNMENT, sum(_aligned(rows * steps * field.step_bytes) for field in spec.values()))


def carve(memory: np.ndarray, spec: Spec, rows: int, steps: int) -> dict[str, np.ndarray]:
    """One aligned `[rows, steps, ...]` view of `memory` per field."""
    arrays = {}
    offset = 0
    for name, field in spec.items():
        size = rows * steps * field.step_bytes
        arrays[name] = memory[offset : offset + size].view(field.dtype).reshape(rows, steps, *field.shape)
        offset += _aligned(size)
    return arrays


def aligned_copy(memory: np.ndarray) -> np.ndarray:
    """A private copy of a byte array, aligned like a slot."""
    block = np.empty(memory.size + _ALIGNMENT, np.uint8)
    copy = block[-block.ctypes.data % _ALIGNMENT :][: memory.size]
    copy[:] = memory
    return copy


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
