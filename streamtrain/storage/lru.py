"""A least-recently-used cache with a limit on the total weight of its entries."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Lru:
    """An LRU cache. Eviction only drops a reference, so a file stays open while another thread reads it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()
        _caches.add(self)

    def clear(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._weight = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """The cached value, or None."""
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: Value, weight: int = 1) -> Value:
        """Cache `value`, unless its weight alone exceeds the capacity, and return it."""
        with self._lock:
            self._weight -= self._entries.pop(key, (None, 0))[1]
            if weight <= self.capacity:
                self._entries[key] = value, weight
                self._weight += weight
            while self._weight > self.capacity:
                self._weight -= self._entries.popitem(last=False)[1][1]
        return value


_caches: weakref.WeakSet[Lru] = weakref.WeakSet()


def clear_all() -> None:
    """Empty every cache of this process, which closes the files that they keep open."""
    for cache in list(_caches):
        with cache._lock:
            cache._entries.clear()
            cache._weight = 0
