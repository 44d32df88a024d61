"""Episodes that one loader process keeps open, since opening one costs more than reading a small window.

Only cheap episodes are kept: those whose columns just point into files, and tiny ones.
"""

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.episode import Columns, length_of
from streamtrain.data.loader import has_built_in_load, overrides
from streamtrain.data.reader import Reader
from streamtrain.data.text_columns import TextColumn
from streamtrain.storage.files import COLUMN_BYTES
from streamtrain.storage.versions import Stamps, recording, stamp
from streamtrain.stream.cache.episodes import Cache

_MAX_BYTES = 12 << 20
_TINY_BYTES = 256 << 10


class OpenEpisodes:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._can_keep = has_built_in_load(reader.loader) and not overrides(reader.loader, "format")
        self._kept: dict[str, tuple[Columns, Stamps]] = {}
        self._bytes = 0
        self._current_stamps: Stamps = {}
        self._tiny: dict[str, Columns] = {}
        self._epoch = 0

    def begin_batch(self) -> None:
        """Forget the file stamps, so that each file is checked for changes once per batch."""
        self._current_stamps = {}

    def open(self, key: str) -> Columns:
        """Open an episode like `Reader.open` without augmentation. The caller must not change the result."""
        if (kept := self._kept.get(key)) and self._are_fresh(kept[1]):
            return kept[0]
        if not self._can_keep or (self._bytes > _MAX_BYTES and not kept):
            return self._reader.open(key)
        with recording() as stamps:
            columns = self._reader.open(key)
        others = [column for column in columns.values() if not column.is_plain]
        if not all(map(_is_one_byte_per_step, others)):  # such as a validity mask
            self._can_keep = False  # other columns may hold decoded data, or open files
        else:
            self._bytes += COLUMN_BYTES * len(columns) + len(others) * length_of(columns)
            self._bytes += sum(it.size for it in columns.values() if isinstance(it, TextColumn))
            self._kept[key] = columns, stamps
        return columns

    def open_cached(self, key: str, epoch: int, cache: Cache) -> Columns:
        """Open an episode through `cache`. Tiny ones are kept until the next epoch's file check."""
        if epoch != self._epoch:
            self._tiny, self._bytes, self._epoch = {}, 0, epoch
        if key in self._tiny:
            return self._tiny[key]
        columns = self._reader.open(key, None, cache.entries(key, epoch, every_field=False))
        size = length_of(columns) * self._reader.step_bytes + COLUMN_BYTES * len(columns)
        size += sum(it.size for it in columns.values() if isinstance(it, TextColumn))
        if size <= min(_TINY_BYTES, _MAX_BYTES - self._bytes):
            self._bytes += size
            columns = self._tiny[key] = {
                name: it if isinstance(it, TextColumn) else ArrayColumn(it.read())
                for name, it in columns.items()
            }
        return columns

    def _are_fresh(self, stamps: Stamps) -> bool:
        for path, saved in stamps.items():
            if path not in self._current_stamps:
                self._current_stamps[path] = stamp(path)
            if self._current_stamps[path] != saved:
                return False
        return True


def _is_one_byte_per_step(column: Column) -> bool:
    return column.dtype.itemsize == 1 and not column.shape[1:]
