"""Columns: fields of an episode that are read lazily, and only in the rows that are needed."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from streamtrain.data.limits import check_size


class Column:  # not an ABC, whose isinstance checks would take a tenth of a small episode's time
    """One field of one episode, not yet read.

    If finding `shape` and `dtype` costs I/O, make them cached properties, so an unused column costs nothing.
    """

    shape: tuple[int, ...]  # (T, ...), after decoding
    dtype: np.dtype
    is_plain = False  # reading only copies bytes from a file, so a cache would gain nothing

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fill `out` with the `len(out)` rows from `start` on.

        `out` is C-contiguous, not empty, and has this column's dtype and row shape. It is usually part
        of a batch in shared memory, so a reader that writes straight into it copies nothing.
        """
        raise NotImplementedError

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read rows `start` to `stop` into a new array."""
        stop = self.shape[0] if stop is None else stop
        shape = (stop - start, *self.shape[1:])
        check_size(f"an array of shape {shape}", math.prod(shape) * self.dtype.itemsize)
        out = np.empty(shape, self.dtype)
        if out.size:
            self.read_into(out, start)
        return out


class ArrayColumn(Column):
    """A column that is already in memory."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype.newbyteorder("=")

    def read_into(self, out: np.ndarray, start: int) -> None:
        out[...] = self.array[start : start + len(out)]


class Rows(Column):
    """Rows `start` to `stop` of another column. Rows outside that column read as zeros."""

    def __init__(self, source: Column, start: int, stop: int) -> None:
        self.source = source
        self.start = start
        self.shape = (stop - start, *source.shape[1:])
        self.dtype = source.dtype
        self.is_plain = source.is_plain

    def read_into(self, out: np.ndarray, start: int) -> None:
        first = self.start + start
        low, high = max(-first, 0), min(self.source.shape[0] - first, len(out))
        if high - low < len(out):
            out[...] = 0
        if low < high:
            self.source.read_into(out[low:high], first + low)


class Mapped(Column):
    """The result of a row-wise function of `[N, ...]` arrays, applied to columns of equal length."""

    def __init__(self, source: Column, function: Callable[..., np.ndarray], *others: Column) -> None:
        self.sources = sources = (source, *others)
        self.function = function
        probe = function(*(np.zeros((0, *source.shape[1:]), source.dtype) for source in sources))
        self.shape = (sources[0].shape[0], *probe.shape[1:])
        self.dtype = probe.dtype
        self.is_plain = all(source.is_plain for source in sources)

    def read_into(self, out: np.ndarray, start: int) -> None:
        out[...] = self.function(*(source.read(start, start + len(out)) for source in self.sources))


class Chunks(Column):
    """Row t is a chunk of `count` source rows from `t + shift` on, repeating the last after `reach[t]`."""

    def __init__(self, source: Column, shift: int, count: int, reach: np.ndarray) -> None:
        self.source = source
        self.shift = shift
        self.reach = reach
        self.shape = (source.shape[0], count, *source.shape[1:])
        self.dtype = source.dtype
        self.is_plain = source.is_plain

    def read_into(self, out: np.ndarray, start: int) -> None:
        stop = start + len(out)
        offsets = np.minimum(np.arange(self.shape[1]), np.maximum(self.reach[start:stop, None], 1) - 1)
        rows = (np.arange(start, stop)[:, None] + self.shift + offsets).clip(0, self.shape[0] - 1)
        low, high = int(rows.min()), int(rows.max())
        self.source.read(low, high + 1).take(rows - low, axis=0, out=out, mode="clip")


class GatheredRows(Column):
    """Row t holds row `rows[t]` of another column. Each distinct row is read once, so there should be few."""

    def __init__(self, source: Column, rows: np.ndarray) -> None:
        self.source = source
        self.rows = rows
        self.shape = (len(rows), *source.shape[1:])
        self.dtype = source.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        rows = self.rows[start : start + len(out)]
        for row in np.unique(rows).tolist():
            out[rows == row] = self.source.read(row, row + 1)


class LazyEpisode(MutableMapping[str, Any]):
    """An episode that acts as a dict of arrays, and reads each field on first access.

    Fields that `format` and `augment` do not access stay columns in `entries`, so the stream still reads
    only the rows and fields that it needs.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = dict(entries)

    def __getitem__(self, name: str) -> Any:
        value = self.entries[name]
        if isinstance(value, Column):
            value = self.entries[name] = value.read()
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self.entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self.entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __or__(self, other: Mapping[str, Any]) -> "LazyEpisode":
        return LazyEpisode({**self.entries, **other})

    def copy(self) -> "LazyEpisode":
        return LazyEpisode(self.entries)

    def __repr__(self) -> str:
        return f"LazyEpisode({', '.join(self.entries)})"
