"""Slots: blocks of shared memory. A loader writes a batch into one, and the consumer reads it in place."""

import contextlib
import mmap
import os
import tempfile
import weakref

import numpy as np

from streamtrain.stream.platform import use_linux_calls

_MADV_POPULATE_WRITE = 23


class Slot:
    """A growable block of memory in an anonymous file, shared by passing its file descriptor.

    It is freed with the last process that holds it, even after a crash, and it does not count against the
    size of /dev/shm. With a `folder`, the file is on that folder's disk.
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
        """Return the first `size` bytes as a page-aligned array, growing the slot if needed.

        Every view of the result keeps the result alive, so once it is freed the slot can be reused. With
        `to_fill`, new pages are mapped in one call rather than by one page fault each.
        """
        if self.size < size:
            # Over-allocate: untouched pages cost nothing, but a new mapping faults in every page again.
            os.ftruncate(self.descriptor, 2 * size)
        if self._map is None or len(self._map) < size:
            self._map = mmap.mmap(self.descriptor, self.size)
            self._populated = 0
        if to_fill and size > self._populated and use_linux_calls():
            with contextlib.suppress(OSError):  # before Linux 5.14
                self._map.madvise(_MADV_POPULATE_WRITE, self._populated, size - self._populated)
            self._populated = size + -size % mmap.PAGESIZE
        return np.frombuffer(self._map, np.uint8, size)

    def empty(self) -> None:
        """Return the slot's memory to the system. No process may be using the slot."""
        os.ftruncate(self.descriptor, 0)


def _new_descriptor(folder: str | None) -> int:
    if folder is None and use_linux_calls():
        return os.memfd_create("streamtrain")
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())
