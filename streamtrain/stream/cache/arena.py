"""The cache's storage: an anonymous file of bounded size, in which all loader processes allocate space.

It uses the kernel's file locks, held only while bytes are copied. A lock ends with its process, so a killed
loader blocks no other. Clearing starts a new generation, which makes all earlier offsets invalid.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from streamtrain.stream.slots import Slot

_HEADER = struct.Struct("3q")  # generation, end of the allocated space, capacity
_USE, _ALLOCATE = 0, 1  # the two locks are on these bytes of the file


class ClearedError(Exception):
    """The arena was cleared after the caller got its offsets."""


class Arena:
    """An append-only allocator. The `reserved` bytes at `START` begin as zeros and are never allocated."""

    START = _HEADER.size

    def __init__(self, slot: Slot, reserved: int, capacity: int) -> None:
        self._slot = slot
        self._reserved = reserved
        self._reset(1, capacity)

    @property
    def generation(self) -> int:
        with self._locked(_USE, fcntl.LOCK_SH):
            return self._header()[0]

    @property
    def held_bytes(self) -> int:
        """The memory that the file takes. Allocated space takes none until it is written."""
        return os.fstat(self._slot.descriptor).st_blocks * 512

    def clear(self, capacity: int) -> None:
        with self._locked(_USE, fcntl.LOCK_EX):
            self._reset(self._header()[0] + 1, capacity)

    @contextmanager
    def using(self, generation: int) -> Iterator[None]:
        """Keep the arena from being cleared. Every read, write and allocation happens within this block."""
        with self._locked(_USE, fcntl.LOCK_SH):
            if self._header()[0] != generation:
                raise ClearedError
            yield

    @contextmanager
    def allocating(self) -> Iterator[None]:
        with self._locked(_ALLOCATE, fcntl.LOCK_EX):
            yield

    def allocate(self, size: int, spare: int = 0) -> int | None:
        """The offset of `size` new zero bytes, if `spare` more would fit too. Call within `allocating`."""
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

    def _reset(self, generation: int, capacity: int) -> None:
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
