"""Where a run's time and memory go, and the status line that shows it."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from streamtrain.stream.platform import usable_cores
from streamtrain.stream.pool import Pool
from streamtrain.stream.watch import RamWatch
from streamtrain.units import format_bytes, format_seconds

Item = TypeVar("Item")

USAGE_COLUMNS = (
    "update",
    "seconds",
    "steps_per_second",
    "data_wait",
    "ram_mib",
    "loading_cpu",
    "rollout_seconds",
)

_BUSY = 0.75  # of all cores; above it, what the loaders take is lost to the updates
_LEAST_SECONDS = 5.0  # of training, to name a bottleneck


class _Mark(NamedTuple):
    """The state after the first update."""

    time: float
    done: float  # the share of the run
    steps: int
    spent: dict[str, float]
    own_cpu: float
    loaders_cpu: float


def bottleneck(shares: Mapping[str, float], wait: float, loading_cpu: float, busy: float) -> str:
    """Name what takes the most time. Loading takes the time waited for it, and the cores that it fills.

    Args:
        shares: the share of the time that each activity of the main thread took.
        wait: the same for waiting for data.
        loading_cpu: loading's share of the run's CPU time.
        busy: the run's share of all cores.
    """
    loading = max(wait, loading_cpu if busy > _BUSY else 0)
    costs = {name: share * (1 - loading) / max(1 - wait, 1e-9) for name, share in shares.items()}
    costs["loading"] = loading
    return max(costs, key=costs.__getitem__)


class Monitor:
    """Measures speed and time spent. Speed leaves out the first update, which is mostly compilation."""

    def __init__(self, pool: Pool, watch: RamWatch, earlier: Mapping[str, float]) -> None:
        self._earlier = earlier
        self._spent: dict[str, float] = defaultdict(float)
        self._pool = pool
        self._watch = watch
        self._began = time.monotonic()
        self._first: _Mark | None = None
        self._waited = 0.0
        self._fetching_cpu = 0.0  # seconds that this thread has worked on getting batches

    def timing(self, items: Iterable[Item]) -> Iterator[Item]:
        """Pass the items on, and count the time spent waiting for them."""
        asked, worked = time.monotonic(), time.thread_time()
        for item in items:
            if self._first:
                self._waited += time.monotonic() - asked
                self._fetching_cpu += time.thread_time() - worked
            yield item
            del item  # or its slot would be held while the next is awaited
            asked, worked = time.monotonic(), time.thread_time()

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
        if not self._first:
            cpu = time.process_time(), self._pool.cpu_seconds()
            self._first = _Mark(time.monotonic(), done, steps, dict(self._spent), *cpu)

    def status(self, done: float) -> str:
        left = "?"
        if self._first and done > self._first.done:
            left = format_seconds(self._elapsed * (1 - done) / (done - self._first.done))
        return (
            f"{left} left  data wait {self._waited / self._elapsed:.0%}  loading CPU {self._cpu()[0]:.0%}  "
            f"RAM {format_bytes(self._watch.reading.used)}"
        )

    def row(self, update: int, steps: int) -> dict[str, float]:
        rollouts = self.seconds().get("rollouts")
        return ({} if rollouts is None else {"rollout_seconds": rollouts}) | {
            "update": update,
            "seconds": round(time.monotonic() - self._began, 2),
            "steps_per_second": round((steps - self._first.steps) / self._elapsed) if self._first else 0,
            "data_wait": round(self._waited / self._elapsed, 4),
            "ram_mib": self._watch.reading.used >> 20,
            "loading_cpu": round(self._cpu()[0], 4),
        }

    def conclusion(self) -> str:
        """A line that names the bottleneck. Empty if the training was too short to tell."""
        if not self._first or (elapsed := self._elapsed) < _LEAST_SECONDS:
            return ""
        before = self._first.spent
        shares = {name: (seconds - before.get(name, 0)) / elapsed for name, seconds in self._spent.items()}
        wait, (loading_cpu, busy) = self._waited / elapsed, self._cpu()
        return (
            f"bottleneck: {bottleneck(shares, wait, loading_cpu, busy)}. "
            f"Loading took {loading_cpu:.0%} of the CPU time; data wait {wait:.0%}"
        )

    def _cpu(self) -> tuple[float, float]:
        """Loading's share of the run's CPU time, and the run's share of all cores."""
        if not self._first:
            return 0.0, 0.0
        loaders = self._pool.cpu_seconds() - self._first.loaders_cpu
        total = max(loaders + time.process_time() - self._first.own_cpu, 1e-9)
        return min(1.0, (loaders + self._fetching_cpu) / total), total / (self._elapsed * usable_cores())

    @property
    def _elapsed(self) -> float:
        return max(time.monotonic() - (self._first.time if self._first else self._began), 1e-9)
