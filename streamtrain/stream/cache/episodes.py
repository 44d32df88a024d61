"""Formatted, decoded episodes, shared by all loaders of one stream.

Room for an episode is set aside when it is first met, and its rows are filled in as they are read, so a
window costs no more than its own rows. Nothing is evicted: when every episode comes once an epoch, keeping
the first ones is as good as any rule.

It lives as long as its stream, so other fields or another `format` never meet it. Each entry lists the
files that it came from, and they are looked at again once an epoch.
"""

import contextlib
import math
import pickle
import shutil
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.episode import formatted
from streamtrain.data.loader import EpisodeLoader, has_built_in_load
from streamtrain.data.reader import Reader
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.columns import Deferred
from streamtrain.storage.versions import Stamps, note_file, recording, stamp
from streamtrain.stream.cache.arena import Arena, ClearedError
from streamtrain.stream.slots import Slot

_OFFSET = struct.Struct("q")
_ENTRY = struct.Struct("3q")  # the epoch of the last look at its files, its newest note, bytes of contents
_NOTE = struct.Struct("2q")  # the note before it, and bytes of stamps
_NOTES_BYTES_PER_ROW = 256  # kept free, so that admitted episodes can be filled in
# A cache that has been cleared, or whose disk is full, is only a miss.
_MISS = contextlib.suppress(ClearedError, OSError)


