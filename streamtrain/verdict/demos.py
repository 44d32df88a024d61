"""Reads the recorded episodes that the verdict needs, within limits on time and memory."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import Columns, as_episode_error
from streamtrain.data.examples import ExampleReader, label_key, valid_key
from streamtrain.data.fields import image_layout
from streamtrain.planning.splits import Split
from streamtrain.planning.texts import Tasks
from streamtrain.runtime.signature import Arrays
from streamtrain.storage.faults import retried
from streamtrain.stream.pool import Pool
from streamtrain.stream.worker import announce

MOST_LABEL_COLUMNS = 128  # of one output
_MOST_STATE_COLUMNS = 512
_LONGEST_IN_MEDIANS = 4  # if there are too many steps, so that a few long episodes cannot crowd out the rest
_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class Limits:
    episodes: int
    length: int  # steps, from the start of each episode
    steps: int  # in all, counting each episode as long as the longest, since they are replayed side by side

    def choose(self, lengths: Mapping[str, int], tasks: Tasks | None = None) -> dict[str, int]:
        """The number of steps to use of each chosen episode. The choice is random, but always the same.

        The `tasks` take turns, so that the first episodes cover as many as they can.
        """
        longest = min(self.length, max(lengths.values(), default=1))
        if longest * min(self.episodes, len(lengths)) > self.steps:
            longest = min(longest, int(_LONGEST_IN_MEDIANS * np.median(list(lengths.values()))))
        count = min(self.episodes, max(2, self.steps // longest))
        keys = list(lengths)
        if len(keys) > count:
            keys = [keys[place] for place in np.random.default_rng(0).permutation(len(keys))]
        turns = defaultdict[str | None, Iterator[int]](itertools.count)
        keys.sort(key=lambda key: next(turns[(tasks or {}).get(key)]))
        return {key: min(lengths[key], longest) for key in keys[:count]}


@dataclass(frozen=True)
class Span:
    """`count` steps of an episode, from `start` on. After `length` steps it begins again at step 0."""

    key: str
    start: int
    count: int
    length: int
    names: tuple[str, ...]


@dataclass(frozen=True)
class Demos:
    """Episodes laid end to end, with one row for each step.

    Attributes:
        lengths: by episode key.
        state: `[N, columns]`, the vector inputs side by side.
        labels: `[N, columns]` for each output, as stored.
        valid: `[N]` for each output, true where there is a label.
    """

    lengths: dict[str, int]
    state: np.ndarray
    labels: Arrays
    valid: Arrays

    @cached_property
    def step(self) -> np.ndarray:
        """Each row's step within its episode."""
        return np.concatenate([np.arange(length) for length in self.lengths.values()])

    @cached_property
    def episode(self) -> np.ndarray:
        return np.cumsum(self.step == 0) - 1

    @cached_property
    def previous(self) -> np.ndarray:
        """The row before each row. An episode's first step has only itself."""
        return np.arange(len(self.step)) - (self.step > 0)

    def planned_at(self, period: int) -> np.ndarray:
        """For each row, the row at which a policy that plans every `period` steps last planned."""
        return np.arange(len(self.step)) - self.step % period

    def sequences(self, rows: np.ndarray, chosen: np.ndarray) -> list[np.ndarray]:
        """The rows where `chosen` is true, as one array for each episode that has any."""
        return np.split(rows[chosen], np.flatnonzero(np.diff(self.episode[chosen])) + 1)


