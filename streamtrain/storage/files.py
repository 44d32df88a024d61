"""The one way in which formats read bytes and list folders. A location is a local path or a URL.

Open files and parsed headers are cached per process, never in a loader. So a loader can always be
pickled, and the caches stay bounded however many loaders and episodes there are.
"""

import errno
import os
import stat
import struct
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from streamtrain.errors import StreamtrainError
from streamtrain.storage import remote
from streamtrain.storage.downloads import downloaded
from streamtrain.storage.lru import Lru
from streamtrain.storage.remote import Url, is_url
from streamtrain.storage.versions import note_file

Location = str | os.PathLike[str]

COLUMN_BYTES = 350  # the approximate memory of one cached column

_BLOCK_BYTES = 4 << 20

# Parsed headers and offsets, weighed in bytes. Every key includes a File, so no entry can be stale.
known = Lru(32 * 2**20)
_descriptors = Lru(32)

LFS_START = b"version https://git-lfs"
ZIP_HEADER = struct.Struct("<26xHH")  # a member's header; ends with the lengths of its name and extra field


class File(NamedTuple):
    """One version of a file. After the file is modified or replaced, `File.at` returns an unequal value."""

    path: str  # for messages and names; libraries get `open()` or `local_path()`
    size: int
    version: int | str  # the modification time in nanoseconds, or a remote file's ETag
    identity: Hashable  # the device and inode, or the URL
    changed: int = 0  # the inode's change time, which a program cannot set back

    @staticmethod
    def at(location: Location) -> "File":
        path = os.fspath(location)
        note_file(path)
        try:
            if is_url(path):
                kind, size, version = remote.describe(path)
                if kind == "file":
                    return _RemoteFile(path, size, version, path)
            elif stat.S_ISREG((status := os.stat(path)).st_mode):  # opening a pipe would block forever
                identity = status.st_dev, status.st_ino
                return File(path, status.st_size, status.st_mtime_ns, identity, status.st_ctime_ns)
        except OSError as error:
            raise _inaccessible(path, error) from None
        raise StreamtrainError(f"{path} is not an ordinary file")

    def read_into(self, out: np.ndarray, offset: int) -> None:
        """Fill the C-contiguous array `out` with the bytes that start at `offset`."""
        descriptor = _descriptors.get(self) or _descriptors.put(self, _Descriptor(self))
        buffers: list[Any] = [out]  # NumPy's types call an array a buffer only from Python 3.12 on
        done = os.preadv(descriptor.number, buffers, offset)
        while done < out.nbytes:  # one call moves 2 GiB at most, and less on some network file systems
            count = os.preadv(descriptor.number, [out.reshape(-1).view(np.uint8)[done:].data], offset + done)
            if not count:
                raise _truncated(self, offset + out.nbytes)
            done += count

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield these bytes in parts. Each is overwritten by the next."""
        buffer = np.empty(min(stop - start, _BLOCK_BYTES), np.uint8)
        for offset in range(start, stop, _BLOCK_BYTES):
            self.read_into(block := buffer[: stop - offset], offset)
            yield block

    def open(self) -> IO[bytes]:
        """A seekable binary stream, for libraries that read file objects. Raises OSError."""
        return open(self.local_path(), "rb")

    def local_path(self) -> str:
        """A path on this machine, for libraries that open files themselves. A remote file is downloaded."""
        return self.path


class _RemoteFile(File):
    def local_path(self) -> str:
        return downloaded(self.path, self.size, str(self.version))


class _Descriptor:
    """An open file descriptor, which is closed when the last reference to it is dropped."""

    def __init__(self, file: File) -> None:
        try:
            self.number = os.open(file.local_path(), os.O_RDONLY)
        except OSError as error:
            raise _inaccessible(file.path, error) from None
        weakref.finalize(self, os.close, self.number)
        status = os.fstat(self.number)
        if not is_url(file.path) and (status.st_size, status.st_mtime_ns) != (file.size, file.version):
            raise StreamtrainError(f"{file.path} changed while it was being read")


def read_bytes(location: Location, count: int = -1) -> bytes:
    """Read a whole file, or its first `count` bytes."""
    note_file(path := os.fspath(location))
    try:
        if is_url(path) and (file := File.at(path)).size > _BLOCK_BYTES > count >= 0:
            return remote.read_range(path, 0, count)  # a look at its header is not worth a download
        with open(file.local_path() if is_url(path) else path, "rb", buffering=0) as stream:
            return stream.read(count)
    except OSError as error:
        raise _inaccessible(path, error) from None


def list_folder(location: Location) -> Iterator[tuple[str, bool]]:
    """Yield the name of each entry, and whether it is a folder, in any order."""
    return (entry[:2] for entry in list_with_links(location))


def list_with_links(location: Location) -> Iterator[tuple[str, bool, bool]]:
    """Like `list_folder`, and also whether each entry is a symbolic link."""
    path = os.fspath(location)
    try:
        if is_url(path):
            yield from ((name, it.kind == "directory", False) for name, it in remote.entries(path).items())
        else:
            with os.scandir(path) as entries:
                for entry in entries:
                    is_link = entry.is_symlink()  # for a loop, `is_dir` would raise
                    yield entry.name, os.path.isdir(entry) if is_link else entry.is_dir(), is_link
    except OSError as error:
        raise StreamtrainError(f"cannot list {path}: {error.strerror or error}") from None


def exists(location: Location, follow_links: bool = True) -> bool:
    """Whether there is a file or folder. Without `follow_links`, a broken link counts too."""
    if is_url(location):
        return _remote_kind(location) is not None
    return os.path.exists(location) if follow_links else os.path.lexists(location)


def is_folder(location: Location) -> bool:
    return _remote_kind(location) == "directory" if is_url(location) else os.path.isdir(location)


def check_reachable(location: Location) -> None:
    """For a URL: report at once a server that does not answer, and forget what it said earlier."""
    if is_url(location):
        remote.connect(os.fspath(location))


def as_path(location: Location, resolve_links: bool = False) -> Path:
    """An absolute `Path`. A URL becomes a `Url`, which has a path's name operations but none of its I/O."""
    if is_url(location):
        return cast(Path, Url(location))
    return Path(os.path.realpath(location) if resolve_links else os.path.expanduser(location)).absolute()


def unreadable(path: str, kind: str, cause: object, magic: bytes = b"") -> StreamtrainError:
    """The error for a file that failed to parse as `kind` ("an HDF5 file"). Valid ones start with `magic`."""
    start = read_bytes(path, 64)
    if start.startswith(LFS_START):
        return StreamtrainError(f"{path} is a Git LFS pointer, not the data. Fetch it with: git lfs pull")
    if not start:
        return StreamtrainError(f"{path} is empty (0 bytes)")
    if not start.startswith(magic[: len(start)]):
        return StreamtrainError(f"{path} is not {kind}")
    return StreamtrainError(f"{path} is truncated or damaged, and cannot be read as {kind} ({cause})")


def _remote_kind(location: Location) -> str | None:
    try:
        return remote.describe(os.fspath(location)).kind
    except FileNotFoundError:
        return None


def _truncated(file: File, end: int) -> StreamtrainError:
    return StreamtrainError(f"{file.path} is truncated: it ends before byte {end}")


def _inaccessible(path: str, error: OSError) -> StreamtrainError:
    if isinstance(error, FileNotFoundError):
        return StreamtrainError(f"{path} is missing")
    if error.errno == errno.ELOOP:
        return StreamtrainError(f"{path} is a loop of symbolic links")
    return StreamtrainError(f"cannot open {path}: {error.strerror or error}")
