"""Episodes that a loader process has opened before: columns that only point into files, or are tiny.

For a small window, finding and checking an episode's columns costs more than reading its rows.
"""

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.episode import Columns, length_of
from streamtrain.data.loader import has_built_in_load, overrides
from streamtrain.data.reader import Reader
from streamtrain.storage.files import COLUMN_BYTES
from streamtrain.storage.versions import Stamps, recording, stamp
from streamtrain.stream.cache.episodes import Cache

_MOST_BYTES = 12 << 20
_TINY_BYTES = 256 << 10


class Openings:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._keeping = has_built_in_load(reader.loader) and not overrides(reader.loader, "format")
        self._kept: dict[str, tuple[Columns, Stamps]] = {}
        self._bytes = 0
        self._seen: Stamps = {}
        self._held: dict[str, Columns] = {}
        self._epoch = 0

    def begin_batch(self) -> None:
        """Each file is looked at once a batch, to see whether it has changed."""
        self._seen = {}

    def open(self, key: str) -> Columns:
        """As `Reader.open` with no augmentation. The result must not be changed."""
        if (kept := self._kept.get(key)) and self._are_fresh(kept[1]):
            return kept[0]
        if not self._keeping or (self._bytes > _MOST_BYTES and not kept):
            return self._reader.open(key)
        with recording() as stamps:
            columns = self._reader.open(key)
        others = [column for column in columns.values() if not column.is_plain]
        if not all(map(_is_a_byte_a_step, others)):  # such as which rows count
            self._keeping = False  # other columns may hold decoded data, or open files
        else:
            self._bytes += COLUMN_BYTES * len(columns) + len(others) * length_of(columns)
            self._kept[key] = columns, stamps
        return columns

    def open_cached(self, key: str, epoch: int, cache: Cache) -> Columns:
        """Tiny episodes are held until the epoch ends, which is when the cache looks at their files again."""
        if epoch != self._epoch:
            self._held, self._bytes, self._epoch = {}, 0, epoch
        if key in self._held:
            return self._held[key]
        columns = self._reader.open(key, None, cache.entries(key, epoch, every_field=False))
        size = length_of(columns) * self._reader.step_bytes + COLUMN_BYTES * len(columns)
        if size <= min(_TINY_BYTES, _MOST_BYTES - self._bytes):
            self._bytes += size
            columns = self._held[key] = {name: ArrayColumn(column.read()) for name, column in columns.items()}
        return columns

    def _are_fresh(self, stamps: Stamps) -> bool:
        for path, then in stamps.items():
            if path not in self._seen:
                self._seen[path] = stamp(path)
            if self._seen[path] != then:
                return False
        return True


def _is_a_byte_a_step(column: Column) -> bool:
    return column.dtype.itemsize == 1 and not column.shape[1:]
