"""What a run does as memory runs short: shed cache and prefetch, take them back later, or stop in time."""

import ctypes
import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.stream.cache.episodes import Cache
from streamtrain.stream.feed import Feed
from streamtrain.stream.platform import is_tuned
from streamtrain.stream.pool import Pool
from streamtrain.stream.watch import Level, RamWatch

_CRITICAL_READINGS = 3  # in a row, each after shedding, before the run is stopped


class OutOfMemoryError(StreamtrainError):
    """Raised between batches, so the run can still be saved."""


class MemoryGuard:
    """Acts on the watch's readings in the consumer's thread, whenever `check` is called."""

    def __init__(self, watch: RamWatch, pool: Pool) -> None:
        self.watch = watch
        self._pool = pool
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._caches: list[Cache] = []
        self._seen = 0
        self._critical = 0
        self._shedding = False
        self._warned = False

    def add(self, feed: Feed) -> Feed:
        self._feeds.add(feed)
        feed.shedding = self._shedding
        if feed.cache and feed.cache.in_memory and feed.cache not in self._caches:
            self._caches.append(feed.cache)
            self.watch.unmapped.append(feed.cache.arena)
        return feed

    def check(self) -> None:
        reading = self.watch.reading
        if reading.number == self._seen:
            return
        self._seen = reading.number
        self._critical = self._critical + 1 if reading.level == Level.CRITICAL else 0
        if self._critical > _CRITICAL_READINGS:
            loading = listing(self._pool.episodes_in_hand)
            raise OutOfMemoryError(
                f"out of memory, with nothing left to shed: {reading.cause}"
                f"{f', while loading {loading}' if loading else ''}. Lower --batch-size, --window or "
                "--workers, free some memory, or raise --memory-limit."
            )
        if reading.level >= Level.TIGHT:
            self._shed(reading.cause)
        elif reading.level == Level.EASY:
            self._set_shedding(False)

    def _set_shedding(self, shedding: bool) -> None:
        for cache in self._caches if shedding != self._shedding else ():
            if shedding:  # or it would fill up into the same pressure again and again
                cache.capacity //= 2
            cache.arena.clear(0 if shedding else cache.capacity)
        self._shedding = shedding
        for feed in self._feeds:
            feed.shedding = shedding

    def _shed(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"memory is short: {cause}. Cache and prefetch are given up until that passes.")
        if not self._shedding or self._critical == 1:
            gc.collect()
            _trim_heap()
        self._set_shedding(True)
        for feed in self._feeds:
            feed.release()


@contextmanager
def watched_pool(
    workers: int | None, load_timeout: float | None, budget: int | None
) -> Iterator[tuple[Pool, MemoryGuard]]:
    """A pool whose every wait also acts on the memory that is in use."""
    with Pool(workers, load_timeout) as pool, RamWatch(budget) as watch:
        guard = MemoryGuard(watch, pool)
        with pool.checking(guard.check):
            yield pool, guard


def _trim_heap() -> None:
    """Have glibc return freed memory, which it would otherwise keep."""
    if is_tuned() and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
