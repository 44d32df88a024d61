"""Watches the memory of the whole process tree against a budget."""

import threading
import time
from typing import Self

from streamtrain.stream.memory import capacity, tree_bytes

_BUDGET_SHARE = 0.8
_LEAST_PAUSE_SECONDS = 0.25
_MOST_BUSY = 0.02  # share of the time spent measuring: counting shared pages walks the page tables


class RamWatch:
    """Measures in a thread of its own.

    Attributes:
        budget: bytes. Default: 80% of what the machine or container allows.
        used: bytes at the last look.
        peak: the most that was seen.
    """

    def __init__(self, budget: int | None = None) -> None:
        self.budget = budget or int(capacity().total * _BUDGET_SHARE)
        self.used = self.peak = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="streamtrain-ram", daemon=True)

    def look(self) -> None:
        self.used = tree_bytes()
        self.peak = max(self.peak, self.used)

    def __enter__(self) -> Self:
        self.look()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        pause = _LEAST_PAUSE_SECONDS
        while not self._done.wait(pause):
            began = time.thread_time()
            self.look()
            pause = max(_LEAST_PAUSE_SECONDS, (time.thread_time() - began) / _MOST_BUSY)
