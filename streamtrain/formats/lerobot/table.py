"""A Parquet file of steps, which may hold thousands of episodes in one row group."""

import bisect
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np

from streamtrain.data.limits import check_episode_count, check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.spill import spill, spills
from streamtrain.formats.filetypes.arrow import BATCH_BYTES, Table
from streamtrain.formats.filetypes.arrow_values import pyarrow, to_numpy
from streamtrain.storage.files import File
from streamtrain.storage.lru import Lru

# Parquet decodes a column of a row group only from its start. Up to these sizes it is then kept in
# memory. The first is the lower, since all the fields of a shared group must fit there together.
_LARGEST_SHARED = 4 * 2**20
_LARGEST_OWN = 24 * 2**20
_MOST_PEEKS = 6  # enough to learn a dataset's shapes from its first episodes

_tables = Lru(48 * 2**20)


class StepTable(Table):
    """A table that spills large row groups to disk, where any row can be read alone."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        if self.is_ipc:
            raise StreamtrainError(f"{file.path} is not a Parquet file")
        self._peeks: Counter[str] = Counter()
        self._episode_starts: list[int] = []  # known once `episodes` has been asked for

    @classmethod
    def at(cls, file: File) -> "StepTable":
        if (table := _tables.get(file)) is None:
            table = cls(file)
            # Even a huge footer is kept: with a row group per episode, parsing it again is the main cost.
            _tables.put(file, table, min(table.weight, _tables.capacity * 3 // 4))
        return table

    @cached_property
    def episodes(self) -> dict[int, range | None]:
        """The rows of each episode, or None for one whose rows are scattered."""
        numbers = to_numpy(self.whole("episode_index"), self.label("episode_index")).ravel()
        if len(numbers) != self.rows or numbers.dtype.kind not in "iuf" or not np.isfinite(numbers).all():
            raise StreamtrainError(f"{self.label('episode_index')} must hold one number for each row")
        starts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()] if self.rows else []
        check_episode_count(self.file.path, len(starts), self.file.size)
        found: dict[int, range | None] = {}
        for start, stop in zip(starts, [*starts[1:], self.rows], strict=False):
            number = int(numbers[start])
            found[number] = None if number in found else range(start, stop)
        self._episode_starts = starts
        return found

    def rows_of_group(self, name: str, group: int, start: int, stop: int) -> Any:
        top, bottom = self.starts[group : group + 2]
        size = self.decoded_size(name, group)
        episodes = bisect.bisect_left(self._episode_starts, bottom) - bisect.bisect(self._episode_starts, top)
        if size <= (_LARGEST_SHARED if episodes > 1 else _LARGEST_OWN):
            return super().rows_of_group(name, group, start, stop)
        check_size(f"{self.label(name)}, row group {group}", size)
        height = max(1, (bottom - top) * BATCH_BYTES // size)
        first, last = start // height, (stop - 1) // height
        key = self.file, name, group
        spilled = spills.get(key)
        if not spilled and stop - start == 1 and self._peeks[name] < _MOST_PEEKS:
            self._peeks[name] += 1
        elif not spilled:
            spilled = spill(
                key, (memoryview(batch.serialize()) for batch in self._record_batches(name, group, height))
            )
        library = pyarrow()
        if spilled:
            schema, bounds = library.schema([(name, self._flat_type(name))]), spilled.bounds[first : last + 2]
            stored = (spilled.read(low, high) for low, high in pairwise(bounds))
            batches = [library.ipc.read_record_batch(library.py_buffer(data), schema) for data in stored]
        else:
            with closing(self._record_batches(name, group, height)) as every:
                batches = list(islice(every, first, last + 1))
        rows = library.chunked_array([batch.column(0) for batch in batches], self._flat_type(name))
        rows = rows.slice(start - first * height, stop - start)
        return rows if rows.type == self.types[name] else rows.cast(self.types[name])

    def _record_batches(self, name: str, group: int, height: int) -> Generator[Any, None, None]:
        """A field of one row group as record batches of `height` rows."""
        with closing(self.batches(name, group, height)) as batches:
            for values in batches:
                flat = values if values.type == self._flat_type(name) else values.dictionary_decode()
                yield pyarrow().record_batch([flat], [name])

    def _flat_type(self, name: str) -> Any:
        """A field's type without dictionary encoding, since a serialized batch omits its dictionary."""
        kind = self.types[name]
        return kind.value_type if pyarrow().types.is_dictionary(kind) else kind
