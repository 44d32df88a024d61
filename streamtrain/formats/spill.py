"""Decoded blocks that are too large to keep in memory, and too costly to decode for every episode.

They go to temporary files without a name, which vanish with the process however it ends.
"""

import os
import tempfile
import weakref
from collections.abc import Hashable, Iterable

import numpy as np

from streamtrain.formats.lru import Lru

_DISK_BYTES = 2 * 2**30  # per process; a single larger block is kept alone
_MOST_FILES = 64

spills = Lru(_DISK_BYTES)


class Spill:
    """Pieces of bytes, end to end. Piece `n` lies between `bounds[n]` and `bounds[n + 1]`."""

    def __init__(self, pieces: Iterable[memoryview]) -> None:
        self._file = tempfile.TemporaryFile(prefix="streamtrain-")  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        self.bounds = [0]
        for piece in pieces:
            self.bounds.append(self.bounds[-1] + self._file.write(piece))
        self._file.flush()

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty(stop - start, np.uint8)
        done = 0
        while done < len(out):  # one call moves 2 GiB at most
            done += os.preadv(self._file.fileno(), [out[done:].data], start + done)
        return out


def spill(key: Hashable, pieces: Iterable[memoryview]) -> Spill | None:
    """Keep the pieces in `spills`. None if the disk has no room, which costs only time."""
    if spills.get(("failed", key)):
        return None
    try:
        made = Spill(pieces)
    except OSError:
        spills.put(("failed", key), True, _DISK_BYTES // _MOST_FILES)
        return None
    return spills.put(key, made, min(max(made.bounds[-1], _DISK_BYTES // _MOST_FILES), _DISK_BYTES))
