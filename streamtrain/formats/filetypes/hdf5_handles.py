"""The open HDF5 files of a process, and names as the library takes and gives them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from h5py import h5f, h5p
from h5py._objects import phil

from streamtrain.errors import StreamtrainError
from streamtrain.storage.files import File, unreadable
from streamtrain.storage.lru import Lru

LIBRARY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError)

_MAGIC = b"\x89HDF\r\n\x1a\n"
_METADATA_CACHE_BYTES = 2**19  # as stored; the library needs many times that in memory

_handles = Lru(8)
# A forked child would share each handle's file position with its parent.
os.register_at_fork(before=_handles.clear)


def name_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def name_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


@contextmanager
def open_handle(file: File, name: str) -> Iterator[Any]:
    """Yield the HDF5 handle of `file`. The library's errors become ones that name the object `name`."""
    handle = _handle(file)
    try:
        with phil:  # h5py's lock on the library, which some calls such as `read_direct_chunk` do not take
            yield handle
    except LIBRARY_ERRORS as error:
        raise StreamtrainError(f"{file.path}: cannot read {name.strip('/') or '/'!r} ({error})") from None


def _handle(file: File) -> Any:
    version, handle = _handles.get(file.identity) or (None, None)
    if version == file:
        return handle
    # While any handle on a file lives, the library returns what it read before the file changed.
    del handle
    _handles.put(file.identity, None)
    try:
        handle = h5f.open(os.fsencode(file.local_path()), h5f.ACC_RDONLY, _access())
    except OSError as error:
        raise unreadable(file.path, "an HDF5 file", error, _MAGIC) from None
    return _handles.put(file.identity, (file, handle))[1]


@cache
def _access() -> Any:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_file_locking(False, True)  # a recorder may hold the lock, and some file systems have none
    # Within a process, handles of one driver must agree on mode and locking. With a driver that is not
    # h5py's default, the user's own h5py.File on the same path neither fails nor makes ours fail.
    access.set_fapl_stdio()
    config = access.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    access.set_mdc_config(config)
    return access
