"""Blocks of shared memory that loaders fill and the consumer reads in place."""

import contextlib
import mmap
import os
import tempfile
import weakref

import numpy as np

from streamtrain.stream.platform import is_tuned

_MADV_POPULATE_WRITE = 23


class Slot:
    """A growable, nameless block of memory, shared by passing its descriptor.

    Having no name, it vanishes with the last process that holds it, however that one ends, and it does
    not count against the size of /dev/shm. With a `folder`, it is backed by that disk.
    """

    def __init__(self, descriptor: int | None = None, folder: str | None = None) -> None:
        self.descriptor = _new_descriptor(folder) if descriptor is None else descriptor
        self._map: mmap.mmap | None = None
        self._populated = 0
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def view(self, size: int, to_fill: bool = False) -> np.ndarray:
        """The first `size` bytes as a page-aligned array, growing the slot if need be.

        Every array cut from the result keeps the result alive, so its death means that the slot is free.
        With `to_fill`, new pages are mapped in one call rather than by a fault each.
        """
        if self.size < size:
            # Untouched room is free, while a new mapping has to fault in every page again.
            os.ftruncate(self.descriptor, 2 * size)
        if self._map is None or len(self._map) < size:
            self._map = mmap.mmap(self.descriptor, self.size)
            self._populated = 0
        if to_fill and size > self._populated and is_tuned():
            with contextlib.suppress(OSError):  # before Linux 5.14
                self._map.madvise(_MADV_POPULATE_WRITE, self._populated, size - self._populated)
            self._populated = size + -size % mmap.PAGESIZE
        return np.frombuffer(self._map, np.uint8, size)

    def empty(self) -> None:
        """Give the memory back to the system. Only for a slot that nobody is using."""
        os.ftruncate(self.descriptor, 0)


def _new_descriptor(folder: str | None) -> int:
    if folder is None and is_tuned():
        return os.memfd_create("streamtrain")
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())
