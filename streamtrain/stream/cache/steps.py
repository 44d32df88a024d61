"""A table of all steps of a split in shared memory, from which small rows are gathered in bulk.

Reading a window takes a loader about a tenth of a millisecond of Python, which for batches of hundreds of
windows is more than the update takes. So loaders copy each episode into the table once, when a batch first
needs it, and from then on a batch is one indexing operation per field.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import accumulate

import numpy as np

from streamtrain.data.episode import length_of
from streamtrain.data.reader import Reader
from streamtrain.errors import EpisodeError
from streamtrain.stream.batch import batch_bytes, field_views
from streamtrain.stream.filler import copy_steps
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler, Segment
from streamtrain.stream.slots import Slot
from streamtrain.stream.worker import announce

_LARGEST_ROW_BYTES = 256 << 10  # larger windows or episodes are better copied by the loaders, in parallel
_BLOCK_BYTES = 4 << 20

Place = tuple[str, int, int]  # an episode, its first row in the table, and its length


def make_table(
    pool: Pool, reader: Reader, sampler: Sampler, lengths: Sequence[int], most_bytes: int
) -> "StepTable | None":
    """A table for the sampler's episodes, if a batch's rows are small and all steps fit in `most_bytes`."""
    is_small = sampler.longest and sampler.longest * reader.step_bytes <= _LARGEST_ROW_BYTES
    if not is_small or sum(lengths) * reader.step_bytes > most_bytes:
        return None
    return StepTable(pool, reader, sampler.keys, lengths)


class StepTable:
    """An episode that cannot be copied is left out. Its windows are then read, and fail, in a loader."""

    def __init__(self, pool: Pool, reader: Reader, keys: Sequence[str], lengths: Sequence[int]) -> None:
        self._pool = pool
        self._firsts = dict(zip(keys, accumulate(lengths, initial=1), strict=False))  # row 0 is the padding
        self.lengths = dict(zip(keys, lengths, strict=True))
        self._unasked = dict(self.lengths)
        self._loading: dict[str, Future[list[str]]] = {}
        self._failed: set[str] = set()
        self._copier = _Copier(reader, Slot(), 1 + sum(lengths))
        self._copy = pool.register(self._copier)
        self._arrays = self._copier.arrays()

    def prefetch(self, segments: Sequence[Segment]) -> None:
        """Ask the loaders for those of the segments' episodes that no batch has needed yet."""
        keys = dict.fromkeys(it.key for it in segments if it.key in self._unasked) if self._unasked else {}
        places = [(key, self._firsts[key], self._unasked.pop(key)) for key in keys]
        count = max(1, self._pool.workers)
        for part in filter(None, (places[number::count] for number in range(count))):
            self._loading |= dict.fromkeys((place[0] for place in part), self._pool.submit(self._copy, part))

    def has(self, segments: Sequence[Segment], wait: bool) -> bool:
        """Whether the prefetched segments can be gathered."""
        for key in (it.key for it in segments) if self._loading else ():
            if future := self._loading.get(key):
                if not (wait or future.done()):
                    return False
                failed = [key]
                with suppress(EpisodeError):  # a crash or a hang
                    failed = self._pool.result(future)
                self._failed.update(failed)
                del self._loading[key]
        return not (self._failed and any(it.key in self._failed for it in segments))

    def gather(self, segments: Sequence[Segment], out: dict[str, np.ndarray]) -> list[int]:
        """Fill the `[B, T, ...]` arrays of a batch, and return the length of each row."""
        keys, starts, stops, _ = zip(*segments, strict=True)
        firsts = np.add(list(map(self._firsts.__getitem__, keys)), starts)
        lengths = np.subtract([self.lengths[key] for key in keys] if stops[0] is None else stops, starts)
        steps = np.arange(next(iter(out.values())).shape[1])
        rows = np.where(steps < lengths[:, None], firsts[:, None] + steps, 0)
        for name, array in out.items():
            self._arrays[name][0].take(rows, axis=0, out=array, mode="clip")
        return lengths.tolist()


class _Copier:
    """Copies episodes into the table, in a loader process. Returns the keys of those that it could not."""

    def __init__(self, reader: Reader, slot: Slot, rows: int) -> None:
        self._reader, self._slot, self._rows = reader, slot, rows

    def arrays(self) -> dict[str, np.ndarray]:
        spec = self._reader.spec
        return field_views(self._slot.view(batch_bytes(spec, 1, self._rows)), spec, 1, self._rows)

    def __call__(self, places: list[Place]) -> list[str]:
        arrays, failed = self.arrays(), []
        for place in places:
            try:
                self._copy(arrays, *place)
            except Exception:
                failed.append(place[0])
        return failed

    def _copy(self, arrays: dict[str, np.ndarray], key: str, first: int, length: int) -> None:
        announce(key)
        columns, block = self._reader.open(key), max(1, _BLOCK_BYTES // self._reader.step_bytes)
        if length_of(columns) != length:
            raise EpisodeError(key, "its length has changed")
        for start in range(0, length, block):
            announce(key)
            count = min(block, length - start)
            views = {name: array[:, first + start : first + start + count] for name, array in arrays.items()}
            copy_steps(columns, start, count, views, 0)
