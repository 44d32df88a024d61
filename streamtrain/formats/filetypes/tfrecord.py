"""TFRecord files of `tf.train.Example` messages, read by offset.

A record can hold a gigabyte of images, and a protobuf library would parse all of it to give one
value. So the wire format is walked here, from header to header, and only what is asked for is read.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import google_crc32c
import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.limits import check_size
from streamtrain.errors import StreamtrainError
from streamtrain.storage.checksums import verify_once
from streamtrain.storage.files import COLUMN_BYTES, File, known, unreadable

_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that length
FRAMING_BYTES = _HEADER.size + 4
_BUFFER_BYTES = 4096
_BLOCK_BYTES = 2**16  # of a list of integers; a window costs at most two blocks more than its own bytes
_LONGEST_VARINT = 10
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class Kind(IntEnum):
    """The kinds of list, by their field numbers in `tf.train.Feature`."""

    BYTES = 1
    FLOATS = 2
    INTEGERS = 3


class Span(NamedTuple):
    start: int
    stop: int


@dataclass(frozen=True)
class Record:
    """The location of one serialized Example: `span` of `file`, or of `content` if that is given."""

    file: File
    number: int
    span: Span
    content: bytes | None = field(default=None, compare=False)

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.content is not None:
            return np.frombuffer(self.content, np.uint8, stop - start, start)
        check_size(self.label, stop - start)
        out = np.empty(stop - start, np.uint8)
        if out.size:
            self.file.read_into(out, start)
        return out

    @property
    def label(self) -> str:
        return f"{self.file.path}, record {self.number}"

    def damaged(self, cause: str) -> StreamtrainError:
        return StreamtrainError(f"{self.label} is damaged, or is not a tf.train.Example ({cause})")


def count_records(file: File) -> tuple[int, bool]:
    """The number of whole records, and whether anything damaged follows them."""
    count, offset = 0, 0
    try:
        while offset < file.size or not file.size:
            offset = _end_of_record(file, offset, count)
            count += 1
    except StreamtrainError:
        return count, True
    return count, False


def find_record(file: File, number: int) -> Record:
    """Locate a record and verify its checksum. The offsets of the earlier ones are cached per process."""
    starts = known.get((file, "records")) or [0]
    if len(starts) <= number + 1:
        starts = list(starts)  # another thread may be reading the cached list
        while len(starts) <= number + 1:
            starts.append(_end_of_record(file, starts[-1], len(starts) - 1))
        known.put((file, "records"), starts, COLUMN_BYTES + 40 * len(starts))
    record = Record(file, number, Span(starts[number] + _HEADER.size, starts[number + 1] - 4))
    verify_once(file, f"record {number}", partial(_verify, record))
    return record


def _end_of_record(file: File, offset: int, number: int) -> int:
    header = np.zeros(_HEADER.size, np.uint8)
    if offset + _HEADER.size > file.size:
        raise unreadable(file.path, "a TFRecord file", f"it ends before record {number}")
    file.read_into(header, offset)
    length, checksum = _HEADER.unpack(header.data)
    if checksum != masked_crc32c(header[:8].tobytes()):
        if not number:  # no valid file starts this way, and `unreadable` says so when given a magic
            raise unreadable(file.path, "an uncompressed TFRecord file", "", bytes(~header))
        raise unreadable(file.path, "a TFRecord file", f"the length of record {number} fails its checksum")
    if offset + length + FRAMING_BYTES > file.size:
        raise unreadable(file.path, "a TFRecord file", f"it ends within record {number}")
    return offset + length + FRAMING_BYTES


def masked_crc32c(data: bytes) -> int:
    """TFRecord's checksum."""
    return _masked(google_crc32c.value(data))


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _verify(record: Record) -> None:
    start, stop = record.span
    stored, crc = int(record.read(stop, stop + 4).view("<u4")[0]), 0
    if stored:  # some hand-written writers leave it out
        for block in record.file.blocks(start, stop):
            crc = google_crc32c.extend(crc, block.tobytes())
        if _masked(crc) != stored:
            raise StreamtrainError(f"{record.label} is damaged: its contents fail their checksum")


