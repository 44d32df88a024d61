"""Reacts to memory pressure, so that a run slows down or stops cleanly before the system kills it.

At high pressure the guard empties the in-memory caches, drops the step tables, stops prefetching and frees
idle slots. At low pressure it turns prefetching back on, and the caches at half their former size. If
pressure stays critical, it raises.
"""

import ctypes
import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.stream.cache.episodes import Cache
from streamtrain.stream.feed import Feed
from streamtrain.stream.platform import use_linux_calls
from streamtrain.stream.pool import Pool
from streamtrain.stream.watch import Pressure, RamWatch

_MAX_CRITICAL_READINGS = 3  # in a row, each after freeing memory, before the run is stopped


class OutOfMemoryError(StreamtrainError):
    """Memory has run out. It is raised between batches, so the run can still be saved."""


class MemoryGuard:
    """Acts on the latest reading of a `RamWatch` whenever the consumer's thread calls `check`."""

    def __init__(self, watch: RamWatch, pool: Pool) -> None:
        self.watch = watch
        self._pool = pool
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._caches: list[Cache] = []
        self._last_reading = 0
        self._critical_readings = 0
        self._low_memory = False
        self._warned = False

    def add(self, feed: Feed) -> Feed:
        self._feeds.add(feed)
        feed.low_memory = self._low_memory
        feed.table = None if self._low_memory else feed.table
        if feed.cache and feed.cache.in_memory and feed.cache not in self._caches:
            self._caches.append(feed.cache)
            self.watch.unmapped.append(feed.cache.arena)
        return feed

    def check(self) -> None:
        reading = self.watch.reading
        if reading.number == self._last_reading:
            return
        self._last_reading = reading.number
        self._critical_readings = self._critical_readings + 1 if reading.pressure == Pressure.CRITICAL else 0
        if self._critical_readings > _MAX_CRITICAL_READINGS:
            loading = listing(self._pool.current_episodes)
            raise OutOfMemoryError(
                f"out of memory, even without cache and prefetching: {reading.cause}"
                f"{f', while loading {loading}' if loading else ''}. Lower --batch-size, --window or "
                "--workers, free some memory, or raise --memory-limit."
            )
        if reading.pressure >= Pressure.HIGH:
            self._free_memory(reading.cause)
        elif reading.pressure == Pressure.LOW:
            self._set_low_memory(False)

    def _set_low_memory(self, low_memory: bool) -> None:
        for cache in self._caches if low_memory != self._low_memory else ():
            if low_memory:  # or refilling it would cause the same pressure again
                cache.capacity //= 2
            cache.arena.clear(0 if low_memory else cache.capacity)
        self._low_memory = low_memory
        for feed in self._feeds:
            feed.low_memory = low_memory

    def _free_memory(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"memory is short: {cause}. Caching and prefetching are off until memory is free.")
        if not self._low_memory or self._critical_readings == 1:
            gc.collect()
            _trim_heap()
        self._set_low_memory(True)
        for feed in self._feeds:
            feed.table = None
            feed.release()


@contextmanager
def guarded_pool(
    workers: int | None, load_timeout: float | None, budget: int | None
) -> Iterator[tuple[Pool, MemoryGuard]]:
    """Open a pool with a `MemoryGuard` that runs whenever the consumer waits for a result."""
    with Pool(workers, load_timeout) as pool, RamWatch(budget) as watch:
        guard = MemoryGuard(watch, pool)
        with pool.checking(guard.check):
            yield pool, guard


def _trim_heap() -> None:
    """Make glibc return freed memory to the system, which it would otherwise keep."""
    if use_linux_calls() and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
