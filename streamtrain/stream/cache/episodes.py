"""A cache of formatted, decoded episodes, shared by all loader processes of one stream.

Space for an episode is allocated when it is first opened, and its rows are stored as they are read, so a
window decodes only its own rows. Nothing is evicted: every episode is read once per epoch, so keeping the
first ones is as good as any rule. The cache ends with its stream, so its fields and `format` never change.

The arena starts with a table of each episode's entry offset, 0 if it has none. An entry holds a header, a
pickled layout, and for each field one "stored" byte per row and then the rows. The header points to a linked
list of stamps of the episode's files. They are checked once per epoch, and a change drops the entry.
"""

import contextlib
import math
import pickle
import shutil
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.loader import is_repeatable
from streamtrain.data.reader import Reader
from streamtrain.data.text_columns import read_text
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.columns import Deferred
from streamtrain.storage.versions import Stamps, note_file, recording, stamp
from streamtrain.stream.cache.arena import Arena, ClearedError
from streamtrain.stream.slots import Slot

_OFFSET = struct.Struct("q")
_ENTRY = struct.Struct("3q")  # header: epoch of the last file check, newest stamp node, layout size
_STAMPS = struct.Struct("2q")  # header of a list node: offset of the previous node, size of its stamps
_STAMP_BYTES_PER_ROW = 256  # kept free, for the stamps that are added as rows are stored
# A cleared cache or a full disk counts as a cache miss.
_AS_MISS = contextlib.suppress(ClearedError, OSError)


class _FieldLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # of the field's "stored" bytes, counted from the end of the pickled layout


def make_cache(
    reader: Reader, keys: Sequence[str], size: int | None, default_size: int, folder: str | None
) -> "Cache | None":
    """Make a cache of `size` bytes, in memory or on the disk of `folder`. Returns None for no cache.

    Without a `size`, it takes half of the free disk, or `default_size` of memory if episodes need decoding.
    """
    if size == 0 or not keys or (size is None and folder is None and not _is_worth_caching(reader, keys[0])):
        return None
    try:
        slot = Slot(folder=folder)
        default_size = default_size if folder is None else shutil.disk_usage(folder).free // 2
        return Cache(reader, keys, slot, size or default_size, in_memory=folder is None)
    except OSError as error:
        raise StreamtrainError(f"cannot keep a cache in {folder}: {error.strerror}") from None


def _is_worth_caching(reader: Reader, key: str) -> bool:
    if not is_repeatable(reader.loader):
        return False
    try:
        entries = reader.entries(key, may_augment=False)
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
        self._reader = reader
        self._table = {key: Arena.START + _OFFSET.size * number for number, key in enumerate(keys)}

    def entries(self, key: str, epoch: int, every_field: bool) -> Mapping[str, Any]:
        """The episode as `Reader.entries` gives it. Without `every_field`, unneeded ones may be absent."""
        load = partial(self._load, key, every_field)
        episode = _CachedEpisode(self.arena, load, self._table[key])
        with _AS_MISS:
            if found := episode.find(epoch):
                return found
        uncached = episode.uncached
        with _AS_MISS:
            return episode.insert(epoch, self._reader, every_field) or uncached
        return uncached

    def _load(self, key: str, may_augment: bool) -> Mapping[str, Any]:
        for path in self._reader.loader.list_files(key):
            note_file(path)
        return self._reader.entries(key, may_augment)