class Example:
    """The named lists of one record. Opening it reads their names and nothing of their values."""

    def __init__(self, record: Record) -> None:
        self.record = record
        key = record.file, record.number, "lists"
        self.lists: dict[str, tuple[Kind, Span] | None] = known.get(key)
        if self.lists is None:
            self.lists = dict(_lists(_Cursor(record)))
            known.put(key, self.lists, COLUMN_BYTES * (1 + len(self.lists)))

    def values(self, name: str, kind: Kind) -> Column:
        """One list as a flat column of objects (bytes), float32 or int64."""
        if name not in self.lists:
            raise StreamtrainError(f"{self.record.label} has no {name!r}, which features.json declares")
        stored, span = self.lists[name] or (kind, Span(0, 0))
        if stored is not kind:
            raise StreamtrainError(
                f"{self.record.label} stores {name!r} as {stored.name.lower()}, "
                f"but features.json implies {kind.name.lower()}"
            )
        if kind is Kind.BYTES:
            return _Strings(self.record, self._spans(span))
        spans = self._spans(span)
        if len(spans) == 1:
            return (_Floats if kind is Kind.FLOATS else _Integers)(self.record, Span(*spans[0].tolist()))
        # Numbers that are not packed into one run are legal, though no common writer produces them.
        runs = [self.record.read(start, stop).tobytes() for start, stop in spans.tolist()]
        content = b"".join(runs)
        joined = Record(self.record.file, self.record.number, Span(0, len(content)), content)
        if kind is Kind.FLOATS:
            return _Floats(joined, joined.span)
        return ArrayColumn(_varints(joined.read(*joined.span), joined))

    def _spans(self, span: Span) -> np.ndarray:
        """[N, 2]: where each byte string or run of numbers in a list starts and stops."""
        key = self.record.file, self.record.number, span
        if (spans := known.get(key)) is None:
            items = (item for number, item in _Cursor(self.record).fields(span) if number == 1)
            spans = np.fromiter(items, np.dtype((np.int64, 2)))
            known.put(key, spans, COLUMN_BYTES + spans.nbytes)
        return spans


class _Cursor:
    """Reads headers through a small buffer, since neighbouring ones are often close."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.buffer = b""
        self.top = 0

    def fields(self, span: Span) -> Iterator[tuple[int, Span]]:
        """Yield the field number and the value's span for each field of the message at `span`."""
        offset = span.start
        while offset < span.stop:
            tag, start = self._varint(offset)
            wire_type = tag & 7
            if wire_type == _DELIMITED:
                length, start = self._varint(start)
                offset = start + length
            elif wire_type == _VARINT:
                offset = self._varint(start)[1]
            elif wire_type in (_FIXED32, _FIXED64):
                offset = start + (4 if wire_type == _FIXED32 else 8)
            else:
                raise self.record.damaged(f"unknown wire type at byte {offset}")
            if offset > span.stop or not tag >> 3:
                raise self.record.damaged(f"the value at byte {start} does not fit its message")
            yield tag >> 3, Span(start, offset)

    def take(self, start: int, stop: int) -> bytes:
        end = self.record.span.stop
        if start < self.top or min(stop, end) > self.top + len(self.buffer):
            self.top = min(start, end)
            self.buffer = self.record.read(self.top, min(max(stop, start + _BUFFER_BYTES), end)).tobytes()
        return self.buffer[start - self.top : stop - self.top]

    def _varint(self, offset: int) -> tuple[int, int]:
        value = 0
        for index, byte in enumerate(self.take(offset, offset + _LONGEST_VARINT)):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, offset + index + 1
        raise self.record.damaged(f"the number at byte {offset} does not end")


