"""Brings an episode to another rate. Each new step is the latest recorded step at or before its time."""

import math
from collections.abc import Mapping, Sized
from functools import cache
from typing import Any

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.defaults import CLOCK, role
from streamtrain.data.episode import as_column
from streamtrain.data.metadata import is_same_rate
from streamtrain.errors import DataError
from streamtrain.formats.common.columns import Deferred

MOST_REPEATS = 100  # of one recorded step

_ROUNDING = 1e-9  # steps
_BLOCK_BYTES = 4 << 20  # of recorded rows, held at a time
_LARGE_ROW_BYTES = 2 << 10  # such rows are probably frames, so those between two steps are not read


def resampling_note(target: float) -> str:
    return (
        f"Resampled to {target:g} Hz: each step is the latest recorded one, with its own action, so run the "
        f"policy at {target:g} Hz. Positions and velocities keep their values and are not averaged. "
        "Differences per step are not rescaled: at a fifth of the recorded rate they move the robot a fifth "
        "as far. Scale those in a loader's format(), or predict the state with --outputs FIELD@1."
    )


def resampled(entries: Mapping[str, Any], rate: float, target: float) -> dict[str, Any]:
    """A flat episode at `target` steps per second instead of `rate`. Nothing is read yet."""
    if is_same_rate(rate, target):
        return dict(entries)
    per_step = [name for name, value in entries.items() if _has_rows(value)]
    actions = (name for name in per_step if role(name) == "action")
    action = min(actions, key=len, default=None)
    stored = cache(lambda name: as_column(name, entries[name]))

    def make(name: str) -> Column:
        column = stored(name)
        if not column.shape:
            return column
        # A few rows more or less could vanish in the new length.
        if action and stored(action).shape[:1] not in ((), column.shape[:1]):
            message = (
                f"field {name!r} has {column.shape[0]} rows, but {action!r} has {stored(action).shape[0]}"
            )
            raise DataError("differing lengths", message)
        is_time = CLOCK.fullmatch(name.lower()) and column.dtype.kind in "iuf" and column.shape[0] > 1
        return (_ResampledClock if is_time else _Resampled)(column, rate / target)

    return {**entries, **{name: Deferred(make, name) for name in per_step}}


def _has_rows(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Column | Sized) and not isinstance(value, str | bytes)


class _Resampled(Column):
    """Row t is row `floor(t * stride)` of another column."""

    def __init__(self, source: Column, stride: float) -> None:
        self.source = source
        self.stride = stride
        self.shape = (math.ceil(source.shape[0] / stride - _ROUNDING), *source.shape[1:])
        self.dtype = source.dtype
        self.is_plain = source.is_plain

    def read_into(self, out: np.ndarray, start: int) -> None:
        row_bytes = max(1, out[:1].nbytes)
        skips = row_bytes >= _LARGE_ROW_BYTES and self.stride > 1
        count = 1 if skips else max(1, int(_BLOCK_BYTES / row_bytes / max(1, self.stride)))
        for first in range(0, len(out), count):
            block = out[first : first + count]
            block[...] = self._at((start + first + np.arange(len(block))) * self.stride)

    def _at(self, places: np.ndarray) -> np.ndarray:
        rows = np.minimum((places + _ROUNDING).astype(np.int64), self.source.shape[0] - 1)
        return self.source.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]


class _ResampledClock(_Resampled):
    """The times of the new steps. Those of the rows that they repeat or skip to would be uneven."""

    def _at(self, places: np.ndarray) -> np.ndarray:
        rows = np.minimum((places + _ROUNDING).astype(np.int64), self.source.shape[0] - 2)
        times = self.source.read(int(rows[0]), int(rows[-1]) + 2)
        before, after = times[rows - rows[0]], times[rows - rows[0] + 1]
        share = (places - rows).reshape(-1, *[1] * (times.ndim - 1))
        return before + (share * (after - before)).astype(self.dtype)
