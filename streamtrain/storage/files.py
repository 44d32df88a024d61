"""Reading bytes by offset, and remembering where they lie.

Open files and known layouts belong to the process, never to a loader. So a loader can always be
pickled, and the bounds hold however many loaders and episodes there are.
"""

import os
import stat
import struct
import weakref
from typing import Any, NamedTuple

import numpy as np

from streamtrain.errors import StreamtrainError
from streamtrain.storage.lru import Lru
from streamtrain.storage.versions import note_file

COLUMN_BYTES = 350  # about what one remembered column costs

# What has been learned about files, weighed in bytes. Every key holds a File, so none can be stale.
known = Lru(32 * 2**20)
_descriptors = Lru(32)

LFS_START = b"version https://git-lfs"
ZIP_HEADER = struct.Struct("<26xHH")  # of a member; ends with the lengths of its name and its extra field


class File(NamedTuple):
    """One version of a file: it compares unequal once the file is replaced or written to."""

    path: str
    size: int
    modified_ns: int
    identity: tuple[int, int]  # device and inode

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "File":
        note_file(path)
        try:
            status = os.stat(path)
        except OSError as error:
            raise _inaccessible(path, error) from None
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block for ever
            raise StreamtrainError(f"{path} is not an ordinary file")
        return cls(os.fspath(path), status.st_size, status.st_mtime_ns, (status.st_dev, status.st_ino))

    def read_into(self, out: np.ndarray, offset: int) -> None:
        """Fill the C-contiguous `out` with the bytes from `offset` on."""
        descriptor = _descriptors.get(self) or _descriptors.put(self, _Descriptor(self))
        buffers: list[Any] = [out]  # NumPy's types call an array a buffer only from Python 3.12 on
        done = os.preadv(descriptor.number, buffers, offset)
        while done < out.nbytes:  # one call moves 2 GiB at most, and less on some network file systems
            count = os.preadv(descriptor.number, [out.reshape(-1).view(np.uint8)[done:].data], offset + done)
            if not count:
                raise StreamtrainError(f"{self.path} is truncated: it ends before byte {offset + out.nbytes}")
            done += count


class _Descriptor:
    """Closed with its last reference."""

    def __init__(self, file: File) -> None:
        try:
            self.number = os.open(file.path, os.O_RDONLY)
        except OSError as error:
            raise _inaccessible(file.path, error) from None
        weakref.finalize(self, os.close, self.number)
        status = os.fstat(self.number)
        if (status.st_size, status.st_mtime_ns) != (file.size, file.modified_ns):
            raise StreamtrainError(f"{file.path} changed while it was being read")


def read_bytes(path: str, count: int = -1) -> bytes:
    """A whole file, or its first `count` bytes."""
    note_file(path)
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.read(count)
    except OSError as error:
        raise _inaccessible(path, error) from None


def unreadable(path: str, kind: str, cause: object, magic: bytes = b"") -> StreamtrainError:
    """The error for a file that failed to parse as `kind` ("an HDF5 file"), which starts with `magic`."""
    start = read_bytes(path, 64)
    if start.startswith(LFS_START):
        return StreamtrainError(f"{path} is a Git LFS pointer, not the data. Fetch it with: git lfs pull")
    if not start:
        return StreamtrainError(f"{path} is empty (0 bytes)")
    if not start.startswith(magic[: len(start)]):
        return StreamtrainError(f"{path} is not {kind}")
    return StreamtrainError(f"{path} is truncated or damaged, and cannot be read as {kind} ({cause})")


def _inaccessible(path: object, error: OSError) -> StreamtrainError:
    if isinstance(error, FileNotFoundError):
        return StreamtrainError(f"{path} is missing")
    return StreamtrainError(f"cannot open {path}: {error.strerror}")