def _lists(cursor: _Cursor) -> Iterator[tuple[str, tuple[Kind, Span] | None]]:
    """Yield each list's name, kind and span. Field 1 of an Example maps names (1) to Features (2)."""
    for number, features in cursor.fields(cursor.record.span):
        if number != 1:
            continue
        for _, entry in cursor.fields(features):
            parts = dict(cursor.fields(entry))
            name = cursor.take(*parts[1]).decode(errors="replace") if 1 in parts else ""
            stored = cursor.fields(parts.get(2, Span(0, 0)))
            yield name, next(((Kind(kind), span) for kind, span in stored if kind <= max(Kind)), None)


class _Strings(Column):
    dtype = np.dtype(object)

    def __init__(self, record: Record, spans: np.ndarray) -> None:
        self.record = record
        self.spans = spans
        self.shape = (len(spans),)

    def read_into(self, out: np.ndarray, start: int) -> None:
        spans = self.spans[start : start + len(out)].tolist()
        top = spans[0][0]
        data = self.record.read(top, spans[-1][1]).data
        for row, (first, stop) in enumerate(spans):
            out[row] = bytes(data[first - top : stop - top])


class _Floats(Column):
    dtype = np.dtype(np.float32)

    def __init__(self, record: Record, span: Span) -> None:
        if (span.stop - span.start) % 4:
            raise record.damaged(f"the floats at byte {span.start} are cut short")
        self.record = record
        self.offset = span.start
        self.shape = ((span.stop - span.start) // 4,)

    def read_into(self, out: np.ndarray, start: int) -> None:
        first = self.offset + 4 * start
        out[...] = self.record.read(first, first + out.nbytes).view("<f4")


class _Integers(Column):
    """Packed varints. They differ in length, so the list is counted once, in blocks."""

    dtype = np.dtype(np.int64)

    def __init__(self, record: Record, span: Span) -> None:
        self.record = record
        key = record.file, record.number, span, "blocks"
        if (blocks := known.get(key)) is None:
            blocks = self._blocks(span)
            known.put(key, blocks, COLUMN_BYTES + blocks.nbytes)
        self.offsets, self.counts = blocks  # each block's start, and the number of values before it
        self.shape = (int(self.counts[-1]),)

    def read_into(self, out: np.ndarray, start: int) -> None:
        stop = start + len(out)
        first = int(np.searchsorted(self.counts, start, "right")) - 1
        for block in range(first, int(np.searchsorted(self.counts, stop))):
            values = _varints(self.record.read(*self.offsets[block : block + 2].tolist()), self.record)
            top = int(self.counts[block])
            low, high = max(start, top), min(stop, top + len(values))
            out[low - start : high - start] = values[low - top : high - top]

    def _blocks(self, span: Span) -> np.ndarray:
        blocks = [(span.start, 0)]
        while blocks[-1][0] < span.stop:
            offset, count = blocks[-1]
            ends = np.flatnonzero(self.record.read(offset, min(offset + _BLOCK_BYTES, span.stop)) < 0x80)
            if not len(ends):
                raise self.record.damaged(f"the number at byte {offset} does not end")
            blocks.append((offset + int(ends[-1]) + 1, count + len(ends)))
        return np.array(blocks, np.int64).T.copy()


def _varints(data: np.ndarray, record: Record) -> np.ndarray:
    """Decode varints to int64. Each byte holds 7 bits, lowest first, and a top bit set if more follow."""
    ends = np.flatnonzero(data < 0x80)
    if len(ends) == len(data):
        return data.astype(np.int64)
    lengths = np.diff(ends, prepend=-1)
    if data[-1] >= 0x80 or lengths.max() > _LONGEST_VARINT:
        raise record.damaged("a number in a list does not end")
    starts = ends + 1 - lengths
    shifts = 7 * (np.arange(len(data)) - np.repeat(starts, lengths))
    parts = (data & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    return np.add.reduceat(parts, starts).view(np.int64)
