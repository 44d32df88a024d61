"""What the episodes of a dataset are usually like. The checks judge each episode against that."""

import heapq
import zlib
from collections.abc import Callable
from functools import cached_property

import numpy as np

_MOST_PROFILES = 256
_LEVELS_PER_OCTAVE = 4
_ZERO = -128
_JITTER, _TRAVEL = 0.9, 4  # a column's spread, in its largest moves


class Usual:
    """Keeps each episode's length and two bytes for each of its columns, and the profiles of a few.

    A profile is `[3, columns]`: each column's magnitude, spread and largest move.
    """

    def __init__(self, source_of: Callable[[str], str]) -> None:
        self.source_of = source_of
        self.lengths: dict[str, int] = {}
        self.profiled: list[str] = []  # the episodes that have a profile
        self._levels, self._motions = bytearray(), bytearray()
        self._profiles: list[tuple[int, str, np.ndarray]] = []

    def add(self, key: str, length: int, profile: np.ndarray | None) -> None:
        self.lengths[key] = length
        if profile is None:
            return
        self.profiled.append(key)
        levels = np.rint(_LEVELS_PER_OCTAVE * np.log2(np.maximum(profile[0], 1e-30)))
        self._levels += np.minimum(np.maximum(levels, _ZERO), 127).astype(np.int8).tobytes()
        _, spread, largest = profile
        self._motions += (
            (spread / _TRAVEL > largest).astype(np.int8) - (spread < _JITTER * largest)
        ).tobytes()
        # Chosen by a hash, so that the order in which the episodes are read does not matter.
        entry = zlib.crc32(key.encode(errors="replace")), key, profile
        (heapq.heappush if len(self._profiles) < _MOST_PROFILES else heapq.heappushpop)(self._profiles, entry)

    def octaves(self, column: int) -> np.ndarray:
        """The log2 of a column's magnitude in each `profiled` episode; NaN where it is zero."""
        levels = np.frombuffer(self._levels, np.int8).reshape(len(self.profiled), -1)[:, column]
        return np.where(levels == _ZERO, np.nan, levels / _LEVELS_PER_OCTAVE)

    def motions(self, column: int) -> np.ndarray:
        """For each `profiled` episode, 1 if a column travels, -1 if it only jitters, and 0 if in doubt."""
        return np.frombuffer(self._motions, np.int8).reshape(len(self.profiled), -1)[:, column]

    @cached_property
    def magnitude(self) -> np.ndarray:
        return self._quantile(0, 0.5)

    @cached_property
    def spread(self) -> np.ndarray:
        return self._quantile(1, 0.75)

    @cached_property
    def largest_move(self) -> np.ndarray:
        return self._quantile(2, 0.75)

    def _quantile(self, row: int, share: float) -> np.ndarray:
        ordered = np.sort([profile[row] for _, _, profile in self._profiles], axis=0)
        return ordered[int(share * (len(ordered) - 1))]
