"""What had to be unpacked whole, kept so that its rows can be read one episode at a time.

A pickle and a compressed npz member have no index. Each process unpacks them once: into memory while
there is room, and from then on into one nameless temporary file, which goes when the process does.
"""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.errors import StreamtrainError
from streamtrain.formats.disk import COLUMN_BYTES, File

MEMORY_BYTES = 32 * 2**20
# Past either of these, the next file starts an empty store. The file in use is never dropped, however
# large it is, or it would be unpacked again for each of its episodes.
DISK_BYTES = 4 * 2**30
OVERHEAD_BYTES = 16 * 2**20

Value = TypeVar("Value")


class Store:
    """Append-only. Columns refer to it, so they stay readable after another store has taken over."""

    def __init__(self) -> None:
        self.memory = self.disk = self.overhead = 0
        self.descriptor: int | None = None

    def keep(self, array: np.ndarray) -> Column:
        if array.ndim and array.nbytes and self.memory + array.nbytes > MEMORY_BYTES:
            native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            return self.keep_bytes([native.reshape(-1).view(np.uint8).data], native.shape, native.dtype)
        self.memory += array.nbytes
        self.overhead += COLUMN_BYTES
        return ArrayColumn(array)

    def keep_bytes(self, blocks: Iterable[Any], shape: tuple[int, ...], dtype: np.dtype) -> Column:
        """An array that arrives as consecutive blocks of bytes, and need not fit in memory."""
        if self.memory + math.prod(shape) * dtype.itemsize <= MEMORY_BYTES:
            return self.keep(np.frombuffer(b"".join(blocks), dtype).reshape(shape))
        offset = self.disk
        try:
            descriptor = self._opened()
            for data in blocks:
                block = memoryview(data)
                while block:
                    written = os.pwrite(descriptor, block, self.disk)
                    self.disk += written
                    block = block[written:]
        except OSError as error:
            raise StreamtrainError(
                f"cannot unpack arrays into a temporary file ({error}). Set TMPDIR to a folder with room."
            ) from None
        self.overhead += COLUMN_BYTES
        return _Spilled(self, descriptor, offset, shape, dtype)

    def _opened(self) -> int:
        if self.descriptor is None:
            with tempfile.TemporaryFile(prefix="streamtrain-") as stream:
                self.descriptor = os.dup(stream.fileno())
            weakref.finalize(self, os.close, self.descriptor)
        return self.descriptor


class _Spilled(Column):
    def __init__(
        self, store: Store, descriptor: int, offset: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self.store = store  # keeps the descriptor open
        self.descriptor = descriptor
        self.offset = offset
        self.shape = shape
        self.dtype = dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        target, offset = out.reshape(-1).view(np.uint8).data, self.offset + start * out[:1].nbytes
        while target:
            count = os.preadv(self.descriptor, [target], offset)
            if not count:
                raise StreamtrainError("the temporary file of unpacked arrays ends early")
            target, offset = target[count:], offset + count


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
    """The result of `unpack`, which puts the arrays of this part of `file` into the store it is given."""
    with _cache.lock:
        if file not in _cache.files:
            if _cache.store.disk > DISK_BYTES or _cache.store.overhead > OVERHEAD_BYTES:
                _cache.store, _cache.files = Store(), {}
            _cache.store.overhead += 2 * COLUMN_BYTES
        parts = _cache.files.setdefault(file, {})
        if part not in parts:
            parts[part] = unpack(_cache.store)
        return parts[part]
