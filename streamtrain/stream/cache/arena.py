"""A nameless file that all loaders append to, bounded in bytes.

Its locks are the kernel's, held only while bytes are copied. They end with their holder, so a killed
loader blocks nobody. Each clearing starts a new generation, and offsets from an older one are refused.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from streamtrain.stream.slots import Slot

_HEADER = struct.Struct("3q")  # generation, end of what is allotted, capacity
_USE, _ALLOT = 0, 1  # the bytes that stand for the two locks


class ClearedError(Exception):
    pass


class Arena:
    """The `reserved` bytes at `START` are zero at first, and are never given out."""

    START = _HEADER.size

    def __init__(self, slot: Slot, reserved: int, capacity: int) -> None:
        self._slot = slot
        self._reserved = reserved
        self._begin(1, capacity)

    @property
    def generation(self) -> int:
        with self._locked(_USE, fcntl.LOCK_SH):
            return self._header()[0]

    @property
    def held_bytes(self) -> int:
        """What has really been written; allotted space takes no memory until then."""
        return os.fstat(self._slot.descriptor).st_blocks * 512

    def clear(self, capacity: int) -> None:
        with self._locked(_USE, fcntl.LOCK_EX):
            self._begin(self._header()[0] + 1, capacity)

    @contextmanager
    def using(self, generation: int) -> Iterator[None]:
        """Keeps the arena from being cleared. Every other method is called within it."""
        with self._locked(_USE, fcntl.LOCK_SH):
            if self._header()[0] != generation:
                raise ClearedError
            yield

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        with self._locked(_ALLOT, fcntl.LOCK_EX):
            yield

    def allot(self, size: int, spare: int = 0) -> int | None:
        """The offset of `size` zero bytes, or None unless `spare` more would fit too. Only `exclusively`."""
        generation, end, capacity = self._header()
        if end + size + spare > capacity:
            return None
        os.ftruncate(self._slot.descriptor, end + size)
        self.write(_HEADER.pack(generation, end + size, capacity), 0)
        return end

    def read(self, size: int, offset: int) -> bytes:
        return os.pread(self._slot.descriptor, size, offset)

    def read_into(self, out: memoryview, offset: int) -> None:
        while out:  # one call moves 2 GiB at most
            count = os.preadv(self._slot.descriptor, [out], offset)
            if not count:
                raise ClearedError
            out, offset = out[count:], offset + count

    def write(self, data: bytes | memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(self._slot.descriptor, data, offset)
            data, offset = data[count:], offset + count

    def _header(self) -> tuple[int, ...]:
        return _HEADER.unpack(self.read(_HEADER.size, 0))

    def _begin(self, generation: int, capacity: int) -> None:
        self._slot.empty()
        os.ftruncate(self._slot.descriptor, self.START + self._reserved)
        self.write(_HEADER.pack(generation, self.START + self._reserved, capacity), 0)

    @contextmanager
    def _locked(self, byte: int, kind: int) -> Iterator[None]:
        fcntl.lockf(self._slot.descriptor, kind, 1, byte)
        try:
            yield
        finally:
            fcntl.lockf(self._slot.descriptor, fcntl.LOCK_UN, 1, byte)
