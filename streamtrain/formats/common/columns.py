"""Columns that several formats share: raw bytes in a file, and columns made from other columns."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.limits import check_size
from streamtrain.errors import StreamtrainError
from streamtrain.storage.files import File


class Deferred(Column):
    """A lazy column: `make(argument)` is called on first use. Until then it costs nothing and cannot fail."""

    def __init__(self, make: Callable[[Any], Column], argument: Any) -> None:
        self.make = make
        self.argument = argument

    @cached_property
    def made(self) -> Column:
        return self.make(self.argument)

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.made.shape

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.made.dtype

    @property
    def is_plain(self) -> bool:  # type: ignore[override]
        return self.made.is_plain

    def read_into(self, out: np.ndarray, start: int) -> None:
        self.made.read_into(out, start)


def broken(reason: str) -> Deferred:
    """A column that raises an error with the message `reason` when it is used."""
    return Deferred(_reject, reason)


def _reject(reason: str) -> Column:
    raise StreamtrainError(reason)


class Repeated(Column):
    """A per-episode value, repeated on `length` rows. If it is stored as one row, that axis is dropped."""

    def __init__(self, source: Column, length: int) -> None:
        self.source = source
        self.shape = (length, *(source.shape[1:] if source.shape[:1] == (1,) else source.shape))
        self.dtype = source.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        out[...] = read_whole(self.source).reshape(self.shape[1:])


class TimeLast(Column):
    """An array that is stored as `(..., T)`. Each step is spread over all of it, so it is read whole."""

    def __init__(self, source: Column) -> None:
        self.source = source
        self.shape, self.dtype = (source.shape[-1], *source.shape[:-1]), source.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        out[...] = np.moveaxis(read_whole(self.source)[..., start : start + len(out)], -1, 0)


def constant(value: Any, length: int) -> Column:
    """A column that repeats a number or a string on `length` rows."""
    return ArrayColumn(np.broadcast_to(value, (length,)))


def read_whole(column: Column) -> np.ndarray:
    """Read all of a stored array, which may be a scalar."""
    if isinstance(column, ArrayColumn):
        return column.array
    check_size(f"an array of shape {column.shape}", math.prod(column.shape) * column.dtype.itemsize)
    out = np.empty(column.shape or (1,), column.dtype)
    if out.size:
        column.read_into(out, 0)
    return out.reshape(column.shape)


def as_text(column: Column) -> Column:
    """Decode byte strings to NumPy strings. They are read now, since the longest one decides the dtype."""
    stored = read_whole(column)
    texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in stored.flat]
    return ArrayColumn(np.array(texts, dtype=str).reshape(stored.shape))


class RawColumn(Column):
    """Uncompressed rows that are contiguous in a file. A scalar, of shape (), reads as one row."""

    is_plain = True

    def __init__(self, file: File, offset: int, shape: tuple[int, ...], stored: np.dtype) -> None:
        self.file = file
        self.offset = offset
        self.shape = shape
        self.swapped = not stored.isnative
        self.dtype = stored.newbyteorder("=") if self.swapped else stored
        self.row_bytes = math.prod(shape[1:]) * stored.itemsize

    def read_into(self, out: np.ndarray, start: int) -> None:
        self.file.read_into(out, self.offset + start * self.row_bytes)
        if self.swapped:
            out.byteswap(inplace=True)
