"""Episodes that a loader process has opened before, where their columns only point into files.

For a small window, finding and checking an episode's columns costs more than reading its rows.
"""

from streamtrain.data.episode import Columns, length_of
from streamtrain.data.loader import has_built_in_load, overrides
from streamtrain.data.provenance import Stamps, recording, stamp
from streamtrain.data.reader import Reader
from streamtrain.formats.disk import COLUMN_BYTES

_MOST_BYTES = 12 << 20


class Openings:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._keeping = has_built_in_load(reader.loader) and not overrides(reader.loader, "format")
        self._kept: dict[str, tuple[Columns, Stamps]] = {}
        self._bytes = 0
        self._seen: Stamps = {}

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
        if any(column.dtype != bool or column.shape[1:] for column in others):  # but for which rows count
            self._keeping = False  # other columns may hold decoded data, or open files
        else:
            self._bytes += COLUMN_BYTES * len(columns) + len(others) * length_of(columns)
            self._kept[key] = columns, stamps
        return columns

    def _are_fresh(self, stamps: Stamps) -> bool:
        for path, then in stamps.items():
            if path not in self._seen:
                self._seen[path] = stamp(path)
            if self._seen[path] != then:
                return False
        return True
