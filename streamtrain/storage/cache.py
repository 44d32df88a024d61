"""The files that later runs reuse: one folder per dataset under the cache home, with a limit on their size.

An entry is one file: any bytes, then a pickled value with the stamps of the files that it was made from, then
that pickle's length and checksum. It appears by a rename and nothing is locked, so any number of runs may
share the cache, and any may be killed. Whatever goes wrong with an entry only makes it a miss.
"""

import contextlib
import os
import pickle
import shutil
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from streamtrain.errors import StreamtrainError
from streamtrain.storage.atomic import atomic_file, is_temporary
from streamtrain.storage.cache_home import cache_folder, digest, own_parts, size_limit, stored_files
from streamtrain.storage.versions import Stamps, note_stamps, shows_changes, stamp

DATASETS = "first-pass"

_SOURCE = "source"  # the file in each folder that names its dataset
_TRAILER = struct.Struct("<QI")
_UNCOUNTED_SHARE = 0.01  # of the limit; a process counts the cache again after it has written this much
_SPARE_BYTES, _SPARE_SHARE = 2 << 30, 0.1  # the lesser is left free on the disk, for checkpoints
_ABANDONED_SECONDS = 3600


def sources_of(folder: Path) -> list[str]:
    """The paths of the dataset whose entries are in a folder: several for a mix, and none if unknown."""
    with contextlib.suppress(OSError):
        return os.fsdecode((folder / _SOURCE).read_bytes()).split("\0")[:-1]
    return []


class DatasetCache:
    """The entries of one dataset. To make room, it evicts only those last used before it was created.

    So a dataset that exceeds the limit keeps its first episodes, instead of each evicting another in turn.
    """

    def __init__(self, sources: list[str]) -> None:
        self._sources = sources
        self.folder = cache_folder(DATASETS) / digest(sources)
        self._limit = size_limit()
        self._created = time.time()
        self._allowance = 0  # bytes that may be written before the cache is counted again
        self._is_full = False

    def read(self, name: str) -> Any:
        """The entry's value. None if it is missing or damaged, or if one of its files has changed."""
        path = self.folder / name
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_uid != os.getuid():  # a pickle can run code
                    return None
                end = file.seek(-_TRAILER.size, os.SEEK_END)
                size, checksum = _TRAILER.unpack(file.read())
                file.seek(max(0, end - size))
                record = file.read(size if size <= end else 0)
            if zlib.crc32(name.encode() + record) == checksum:
                stamps, value = pickle.loads(record)
                if all(stamp(source) == saved for source, saved in stamps.items()):
                    note_stamps(stamps)
                    self.touch(name)
                    return value
        except FileNotFoundError:
            return None
        except OSError:
            pass
        self.remove(name)
        return None

    def touch(self, name: str) -> bool:
        """Mark an entry as used now. False if there is none."""
        with contextlib.suppress(OSError):
            os.utime(path := self.folder / name, (now := time.time(), now))
            return True
        return os.path.exists(path)  # on a disk that is read-only

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def write(self, name: str, size: int, fill: Callable[[IO[bytes]], tuple[Stamps, Any]]) -> None:
        """Add an entry if there is room. `fill` writes its `size` bytes, and returns the stamps and value."""
        with contextlib.suppress(OSError, StreamtrainError):
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._make_room(size):
                return
            with atomic_file(self.folder / name, durable=False) as temporary, temporary.open("wb") as file:
                file.truncate(size)  # so that other processes count it in full
                stamps, value = fill(file)
                if not stamps or not all(map(shows_changes, stamps.values())):
                    raise StreamtrainError("a change of its sources could go unnoticed")
                record = pickle.dumps((stamps, value))
                file.write(record + _TRAILER.pack(len(record), zlib.crc32(name.encode() + record)))
                if not self._make_room(0, written=len(record)):
                    raise StreamtrainError("the cache is full")
            self.touch(name)
            if sources_of(self.folder) != self._sources:
                (self.folder / _SOURCE).write_bytes(os.fsencode("".join(f"{it}\0" for it in self._sources)))

    def _make_room(self, size: int, written: int = 0) -> bool:
        """Whether `size` more bytes may be written, after `written` that were not yet counted."""
        self._allowance -= written
        if size > self._allowance and not (self._is_full and size):
            self._allowance = self._evict(size)
            self._is_full = size > self._allowance
        fits = size <= self._allowance
        self._allowance -= size * fits
        return fits

    def _evict(self, size: int) -> int:
        """Remove the oldest entries, if that makes room for `size`. Returns the new allowance."""
        disk, wanted = shutil.disk_usage(self.folder.parent), max(size, int(self._limit * _UNCOUNTED_SHARE))
        files = sorted(it for it in stored_files(*own_parts(self.folder.parent)) if it.path.name != _SOURCE)
        spare = min(_SPARE_BYTES, int(disk.total * _SPARE_SHARE))
        room = min(self._limit - sum(it.size for it in files), disk.free - spare)
        older = [it for it in files if it.used < self._created]
        helps = room + sum(it.size for it in older) >= size
        for used, taken, path in older:
            is_abandoned = is_temporary(path) and used < self._created - _ABANDONED_SECONDS
            if is_abandoned or (helps and room < size):
                with contextlib.suppress(OSError):
                    path.unlink()
                    room += taken
        return min(room, wanted)
