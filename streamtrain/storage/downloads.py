"""Copies of remote files on this machine, which all of its processes share. The least recently used go first.

Each version of a file has its own folder. A process holds a shared lock on the one that it was given last,
so that no other evicts a copy between its download and its opening.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import threading
import weakref
from pathlib import Path

from streamtrain.errors import StreamtrainError
from streamtrain.storage import remote
from streamtrain.storage.atomic import atomic_file, locking, remove_temporary_files, writing
from streamtrain.storage.cache_home import cache_folder, digest, own_parts, size_limit, stored_files
from streamtrain.storage.lru import Lru

DOWNLOADS = "downloads"

_BLOCK_BYTES = 16 << 20  # a failed request is repeated, and not the whole download
_UNCOUNTED_SHARE = 0.01  # of the limit; a process counts the cache again after it has added this much
_SPARE_BYTES = 1 << 30  # left free on the disk, for checkpoints

_held = Lru(1)
_threads = threading.Lock()
_allowances: dict[tuple[Path, int], int] = {}  # bytes that may be added before the cache is counted again


class _Hold:
    """A shared lock on a folder, which is released when the last reference to it is dropped."""

    def __init__(self, folder: Path) -> None:
        while True:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # it was evicted meanwhile
                descriptor = os.open(folder, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                with contextlib.suppress(OSError):  # some file systems have no locks
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                if os.path.samestat(os.fstat(descriptor), folder.stat()):
                    os.utime(folder)
                    return


def downloaded(url: str, size: int, version: str) -> str:
    """The path of a copy of this version of a file."""
    folder = cache_folder(DOWNLOADS) / digest((url, size, version))
    try:
        return _in_folder(folder, url, size, version)
    except StreamtrainError:
        if folder.exists():
            raise
    return _in_folder(folder, url, size, version)  # the user has just cleared the cache


def _in_folder(folder: Path, url: str, size: int, version: str) -> str:
    copy = folder / f"file{os.path.splitext(url)[1][:16]}"  # some libraries go by the suffix
    with _threads:
        with writing(folder):
            _held.put(folder, _Hold(folder))
        if not copy.exists():
            with locking(folder / ".lock", wait=True) as is_alone:
                if is_alone:
                    remove_temporary_files(folder)
                if not copy.exists():
                    _make_room(folder.parent, size)
                    _download(url, size, version, copy)
    return str(copy)


def _download(url: str, size: int, version: str, copy: Path) -> None:
    with atomic_file(copy) as temporary, temporary.open("wb") as target:
        target.truncate(size)  # so that other processes count it in full
        try:
            for start in range(0, size, _BLOCK_BYTES):
                target.write(remote.read_range(url, start, min(start + _BLOCK_BYTES, size)))
            is_same = remote.describe(url, afresh=True) == ("file", size, version)
        except FileNotFoundError:
            remote.forget()
            raise StreamtrainError(f"{url} is missing") from None
        if not is_same:  # the parts may be of two versions. With these words, `retried` opens it anew
            remote.forget()
            raise StreamtrainError(f"{url} changed while it was being read ({os.strerror(errno.ESTALE)})")


def _make_room(home: Path, size: int) -> None:
    """A file that is larger than the limit is still kept, until the next one needs the room."""
    key = home, (limit := size_limit())
    if size > _allowances.get(key, 0):
        wanted, folders = size + int(limit * _UNCOUNTED_SHARE), []
        for folder in own_parts(home):
            with contextlib.suppress(OSError):
                folders.append((folder.stat().st_mtime, sum(it.size for it in stored_files(folder)), folder))
        room = min(limit - sum(it[1] for it in folders), shutil.disk_usage(home).free - _SPARE_BYTES)
        for _, taken, folder in sorted(folders):
            if room >= wanted:
                break
            room += taken * _evict(folder)
        _allowances[key] = min(room, wanted)
    _allowances[key] = _allowances.get(key, 0) - size


def _evict(folder: Path) -> bool:
    with contextlib.suppress(OSError, StreamtrainError), locking(folder, wait=False, create=False) as is_held:
        if is_held is not False:
            shutil.rmtree(folder)
            return True
    return False
