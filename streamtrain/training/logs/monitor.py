"""Where a run's time and memory go, and the status line that shows it."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from streamtrain.stream.watch import RamWatch
from streamtrain.units import format_bytes, format_seconds

Item = TypeVar("Item")

USAGE_COLUMNS = ("update", "seconds", "steps_per_second", "data_wait", "ram_mib")


class Monitor:
    """Measures speed and time spent. Speed leaves out the first update, which is mostly compilation."""

    def __init__(self, watch: RamWatch, earlier: Mapping[str, float]) -> None:
        self._earlier = earlier
        self._spent: dict[str, float] = defaultdict(float)
        self._watch = watch
        self._began = time.monotonic()
        self._first: tuple[float, float, int] | None = None  # time, share of the run done, steps
        self._waited = 0.0

    def timing(self, items: Iterable[Item]) -> Iterator[Item]:
        """Pass the items on, and count the time spent waiting for them."""
        asked = time.monotonic()
        for item in items:
            self._waited += time.monotonic() - asked if self._first else 0
            yield item
            del item  # or its slot would be held while the next is awaited
            asked = time.monotonic()

    @contextmanager
    def spending(self, on: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._spent[on] += time.monotonic() - began

    def seconds(self) -> dict[str, float]:
        """The seconds spent on each activity, including those before the run was resumed."""
        now = {"waiting for data": self._waited, **self._spent}
        return {
            name: round(now.get(name, 0) + self._earlier.get(name, 0), 2) for name in {**self._earlier, **now}
        }

    def note(self, done: float, steps: int) -> None:
        self._first = self._first or (time.monotonic(), done, steps)

    def status(self, done: float) -> str:
        left = "?"
        if self._first and done > self._first[1]:
            left = format_seconds(self._elapsed * (1 - done) / (done - self._first[1]))
        return (
            f"{left} left  data wait {self._waited / self._elapsed:.0%}  RAM "
            f"{format_bytes(self._watch.reading.used)}"
        )

    def row(self, update: int, steps: int) -> dict[str, float]:
        return {
            "update": update,
            "seconds": round(time.monotonic() - self._began, 2),
            "steps_per_second": round((steps - self._first[2]) / self._elapsed) if self._first else 0,
            "data_wait": round(self._waited / self._elapsed, 4),
            "ram_mib": self._watch.reading.used >> 20,
        }

    @property
    def _elapsed(self) -> float:
        return max(time.monotonic() - (self._first[0] if self._first else self._began), 1e-9)