class _Place(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # from the end of the contents: a byte per row that says whether it is there, then the rows


def make_cache(
    reader: Reader, keys: Sequence[str], size: int | None, default_size: int, folder: str | None
) -> "Cache | None":
    """A cache of `size` bytes. With None: half of the disk of `folder`, or `default_size` if it helps."""
    if size == 0 or not keys or (size is None and folder is None and not _is_worth_caching(reader, keys[0])):
        return None
    try:
        slot = Slot(folder=folder)
        default_size = default_size if folder is None else shutil.disk_usage(folder).free // 2
        return Cache(reader, keys, slot, size or default_size, in_memory=folder is None)
    except OSError as error:
        raise StreamtrainError(f"cannot keep a cache in {folder}: {error.strerror}") from None


def _is_worth_caching(reader: Reader, key: str) -> bool:
    if not has_built_in_load(reader.loader):
        return False
    try:
        entries = formatted(reader.loader, key)
        values = [entries[name] for name in reader.fields]
        return not all(isinstance(value, np.generic) or getattr(value, "is_plain", False) for value in values)
    except Exception:  # reported when the episode is streamed
        return False


class Cache:
    def __init__(
        self, reader: Reader, keys: Sequence[str], slot: Slot, capacity: int, in_memory: bool
    ) -> None:
        self.capacity = capacity
        self.in_memory = in_memory
        self.arena = Arena(slot, _OFFSET.size * len(keys), capacity)
        self._loader = reader.loader
        self._fields = reader.fields
        self._table = {key: Arena.START + _OFFSET.size * number for number, key in enumerate(keys)}

    def entries(self, key: str, epoch: int, every_field: bool) -> Mapping[str, Any]:
        """What `formatted` gives; without `every_field`, perhaps only what the reader needs."""
        visit = _Visit(self.arena, self._loader, key)
        with _MISS:
            if found := visit.find(self._table[key], epoch):
                return found
        real = visit.real
        with _MISS:
            return visit.admit(self._table[key], epoch, self._fields, every_field) or real
        return real


class _Visit:
    """One use of one episode's entry."""

    def __init__(self, arena: Arena, loader: EpisodeLoader, key: str) -> None:
        self._arena = arena
        self._loader = loader
        self._key = key
        self._generation = arena.generation
        self._entry = 0
        self._unnoted: Stamps = {}

    @cached_property
    def real(self) -> Mapping[str, Any]:
        def load() -> Mapping[str, Any]:
            for path in self._loader.list_files(self._key):
                note_file(path)
            return formatted(self._loader, self._key)

        return self._recorded(load)

    def find(self, cell: int, epoch: int) -> dict[str, Any] | None:
        arena = self._arena
        with arena.using(self._generation):
            (self._entry,) = _OFFSET.unpack(arena.read(_OFFSET.size, cell))
            if not self._entry:
                return None
            looked, note, size = _ENTRY.unpack(arena.read(_ENTRY.size, self._entry))
            if looked != epoch:
                if not self._is_fresh(note):
                    arena.write(_OFFSET.pack(0), cell)
                    return None
                arena.write(_OFFSET.pack(epoch), self._entry)
            return self._view(arena.read(size, self._entry + _ENTRY.size))

    def admit(self, cell: int, epoch: int, fields: Sequence[str], every_field: bool) -> dict[str, Any] | None:
        arena = self._arena
        (places, small, unread), size = self._recorded(lambda: self._lay_out(fields, every_field))
        contents = pickle.dumps((places, small, unread))
        rows = sum(place.shape[0] for place in places.values())
        with arena.using(self._generation), arena.exclusively():
            if any(arena.read(_OFFSET.size, cell)):  # another loader was first
                return None
            entry = arena.allot(_ENTRY.size + len(contents) + size, spare=rows * _NOTES_BYTES_PER_ROW)
            if entry is None:
                return None
            self._entry = entry
            arena.write(_ENTRY.pack(epoch, 0, len(contents)) + contents, entry)
            if not self._note():
                return None
            arena.write(_OFFSET.pack(entry), cell)
        view = self._view(contents)
        for name in places:
            if isinstance(values := self.real[name], np.ndarray) and values.size:  # dear to make again
                self._store(view[name], np.ascontiguousarray(values, view[name].dtype), 0)
        return view

    def read(self, column: "_CachedColumn", out: np.ndarray, start: int) -> None:
        arena = self._arena
        with _MISS, arena.using(self._generation):
            if b"\0" not in arena.read(len(out), column.flags + start):
                return arena.read_into(out.data.cast("B"), column.rows + start * column.row_bytes)
        source = self._column(column.name)
        if self._recorded(lambda: (source.shape, source.dtype)) != (column.shape, column.dtype):
            raise StreamtrainError(f"field {column.name!r} changed while it was being read")
        self._recorded(lambda: source.read_into(out, start))
        with _MISS:
            self._store(column, out, start)

    def _recorded(self, work: Callable[[], Any]) -> Any:
        with recording() as stamps:
            result = work()
        self._unnoted |= stamps
        return result

    def _column(self, name: str) -> Column:
        value = self.real[name]
        return value if isinstance(value, Column) else ArrayColumn(np.asarray(value))

    def _lay_out(self, fields: Sequence[str], every_field: bool) -> tuple[tuple[Any, ...], int]:
        """Fields with a place in the entry, small values, and columns that stay unread; and the bytes."""
        places, small, unread, size = {}, {}, [], 0
        for name, value in self.real.items():
            needed = name in fields or isinstance(value, Mapping)  # it may hold needed ones, nested
            if not needed and (not every_field or isinstance(value, Column)):
                unread += [name] * every_field
            elif isinstance(value, Column | np.ndarray) and value.shape and value.dtype.kind in "biuf":
                places[name] = _Place(value.shape, value.dtype.newbyteorder("="), size)
                size += value.shape[0] + math.prod(value.shape) * value.dtype.itemsize
            elif isinstance(value, Column):
                unread.append(name)
            else:
                small[name] = value
        return (places, small, unread), size

    def _view(self, contents: bytes) -> dict[str, Any]:
        places, small, unread = pickle.loads(contents)  # written by this stream's own loaders
        base = self._entry + _ENTRY.size + len(contents)
        cached = {name: _CachedColumn(self, name, place, base) for name, place in places.items()}
        return cached | small | {name: Deferred(self._column, name) for name in unread}

    def _store(self, column: "_CachedColumn", rows: np.ndarray, start: int) -> None:
        """The flags come last, so a loader that dies half-way leaves a miss."""
        arena = self._arena
        with arena.using(self._generation):
            with arena.exclusively():
                if not self._note():
                    return
            arena.write(rows.data.cast("B"), column.rows + start * column.row_bytes)
            arena.write(b"\1" * len(rows), column.flags + start)

    def _note(self) -> bool:
        """Add the files read since the last note to the entry's list. False if there is no room."""
        if not self._unnoted:
            return True
        arena, stamps, link = self._arena, pickle.dumps(self._unnoted), self._entry + _OFFSET.size
        note = arena.allot(_NOTE.size + len(stamps))
        if note is None:
            return False
        arena.write(arena.read(_OFFSET.size, link) + _OFFSET.pack(len(stamps)) + stamps, note)
        arena.write(_OFFSET.pack(note), link)
        self._unnoted = {}
        return True

    def _is_fresh(self, note: int) -> bool:
        while note:
            earlier, size = _NOTE.unpack(self._arena.read(_NOTE.size, note))
            stamps = pickle.loads(self._arena.read(size, note + _NOTE.size))
            if any(stamp(path) != then for path, then in stamps.items()):
                return False
            note = earlier
        return True


class _CachedColumn(Column):
    def __init__(self, visit: _Visit, name: str, place: _Place, base: int) -> None:
        self.visit = visit
        self.name = name
        self.shape, self.dtype = place.shape, place.dtype
        self.flags = base + place.offset
        self.rows = self.flags + place.shape[0]
        self.row_bytes = math.prod(place.shape[1:]) * place.dtype.itemsize

    def read_into(self, out: np.ndarray, start: int) -> None:
        self.visit.read(self, out, start)
