"""Prefetching: a bounded queue of batches between the pool and one consumer.

A feed owns a fixed set of slots. Each is free, being filled for a pending request, or lent to the consumer as
a `Batch`. A lent slot becomes free when the last array that views it is garbage collected.
"""

import weakref
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamtrain.data.reader import Reader
from streamtrain.errors import EpisodeError
from streamtrain.stream.batch import Batch, aligned_copy, batch_bytes, field_views
from streamtrain.stream.cache.episodes import Cache
from streamtrain.stream.cache.steps import StepTable
from streamtrain.stream.changes import ChangeDetector
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.filler import BatchFiller, BatchRequest, BatchShape
from streamtrain.stream.memory import capacity
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from streamtrain.stream.slots import Slot

_GUESSED_STEPS = 1000  # assumed episode length, until a batch has arrived or the lengths are known
_LARGE_BYTES = 16 << 20  # larger batches use fewer slots: a new one costs far more than refilling one
_MAX_LENT = 4  # slots that the consumer may hold; further batches are copied, so a slot is always free


def default_buffer_bytes() -> int:
    """The default limit on prefetched batches: a quarter of the available memory."""
    return capacity().available // 4


@dataclass
class _Pending:
    index: int
    request: BatchRequest
    future: "Future[BatchShape] | None" = None  # None if no loader is asked to fill it
    gathered: BatchShape | None = None  # set once it has been filled from the table
    staged: "Future[Any] | None" = None


