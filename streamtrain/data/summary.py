"""Reads one episode to check that it is usable, and to find its length, digest and statistics."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import formatted, length_of
from streamtrain.data.fields import FieldSpec, image_layout
from streamtrain.data.reader import Reader
from streamtrain.data.statistics import Moments, Statistics, merge_into
from streamtrain.errors import StreamtrainError

_BLOCK_VALUES = 1 << 20  # values read at a time, so that an episode may be larger than memory


@dataclass(frozen=True)
class Summary:
    length: int
    digest: str  # of the values read; the same wherever and however the episode is stored
    statistics: Statistics  # per element; for images per channel, and none for uint8 images
    held_bytes: int = 0  # memory taken by the result of `load` and `format`, including unused fields


def summarize(reader: Reader, key: str) -> Summary:
    """Read an episode in blocks, and reject NaN and infinity.

    uint8 images need no statistics and are slow to decode, so only three of their frames are read.
    """
    entries = formatted(reader.loader, key)
    columns = reader.open(key, None, entries)
    digest = hashlib.blake2b(digest_size=8)
    statistics: Statistics = {}
    for name, column in columns.items():
        field = reader.spec[name]
        layout = image_layout(name, field)
        if layout and field.dtype == np.uint8 and not reader.is_label(name):
            for step in sorted({0, column.shape[0] // 2, column.shape[0] - 1}):
                digest.update(column.read(step, step + 1).data)
            continue
        counted = reader.counted_rows(name, columns)
        for steps, rows in blocks(column, field, counted):
            check_finite(name, steps, rows)
            digest.update(rows.data)
            merge_into(statistics, {name: Moments.of(_by_channel(rows, layout))})
    return Summary(length_of(columns), digest.hexdigest(), statistics, _held_bytes(entries))


def _held_bytes(value: object) -> int:
    if isinstance(value, Mapping):
        return sum(map(_held_bytes, value.values()))
    in_memory = isinstance(value, np.ndarray) and not isinstance(value, np.memmap) and all(value.strides)
    return getattr(value, "nbytes", 0) if in_memory else 0


def blocks(
    column: Column, field: FieldSpec, counted: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Read a column in blocks. Yields step numbers and their rows, only where `counted` is true."""
    size = max(1, _BLOCK_VALUES // max(1, field.size))
    for start in range(0, column.shape[0], size):
        stop = min(start + size, column.shape[0])
        steps, rows = np.arange(start, stop), column.read(start, stop)
        if counted is not None:
            steps, rows = steps[counted[start:stop]], rows[counted[start:stop]]
        if rows.size:
            yield steps, rows


def check_finite(name: str, steps: np.ndarray, rows: np.ndarray) -> None:
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        first = int(np.argmin(np.isfinite(rows).reshape(len(rows), -1).all(axis=1)))
        kind = "NaN" if np.isnan(rows[first]).any() else "an infinite value"
        raise StreamtrainError(f"field {name!r} holds {kind} at step {steps[first]}")


def _by_channel(rows: np.ndarray, layout: str | None) -> np.ndarray:
    if layout is None:
        return rows
    if layout == "CHW":
        rows = np.moveaxis(rows, 1, -1)
    return rows.reshape(-1, 1 if layout == "HW" else rows.shape[-1])