class _CachedEpisode:
    """One process's access to one episode's entry. The episode is loaded only on a miss."""

    def __init__(self, arena: Arena, load: Callable[[], Mapping[str, Any]], table_offset: int) -> None:
        self._arena = arena
        self._table_offset = table_offset
        self._load = load
        self._generation = arena.generation
        self._entry = 0
        self._unsaved_stamps: Stamps = {}

    @cached_property
    def uncached(self) -> Mapping[str, Any]:
        return self._recording_files(self._load)

    def find(self, epoch: int) -> dict[str, Any] | None:
        arena = self._arena
        with arena.using(self._generation):
            (self._entry,) = _OFFSET.unpack(arena.read(_OFFSET.size, self._table_offset))
            if not self._entry:
                return None
            checked_epoch, node, size = _ENTRY.unpack(arena.read(_ENTRY.size, self._entry))
            if checked_epoch != epoch:
                if not self._is_fresh(node):
                    arena.write(_OFFSET.pack(0), self._table_offset)
                    return None
                arena.write(_OFFSET.pack(epoch), self._entry)
            return self._read_layout(arena.read(size, self._entry + _ENTRY.size))

    def insert(self, epoch: int, reader: Reader, every_field: bool) -> dict[str, Any] | None:
        """Allocate the episode's entry. Returns None if there is no room or it already has one."""
        arena = self._arena
        (stored, small, unread), size = self._recording_files(lambda: self._lay_out(reader, every_field))
        layout = pickle.dumps((stored, small, unread))
        rows = sum(field.shape[0] for field in stored.values())
        with arena.using(self._generation), arena.allocating():
            if any(arena.read(_OFFSET.size, self._table_offset)):  # another loader has just inserted it
                return None
            entry = arena.allocate(_ENTRY.size + len(layout) + size, spare=rows * _STAMP_BYTES_PER_ROW)
            if entry is None:
                return None
            self._entry = entry
            arena.write(_ENTRY.pack(epoch, 0, len(layout)) + layout, entry)
            if not self._save_stamps():
                return None
            arena.write(_OFFSET.pack(entry), self._table_offset)
        view = self._read_layout(layout)
        for name in stored:
            if isinstance(values := self.uncached[name], np.ndarray) and values.size:  # already decoded
                self._store(view[name], np.ascontiguousarray(values, view[name].dtype), 0)
        return view

    def read(self, column: "_CachedColumn", out: np.ndarray, start: int) -> None:
        arena = self._arena
        with _AS_MISS, arena.using(self._generation):
            if b"\0" not in arena.read(len(out), column.flags + start):
                return arena.read_into(out.data.cast("B"), column.rows + start * column.row_bytes)
        source = self._column(column.name)
        if self._recording_files(lambda: (source.shape, source.dtype)) != (column.shape, column.dtype):
            raise StreamtrainError(f"field {column.name!r} changed while it was being read")
        self._recording_files(lambda: source.read_into(out, start))
        with _AS_MISS:
            self._store(column, out, start)

    def _recording_files(self, work: Callable[[], Any]) -> Any:
        with recording() as stamps:
            result = work()
        self._unsaved_stamps |= stamps
        return result

    def _column(self, name: str) -> Column:
        value = self.uncached[name]
        return value if isinstance(value, Column) else ArrayColumn(np.asarray(value))

    def _lay_out(self, reader: Reader, every_field: bool) -> tuple[tuple[Any, ...], int]:
        """Sort the fields into stored arrays, small values and unread columns. Also return the size."""
        stored, small, unread, size = {}, {}, [], 0
        for name, value in self.uncached.items():
            # A mapping may hold needed fields, nested.
            needed = name in reader.fields or name in reader.texts or isinstance(value, Mapping)
            is_text = name in reader.texts and isinstance(value, Column)
            if is_text and isinstance(text := read_text(self.uncached, name, None), Column):
                small[name] = text
            elif not needed and (not every_field or isinstance(value, Column)):
                unread += [name] * every_field
            elif isinstance(value, Column | np.ndarray) and value.shape and value.dtype.kind in "biuf":
                stored[name] = _FieldLayout(value.shape, value.dtype.newbyteorder("="), size)
                size += value.shape[0] + math.prod(value.shape) * value.dtype.itemsize
            elif isinstance(value, Column):
                unread.append(name)
            else:
                small[name] = value
        return (stored, small, unread), size

    def _read_layout(self, layout: bytes) -> dict[str, Any]:
        stored, small, unread = pickle.loads(layout)  # written by this stream's own loaders
        base = self._entry + _ENTRY.size + len(layout)
        cached = {name: _CachedColumn(self, name, field, base) for name, field in stored.items()}
        return cached | small | {name: Deferred(self._column, name) for name in unread}

    def _store(self, column: "_CachedColumn", rows: np.ndarray, start: int) -> None:
        """Write rows and then their "stored" bytes, so a loader that dies in between leaves only a miss."""
        arena = self._arena
        with arena.using(self._generation):
            with arena.allocating():
                if not self._save_stamps():
                    return
            arena.write(rows.data.cast("B"), column.rows + start * column.row_bytes)
            arena.write(b"\1" * len(rows), column.flags + start)

    def _save_stamps(self) -> bool:
        """Add the stamps of newly read files to the entry's list. Returns False if there is no room."""
        if not self._unsaved_stamps:
            return True
        arena, stamps, link = self._arena, pickle.dumps(self._unsaved_stamps), self._entry + _OFFSET.size
        node = arena.allocate(_STAMPS.size + len(stamps))
        if node is None:
            return False
        arena.write(arena.read(_OFFSET.size, link) + _OFFSET.pack(len(stamps)) + stamps, node)
        arena.write(_OFFSET.pack(node), link)
        self._unsaved_stamps = {}
        return True

    def _is_fresh(self, node: int) -> bool:
        while node:
            earlier, size = _STAMPS.unpack(self._arena.read(_STAMPS.size, node))
            stamps = pickle.loads(self._arena.read(size, node + _STAMPS.size))
            if any(stamp(path) != saved for path, saved in stamps.items()):
                return False
            node = earlier
        return True


class _CachedColumn(Column):
    def __init__(self, episode: _CachedEpisode, name: str, field: _FieldLayout, base: int) -> None:
        self.episode = episode
        self.name = name
        self.shape, self.dtype = field.shape, field.dtype
        self.flags = base + field.offset
        self.rows = self.flags + field.shape[0]
        self.row_bytes = math.prod(field.shape[1:]) * field.dtype.itemsize

    def read_into(self, out: np.ndarray, start: int) -> None:
        self.episode.read(self, out, start)
