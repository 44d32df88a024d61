"""Temporary storage for decoded data that is too large for memory and too slow to decode per episode.

A `Spill` is an unnamed temporary file, which disappears with the process however that ends. `spill` caches
one block of a file that has many, and may evict it. `unpacked` caches a pickle or a compressed npz member.
Those have no index, so they are kept whole: in memory while there is room, and otherwise on disk.
"""

import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.errors import StreamtrainError
from streamtrain.storage.files import COLUMN_BYTES, File
from streamtrain.storage.lru import Lru

_BLOCKS_BYTES = 2 * 2**30  # per process; a single larger block is kept alone
_LEAST_WEIGHT = _BLOCKS_BYTES // 64  # which bounds the open files

MEMORY_BYTES = 32 * 2**20
# Past either of these, the next file starts an empty store. The file in use is never dropped, however
# large it is, or it would be unpacked again for each of its episodes.
DISK_BYTES = 4 * 2**30
OVERHEAD_BYTES = 16 * 2**20

Value = TypeVar("Value")


spills = Lru(_BLOCKS_BYTES)


class Spill:
    """A temporary file of consecutive byte strings. Number `n` is between `bounds[n]` and `bounds[n + 1]`."""

    def __init__(self) -> None:
        self.bounds = [0]

    @cached_property
    def _descriptor(self) -> int:
        with tempfile.TemporaryFile(prefix="streamtrain-") as stream:
            descriptor = os.dup(stream.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    @property
    def size(self) -> int:
        return self.bounds[-1]

    def extend(self, parts: Iterable[Any]) -> None:
        for part in parts:
            rest, end = np.frombuffer(part, np.uint8).data, self.size
            while rest:
                written = os.pwrite(self._descriptor, rest, end)
                rest, end = rest[written:], end + written
            self.bounds.append(end)

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty(stop - start, np.uint8)
        self.read_into(out, start)
        return out

    def read_into(self, out: np.ndarray, offset: int) -> None:
        rest = out.reshape(-1).view(np.uint8).data
        while rest:  # one call moves 2 GiB at most
            count = os.preadv(self._descriptor, [rest], offset)
            if not count:
                raise StreamtrainError("the temporary file of decoded arrays ends early")
            rest, offset = rest[count:], offset + count


def spill(key: Hashable, parts: Iterable[memoryview]) -> Spill | None:
    """Write `parts` to a new `Spill`, cached in `spills`. None if the disk is full, which only costs time."""
    if spills.get(("failed", key)):
        return None
    made = Spill()
    try:
        made.extend(parts)
    except OSError:
        spills.put(("failed", key), True, _LEAST_WEIGHT)
        return None
    return spills.put(key, made, min(max(made.size, _LEAST_WEIGHT), _BLOCKS_BYTES))


def scratch_file() -> IO[bytes]:
    """A temporary file that stays in memory while it is small."""
    return tempfile.SpooledTemporaryFile(MEMORY_BYTES, prefix="streamtrain-")


@contextmanager
def temporary_name(file: File, name: str, unpack: Callable[[str], IO[bytes]] | None) -> Iterator[Path]:
    """A file, or what `unpack` reads from it, under a plain name. Once opened, it outlasts the block."""
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as folder:
        path = Path(folder, name)
        if unpack:
            with unpack(file.local_path()) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
        else:
            path.symlink_to(os.path.abspath(file.local_path()))
        yield path


class Store:
    """Append-only storage for unpacked arrays. Its columns stay readable after a new store replaces it."""

    def __init__(self) -> None:
        self.memory = self.overhead = 0
        self.disk = Spill()

    def keep(self, array: np.ndarray) -> Column:
        if array.ndim and array.nbytes and self.memory + array.nbytes > MEMORY_BYTES:
            native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            return self.keep_bytes([native.reshape(-1).view(np.uint8).data], native.shape, native.dtype)
        self.memory += array.nbytes
        self.overhead += COLUMN_BYTES
        return ArrayColumn(array)

    def keep_bytes(self, blocks: Iterable[Any], shape: tuple[int, ...], dtype: np.dtype) -> Column:
        """Store an array that arrives as consecutive blocks of bytes, and need not fit in memory."""
        if self.memory + math.prod(shape) * dtype.itemsize <= MEMORY_BYTES:
            return self.keep(np.frombuffer(b"".join(blocks), dtype).reshape(shape))
        offset = self.disk.size
        try:
            self.disk.extend(blocks)
        except OSError as error:
            raise StreamtrainError(
                f"cannot unpack arrays into a temporary file ({error}). Set TMPDIR to a folder with room."
            ) from None
        self.overhead += COLUMN_BYTES
        return _Spilled(self.disk, offset, shape, dtype)


class _Spilled(Column):
    def __init__(self, disk: Spill, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.disk = disk
        self.offset = offset
        self.shape = shape
        self.dtype = dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        self.disk.read_into(out, self.offset + start * out[:1].nbytes)


class _Cache:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.lock = threading.RLock()
        self.store = Store()
        self.files: dict[File, dict[Hashable, Any]] = {}


_cache = _Cache()
# A forked child would append to the same temporary file as its parent.
os.register_at_fork(after_in_child=_cache.clear)


def unpacked(file: File, part: Hashable, unpack: Callable[[Store], Value]) -> Value:
    """Return the cached result of `unpack`, which puts the arrays of one part of `file` into a `Store`."""
    with _cache.lock:
        if file not in _cache.files:
            if _cache.store.disk.size > DISK_BYTES or _cache.store.overhead > OVERHEAD_BYTES:
                _cache.store, _cache.files = Store(), {}
            _cache.store.overhead += 2 * COLUMN_BYTES
        parts = _cache.files.setdefault(file, {})
        if part not in parts:
            parts[part] = unpack(_cache.store)
        return parts[part]
