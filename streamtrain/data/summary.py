"""Reads one episode to check that it is usable, and to find its length, digest and statistics."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import columns_of, length_of, tracked
from streamtrain.data.fields import FieldSpec, image_layout
from streamtrain.data.health.checker import Checker, Observations
from streamtrain.data.reader import Reader
from streamtrain.data.shrinking import Shrinker
from streamtrain.data.statistics import Moments, Statistics, merge_into
from streamtrain.data.text_columns import EncodedColumn
from streamtrain.errors import StreamtrainError
from streamtrain.storage.versions import Stamp, Stamps, recording

_BLOCK_VALUES = 1 << 20  # values read at a time, so that an episode may be larger than memory


@dataclass(frozen=True)
class Summary:
    length: int
    digest: str  # of the values read; the same wherever and however the episode is stored
    statistics: Statistics  # per element; for images per channel, and none for uint8 images
    held_bytes: int = 0  # memory taken by the result of `load` and `format`, including unused fields
    observations: Observations | None = None
    files: Sequence[tuple[str, Stamp]] = ()  # those that were read


def summarize(
    reader: Reader, key: str, checker: Checker | None = None, shrinker: Shrinker | None = None
) -> Summary:
    """Read an episode in blocks, reject NaN and infinity, and let `checker` look at it.

    uint8 images need no statistics and are slow to decode, so only three of their frames are in the digest.
    With a `shrinker`, all frames are decoded for it to store, and the others are taken as they pass.
    """
    with recording() as stamps:
        summary = _summary(reader, key, checker, shrinker, stamps)
    return replace(summary, files=list(stamps.items()))


def store_frames(shrinker: Shrinker, reader: Reader, key: str) -> int:
    """Let the shrinker store an episode's frames, and return the episode's length."""
    with recording() as stamps:
        entries = tracked(reader.loader, key)
        length = length_of(reader.open(key, None, entries))
        if shrinker.shrinkings:
            shrinker.store(key, columns_of(entries, reader.fields), stamps)
    return length


class _DigestedFrames(Column):
    """A camera's column that keeps the frames for the digest when they are read, to save a seek for each."""

    def __init__(self, source: Column) -> None:
        self.source, self.shape, self.dtype = source, source.shape, source.dtype
        self.is_plain = source.is_plain
        self._kept: dict[int, np.ndarray] = {}

    def read_into(self, out: np.ndarray, start: int) -> None:
        if len(out) == 1 and start in self._kept:
            out[0] = self._kept[start]
            return
        self.source.read_into(out, start)
        for step in _digested_steps(self):
            if start <= step < start + len(out):
                self._kept[step] = out[step - start].copy()


def _digested_steps(column: Column) -> list[int]:
    return sorted({0, column.shape[0] // 2, column.shape[0] - 1})


def _summary(
    reader: Reader, key: str, checker: Checker | None, shrinker: Shrinker | None, stamps: Stamps
) -> Summary:
    entries = tracked(reader.loader, key)
    held_bytes = _held_bytes(entries)
    cameras = list(shrinker.shrinkings) if shrinker else []
    if checker or cameras:
        own = columns_of(entries, reader.fields)
        own |= {name: _DigestedFrames(own[name]) for name in cameras}
        entries = {**entries, **(own := checker.watch(own) if checker else own)}
        if shrinker:
            shrinker.store(key, own, stamps)
    columns = reader.open(key, None, entries)
    digest = hashlib.blake2b(digest_size=8)
    statistics: Statistics = {}
    for name, column in columns.items():
        if isinstance(column, EncodedColumn):  # the text, which does not depend on a vocabulary or a machine
            digest.update(ascii((column.text.sentences, column.text.starts)).encode())
            continue
        field = reader.spec[name]
        layout = image_layout(name, field)
        if layout and field.dtype == np.uint8 and not reader.is_label(name):
            for step in _digested_steps(column):
                digest.update(column.read(step, step + 1).data)
            continue
        counted = reader.counted_rows(name, columns)
        for steps, rows in blocks(column, field, counted):
            check_finite(name, steps, rows)
            digest.update(rows.data)
            merge_into(statistics, {name: Moments.of(_by_channel(rows, layout))})
    observations = checker.observe(key, entries) if checker else None
    return Summary(length_of(columns), digest.hexdigest(), statistics, held_bytes, observations)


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
