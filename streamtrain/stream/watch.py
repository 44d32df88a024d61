"""Measures memory pressure: the run's use against its budget, and the machine's free memory."""

import threading
import time
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self

from streamtrain.stream.cache.arena import Arena
from streamtrain.stream.memory import capacity, tree_bytes
from streamtrain.units import format_bytes

_DEFAULT_BUDGET_FRACTION = 0.8
_PAUSE_SECONDS = (0.2, 1.0)  # shortest and longest pause between readings
_MAX_CPU_FRACTION = 0.02  # spent on measuring: counting shared pages walks the page tables


class Pressure(IntEnum):
    LOW = 0  # far enough from the limits to restore the cache and prefetching
    MODERATE = 1
    HIGH = 2
    CRITICAL = 3


# A level is reached when the run uses more than the first fraction of its budget, or when free memory is
# below both the second fraction of the machine's memory and the number of bytes.
_THRESHOLDS = {
    Pressure.CRITICAL: (0.98, 0.06, 512 << 20),
    Pressure.HIGH: (0.90, 0.12, 1 << 30),
    Pressure.MODERATE: (0.80, 0.18, 2 << 30),
}


class Reading(NamedTuple):
    number: int
    used: int  # bytes, by this process and its descendants
    pressure: Pressure
    cause: str


class RamWatch:
    """Measures memory use in a background thread, while used as a context manager.

    Attributes:
        budget: bytes that the run may use. Default: 80% of what the machine or container allows.
        reading: the latest measurement.
        peak: the highest use so far, in bytes.
        unmapped: in-memory caches. No process maps them, so their size is added separately.
    """

    def __init__(self, budget: int | None = None, root: Path = Path("/")) -> None:
        self._root = root
        self.budget = budget or int(capacity(root).total * _DEFAULT_BUDGET_FRACTION)
        self.reading = Reading(0, 0, Pressure.LOW, "")
        self.peak = 0
        self.unmapped: list[Arena] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="streamtrain-ram", daemon=True)

    def measure(self) -> Reading:
        used = tree_bytes() + sum(arena.held_bytes for arena in self.unmapped)
        total, free = capacity(self._root)
        pressure, cause = Pressure.LOW, ""
        for candidate, (budget_fraction, free_fraction, cap) in _THRESHOLDS.items():
            if used > self.budget * budget_fraction:
                cause = f"the run uses {format_bytes(used)} of its budget of {format_bytes(self.budget)}"
            elif free < min(total * free_fraction, cap):
                cause = f"the machine or container has {format_bytes(free)} of {format_bytes(total)} left"
            if cause:
                pressure = candidate
                break
        self.peak = max(self.peak, used)
        self.reading = Reading(self.reading.number + 1, used, pressure, cause)
        return self.reading

    def __enter__(self) -> Self:
        self.measure()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        least, most = _PAUSE_SECONDS
        pause = least
        while not self._done.wait(pause):
            began = time.thread_time()
            high = self.measure().pressure >= Pressure.HIGH
            pause = least if high else min(most, max(least, (time.thread_time() - began) / _MAX_CPU_FRACTION))