class Recordings:
    """Episodes of a dataset, which are read in the pool.

    Attributes:
        lengths: of the episodes, by key.
        tasks: of the episodes, by key.
        cameras: the inputs that hold images or an encoder's features.
        state_columns: where each vector input is in `Demos.state`. Very wide ones are left out.
    """

    def __init__(
        self, pool: Pool, reader: ExampleReader, lengths: Mapping[str, int], embedded: Collection[str] = ()
    ) -> None:
        self.pool = pool
        self.reader = reader
        self.lengths = dict(lengths)
        self.tasks: Tasks = {}
        self.cameras = [
            name for name in reader.inputs if name in embedded or image_layout(name, reader.spec[name])
        ]
        self.state_columns: dict[str, slice] = {}
        width = 0
        for name in reader.measured:
            size = reader.spec[name].size
            if name not in self.cameras and width + size <= _MOST_STATE_COLUMNS:
                self.state_columns[name] = slice(width, width := width + size)
        self.width = width + sum(
            len(judged_columns(reader.spec[label_key(output.name)].size)) for output in reader.outputs
        )
        self._read = pool.register(_SpanReader(reader))

    @classmethod
    def of_split(cls, pool: Pool, split: Split, embedded: Collection[str] = ()) -> "Recordings":
        """The usable episodes of a split, with their inputs as in training and their labels as stored."""
        reader = split.reader.with_stored_labels()
        lengths = zip(split.scan.keys, split.scan.lengths, strict=True)
        usable = {key: length for key, length in lengths if key not in split.error_policy.skipped}
        recordings = cls(pool, reader, usable, embedded)
        recordings.tasks = split.tasks
        return recordings

    def read(self, spans: Sequence[Span]) -> Iterator[Arrays]:
        for future in [self.pool.submit(self._read, span) for span in spans]:
            yield self.pool.result(future)

    def demos(self, lengths: Mapping[str, int]) -> Demos:
        """Read the vector inputs and the labels of the first `lengths[key]` steps of some episodes."""
        outputs = [output.name for output in self.reader.outputs]
        names = (*self.state_columns, *map(label_key, outputs), *map(valid_key, outputs))
        parts = list(self.read([Span(key, 0, length, length, names) for key, length in lengths.items()]))
        rows = {name: np.concatenate([part[name] for part in parts]) for name in names}
        steps = sum(lengths.values())
        state = [np.zeros((steps, 0)), *(rows[name].reshape(steps, -1) for name in self.state_columns)]
        valid = {name: rows[valid_key(name)] for name in outputs}
        labels = {}
        for output in self.reader.outputs:
            values = rows[label_key(output.name)]
            if output.kind.labels == "flags":  # a probability counts as the likelier class
                values = values > 0.5
            labels[output.name] = np.where(valid[output.name][:, None], values.astype(np.float64), 0)
        return Demos(dict(lengths), np.concatenate(state, axis=1, dtype=np.float64), labels, valid)


def judged_columns(size: int) -> np.ndarray:
    """The columns of an output that are judged: all, or evenly spaced ones if it is as wide as an image."""
    return np.linspace(0, size - 1, min(size, MOST_LABEL_COLUMNS)).round().astype(int)


def judged(rows: np.ndarray) -> np.ndarray:
    """The judged columns of an output's `[N, ...]` values, as `[N, columns]`."""
    flat = rows.reshape(len(rows), -1)
    return flat if flat.shape[1] <= MOST_LABEL_COLUMNS else flat[:, judged_columns(flat.shape[1])]


class _SpanReader:
    """Reads spans in a loader process. It keeps two episodes open, since opening may load one whole."""

    def __init__(self, reader: ExampleReader) -> None:
        self._reader = reader
        self._open: dict[str, Columns] = {}

    def __call__(self, span: Span) -> Arrays:
        announce(span.key)
        try:
            return self._read(span)
        except Exception as error:
            raise as_episode_error(self._reader.loader, span.key, error) from None

    @retried
    def _read(self, span: Span) -> Arrays:
        columns = self._open.pop(span.key, None)
        self._open = dict(list(self._open.items())[-1:])  # with this one: an episode, and its partner
        columns = self._open[span.key] = columns or self._reader.open(span.key)
        return {name: _rows(columns[name], span, self._reader.is_label(name)) for name in span.names}


def _rows(column: Column, span: Span, is_label: bool) -> np.ndarray:
    most = max(1, _BLOCK_BYTES // (int(np.prod(column.shape[1:])) * column.dtype.itemsize))
    parts, start, left = [], span.start % span.length, span.count
    while left:
        count = min(left, span.length - start, most)
        rows = column.read(start, start + count)
        parts.append(judged(rows) if is_label else rows)
        start, left = (start + count) % span.length, left - count
    return np.concatenate(parts)
