"""Watches the memory of the whole process tree against a budget, and the machine's against its end."""

import threading
import time
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self

from streamtrain.stream.cache.arena import Arena
from streamtrain.stream.memory import capacity, tree_bytes
from streamtrain.units import format_bytes

_BUDGET_SHARE = 0.8
_PAUSE_SECONDS = (0.2, 1.0)  # least and most between looks
_MOST_BUSY = 0.02  # share of the time spent measuring: counting shared pages walks the page tables


class Level(IntEnum):
    EASY = 0  # far enough from the limits to take back what was shed
    STEADY = 1
    TIGHT = 2
    CRITICAL = 3


# Per level: the share of the budget above which it holds; and the share of the machine, with a cap in
# bytes, below which the free memory puts it there.
_THRESHOLDS = {
    Level.CRITICAL: (0.98, 0.06, 512 << 20),
    Level.TIGHT: (0.90, 0.12, 1 << 30),
    Level.STEADY: (0.80, 0.18, 2 << 30),
}


class Reading(NamedTuple):
    number: int
    used: int  # bytes, by this process and all below it
    level: Level
    cause: str


class RamWatch:
    """Measures in a thread of its own.

    Attributes:
        budget: bytes. Default: 80% of what the machine or container allows.
        reading: the latest.
        peak: the most bytes seen.
        unmapped: memory that belongs to the run although no process has it mapped.
    """

    def __init__(self, budget: int | None = None, root: Path = Path("/")) -> None:
        self._root = root
        self.budget = budget or int(capacity(root).total * _BUDGET_SHARE)
        self.reading = Reading(0, 0, Level.EASY, "")
        self.peak = 0
        self.unmapped: list[Arena] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="streamtrain-ram", daemon=True)

    def look(self) -> Reading:
        used = tree_bytes() + sum(arena.held_bytes for arena in self.unmapped)
        total, available = capacity(self._root)
        level, cause = Level.EASY, ""
        for candidate, (budget_share, machine_share, cap) in _THRESHOLDS.items():
            if used > self.budget * budget_share:
                cause = f"the run uses {format_bytes(used)} of its budget of {format_bytes(self.budget)}"
            elif available < min(total * machine_share, cap):
                cause = (
                    f"the machine or container has {format_bytes(available)} of {format_bytes(total)} left"
                )
            if cause:
                level = candidate
                break
        self.peak = max(self.peak, used)
        self.reading = Reading(self.reading.number + 1, used, level, cause)
        return self.reading

    def __enter__(self) -> Self:
        self.look()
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
            tight = self.look().level >= Level.TIGHT
            pause = least if tight else min(most, max(least, (time.thread_time() - began) / _MOST_BUSY))
