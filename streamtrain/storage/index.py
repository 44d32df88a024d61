"""An on-disk cache of where the arrays of a multi-episode file are, for other processes and later runs.

Each version of a file has its own log, whose lines are `checksum, group, name, facts` separated by tabs.
The log only saves time: if a line is missing, damaged or cannot be written, the file itself is read again.
"""

import contextlib
import os
import sys
import weakref
import zlib

from streamtrain.storage.cache_home import cache_folder, digest
from streamtrain.storage.files import File, as_path
from streamtrain.storage.lru import Lru
from streamtrain.storage.versions import stamp

_LARGEST_BYTES = 16 << 20  # every loader process holds the log in memory
_LAYOUT = 1

_open = Lru(4)


class Index:
    def __init__(self, file: File) -> None:
        self._groups: dict[str, dict[str, str]] = {}
        self._read = 0  # bytes of the log that have been read
        self._log = None
        name = digest(str(as_path(file.path, resolve_links=True)))
        path = cache_folder("index") / f"{name}-{digest((_LAYOUT, file[1:], stamp(file.path)))}"
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            if not path.exists():
                for older in path.parent.glob(f"{name}-*"):
                    if older != path:
                        older.unlink()
            self._log = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            weakref.finalize(self, os.close, self._log)

    @classmethod
    def of(cls, file: File) -> "Index":
        return _open.get(file) or _open.put(file, cls(file))

    def facts(self, group: str) -> dict[str, str]:
        """The entries that any process has added for a group, by name."""
        if group not in self._groups:
            self._catch_up()
        return self._groups.get(group, {})

    def add(self, group: str, name: str, facts: str) -> None:
        if self._log is not None and self._read < _LARGEST_BYTES and (group + name + facts).isprintable():
            line = f"{group}\t{name}\t{facts}".encode()
            with contextlib.suppress(OSError):
                os.write(self._log, b"%08x\t%s\n" % (zlib.crc32(line), line))

    def _catch_up(self) -> None:
        if self._log is None:
            return
        with contextlib.suppress(OSError):
            size = min(os.fstat(self._log).st_size, 2 * _LARGEST_BYTES)
            text = os.pread(self._log, max(0, size - self._read), self._read).rpartition(b"\n")[0]
            self._read += len(text) + bool(text)
            for line in text.split(b"\n"):
                if line[:8] == b"%08x" % zlib.crc32(line[9:]):
                    group, name, facts = line[9:].decode().split("\t")
                    self._groups.setdefault(group, {})[sys.intern(name)] = (
                        facts if name else sys.intern(facts)
                    )