class Feed:
    """Requests batches from the pool ahead of the consumer, and yields them in order.

    Args:
        buffer_bytes: limits the batches that are loading, waiting or in use. One is always loaded.
        table: where to gather the batches from, instead of asking the loaders for each.
        stage: a function of a batch's arrays, such as a copy to the GPU. It runs in a thread while the
            consumer has the batch before, and `batch.staged` gives its result.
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
        changes: ChangeDetector | None = None,
        table: StepTable | None = None,
        stage: Callable[[dict[str, np.ndarray]], Any] | None = None,
    ) -> None:
        self.table = table  # dropped by the memory guard
        self._stage = stage
        self.sampler = sampler
        self.cache = cache
        self.low_memory = False  # set by the memory guard, to stop prefetching
        self._buffer_bytes = buffer_bytes
        self._changes = changes
        self._pool = pool
        self._reader = reader
        self._error_policy = error_policy
        self._max_prefetch = 2 * pool.workers + 1
        self._slots = [Slot() for _ in range(self._max_prefetch + _MAX_LENT + 1)]
        self._free = deque(range(len(self._slots)))  # finalizers append to it from any thread
        self._lent: set[int] = set()
        self._largest = 0  # bytes of the largest batch known so far
        if sampler.longest:
            self._largest = batch_bytes(reader.spec, sampler.max_rows, sampler.longest)
        augment_seed = sampler.seed if augment and reader.is_random else None
        steps = (sampler.longest or 0) if sampler.window else None
        self._filler = pool.register(BatchFiller(reader, self._slots, steps, augment_seed, cache))

    def batches(self, start: int, stop: int) -> Generator[tuple[int, Batch | None], None, None]:
        """Yield `(index, batch)` from `start` up to `stop`. A batch with no usable row is None."""
        pending: deque[_Pending] = deque()
        next_index = start
        staging = ThreadPoolExecutor(1, "streamtrain-staging")  # its thread starts on first use
        try:
            while pending or next_index < stop:
                while next_index < stop and len(pending) < self._prefetch_depth():
                    pending.append(self._request(next_index))
                    next_index += 1
                if self._changes:
                    self._changes.check(pending[0].request.epoch, self._error_policy)
                shape = self._result(pending[0])
                head = pending.popleft()
                if self._stage and pending and (ready := self._shape_if_ready(pending[0])):
                    pending[0].staged = staging.submit(
                        self._stage, self._arrays(pending[0].request, ready.steps)
                    )
                yield head.index, self._lend(head, shape)
        finally:
            staging.shutdown()
            for entry in pending:  # a slot is free only when no loader can still write to it
                if entry.future is None or entry.future.cancel():
                    self._free.append(entry.request.slot)
                else:
                    entry.future.add_done_callback(lambda _, slot=entry.request.slot: self._free.append(slot))  # type: ignore[misc]

    def release(self) -> None:
        """Give the memory of idle slots back to the system."""
        for number in list(self._free):
            self._slots[number].empty()

    def _prefetch_depth(self) -> int:
        largest = self._largest or batch_bytes(self._reader.spec, self.sampler.max_rows, _GUESSED_STEPS)
        most = self._max_prefetch if largest < _LARGE_BYTES else self._pool.workers + 1
        return 1 if self.low_memory else max(1, min(most, self._buffer_bytes // largest - 1))

    def _request(self, index: int) -> _Pending:
        epoch = index // self.sampler.batches_per_epoch
        entry = _Pending(index, BatchRequest(self._free.pop(), self.sampler.batch(index), epoch))
        self._submit(entry)
        return entry

    def _submit(self, entry: _Pending, use_table: bool = True) -> None:
        entry.future = entry.gathered = entry.staged = None
        if skipped := self._error_policy.skipped:
            usable = [segment for segment in entry.request.segments if segment.key not in skipped]
            entry.request = entry.request._replace(segments=usable)
        if self.table and use_table:
            self.table.prefetch(entry.request.segments)
        elif entry.request.segments:
            entry.future = self._pool.submit(self._filler, entry.request)

    def _result(self, entry: _Pending) -> BatchShape | None:
        while entry.request.segments:
            try:
                shape = self._pool.result(entry.future) if entry.future else self._gather(entry, wait=True)
            except EpisodeError as error:
                self._error_policy.report(error)
            else:
                # If an episode was skipped after the request, reload: prefetching must not change a batch.
                skipped = self._error_policy.skipped
                if shape and not (skipped and any(it.key in skipped for it in entry.request.segments)):
                    return shape
            self._submit(entry, use_table=False)
        return None

    def _shape_if_ready(self, entry: _Pending) -> BatchShape | None:
        if entry.future:
            return entry.future.result() if entry.future.done() and not entry.future.exception() else None
        return self._gather(entry, wait=False) if entry.request.segments else None

    def _gather(self, entry: _Pending, wait: bool) -> BatchShape | None:
        """Fill the entry's slot from the table. None if the table lacks one of its episodes."""
        self._pool.check()
        table, segments, steps = self.table, entry.request.segments, self.sampler.longest or 0
        if table and not entry.gathered and table.has(segments, wait):
            steps = steps if self.sampler.window else max(table.lengths[it.key] for it in segments)
            entry.gathered = BatchShape(steps, table.gather(segments, self._arrays(entry.request, steps)))
        return entry.gathered

    def _arrays(self, request: BatchRequest, steps: int) -> dict[str, np.ndarray]:
        return request.arrays(self._slots, self._reader.spec, steps)

    def _lend(self, entry: _Pending, shape: BatchShape | None) -> Batch | None:
        request = entry.request
        if shape is None:
            self._free.append(request.slot)
            return None
        spec, rows = self._reader.spec, len(request.segments)
        size = batch_bytes(spec, rows, shape.steps)
        self._largest = max(self._largest, size)
        memory = self._slots[request.slot].view(size)
        staged = entry.staged and entry.staged.result()
        if len(self._lent) < _MAX_LENT:
            # Not freed at the next batch, since TensorFlow may read the arrays long after that.
            self._lent.add(request.slot)
            weakref.finalize(memory, _return_slot, request.slot, self._lent, self._free).atexit = False
        else:
            memory = aligned_copy(memory)
            self._free.append(request.slot)
        arrays = field_views(memory, spec, rows, shape.steps)
        return Batch(arrays, request.segments, shape.lengths, staged, shape.texts)


def _return_slot(slot: int, lent: set[int], free: deque[int]) -> None:
    lent.remove(slot)
    free.append(slot)
