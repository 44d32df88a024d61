"""The bounded queue of batches between the pool and one consumer."""

import weakref
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass

from streamtrain.data.reader import Reader
from streamtrain.errors import EpisodeError
from streamtrain.stream.batch import Batch, aligned_copy, batch_bytes, carve
from streamtrain.stream.cache.episodes import Cache
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.filler import BatchRequest, Filled, Filler
from streamtrain.stream.memory import capacity
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from streamtrain.stream.slots import Slot

_GUESSED_STEPS = 1000  # of an episode, until a batch has come or the lengths are known
_LARGE_BYTES = 16 << 20  # the first use of a larger slot costs many times as much as filling it
_MOST_LENT = 4  # slots in the consumer's hands; further batches are copied out, so that none runs short


def default_buffer_bytes() -> int:
    """A quarter of the memory that is available."""
    return capacity().available // 4


@dataclass
class _Pending:
    index: int
    order: BatchRequest
    future: "Future[Filled] | None"  # None if every piece has been skipped


class Feed:
    """Keeps the pool ahead of the consumer, and hands over batches in order.

    Args:
        buffer_bytes: bounds the batches being loaded or waiting, with the one in use. One is always
            loaded.

    Attributes:
        shedding: while set, nothing is loaded ahead.
    """

    def __init__(
        self,
        pool: Pool,
        reader: Reader,
        sampler: Sampler,
        error_policy: ErrorPolicy,
        buffer_bytes: int,
        augment: bool,
        cache: Cache | None = None,
    ) -> None:
        self.sampler = sampler
        self.cache = cache
        self.shedding = False
        self._buffer_bytes = buffer_bytes
        self._pool = pool
        self._reader = reader
        self._error_policy = error_policy
        self._most_ahead = 2 * pool.workers + 1
        self._slots = [Slot() for _ in range(self._most_ahead + _MOST_LENT + 1)]
        self._free = deque(range(len(self._slots)))  # finalizers append to it from any thread
        self._lent: set[int] = set()
        self._largest = 0  # bytes of a batch, as far as is known
        if sampler.longest:
            self._largest = batch_bytes(reader.spec, sampler.most_rows, sampler.longest)
        augment_seed = sampler.seed if augment and reader.is_random else None
        steps = (sampler.longest or 0) if sampler.window else None
        self._job = pool.job(Filler(reader, self._slots, steps, augment_seed, cache))

    def batches(self, start: int, stop: int) -> Generator[tuple[int, Batch | None], None, None]:
        """Batches `start` to `stop` with their indices; None for one that has no usable row."""
        pending: deque[_Pending] = deque()
        following = start
        try:
            while pending or following < stop:
                while following < stop and len(pending) < self._depth():
                    pending.append(self._order(following))
                    following += 1
                filled = self._result(pending[0])
                head = pending.popleft()
                yield head.index, self._lend(head.order, filled)
        finally:
            for entry in pending:  # a slot is free only when no loader can still write to it
                if entry.future is None or entry.future.cancel():
                    self._free.append(entry.order.slot)
                else:
                    entry.future.add_done_callback(lambda _, slot=entry.order.slot: self._free.append(slot))  # type: ignore[misc]

    def release(self) -> None:
        """Give the memory of idle slots back to the system."""
        for number in list(self._free):
            self._slots[number].empty()

    def _depth(self) -> int:
        largest = self._largest or batch_bytes(self._reader.spec, self.sampler.most_rows, _GUESSED_STEPS)
        most = self._most_ahead if largest < _LARGE_BYTES else self._pool.workers + 1
        return 1 if self.shedding else max(1, min(most, self._buffer_bytes // largest - 1))

    def _order(self, index: int) -> _Pending:
        epoch = index // self.sampler.batches_per_epoch
        entry = _Pending(index, BatchRequest(self._free.pop(), self.sampler.batch(index), epoch), None)
        self._submit(entry)
        return entry

    def _submit(self, entry: _Pending) -> None:
        if skipped := self._error_policy.skipped:
            entry.order = entry.order._replace(
                segments=[p for p in entry.order.segments if p.key not in skipped]
            )
        entry.future = self._pool.submit(self._job, entry.order) if entry.order.segments else None

    def _result(self, entry: _Pending) -> Filled | None:
        while entry.future is not None:
            try:
                filled = self._pool.result(entry.future)
            except EpisodeError as error:
                self._error_policy.report(error)
            else:
                # It may have been ordered before one of its episodes was skipped. What a batch holds
                # must not depend on how far ahead the pool was.
                skipped = self._error_policy.skipped
                if not skipped or not any(segment.key in skipped for segment in entry.order.segments):
                    return filled
            self._submit(entry)
        return None

    def _lend(self, order: BatchRequest, filled: Filled | None) -> Batch | None:
        if filled is None:
            self._free.append(order.slot)
            return None
        spec, rows = self._reader.spec, len(order.segments)
        size = batch_bytes(spec, rows, filled.steps)
        self._largest = max(self._largest, size)
        memory = self._slots[order.slot].view(size)
        if len(self._lent) < _MOST_LENT:
            # TensorFlow may read the arrays long after the next batch was asked for. So the slot comes
            # back when the last reference to it dies, and no sooner.
            self._lent.add(order.slot)
            weakref.finalize(memory, _take_back, order.slot, self._lent, self._free).atexit = False
        else:
            memory = aligned_copy(memory)
            self._free.append(order.slot)
        return Batch(carve(memory, spec, rows, filled.steps), order.segments, filled.lengths)


def _take_back(slot: int, lent: set[int], free: deque[int]) -> None:
    lent.remove(slot)
    free.append(slot)
