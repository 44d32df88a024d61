"""Which fields the checks look at, and the blocks of values that they are given."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from streamtrain.data.defaults import CLOCK, role
from streamtrain.data.episode import Columns
from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import MOST_COLUMNS, Spec, image_layout
from streamtrain.data.loader import inner_loaders
from streamtrain.data.metadata import metadata_in
from streamtrain.data.reader import Reader

GRIPPER = re.compile("grip|finger|jaw", re.IGNORECASE)  # it snaps shut, and an object may block it

_BLOCK_VALUES, _LEAST_BLOCK_STEPS = 1 << 17, 256
_OVERLAP_STEPS = 32  # so that a short fault lies wholly within some block
_STEPS_SORTED = 48
_GOAL = re.compile("goal|target", re.IGNORECASE)


class Layout:
    """The stored fields that `reader` trains on, apart from an encoder's features, and the time fields.

    Attributes:
        vectors: the fields of up to `MOST_COLUMNS` numbers, each with its columns in a block.
        fields, names: for each column of a block, its field and its own name.
    """

    def __init__(self, reader: Reader, spec: Spec) -> None:
        if isinstance(reader, ExampleReader):
            inputs = reader.measured
            self.outputs, self.no_loss = reader.outputs, reader.no_loss
        else:
            inputs = [name for name in reader.spec if role(name) in ("observation", "other")]
            self.outputs, self.no_loss = [], None
        used = [*inputs, *(output.field for output in self.outputs)]
        features = {
            name for it in inner_loaders(reader.loader) for name in getattr(it, "_embedded_fields", ())
        }
        self.spec = {name: spec[name] for name in used if name in spec and name not in features}
        self.cameras = {
            name: found
            for name, field in self.spec.items()
            if (found := image_layout(name, field)) and not _GOAL.search(name)
        }
        sizes = {
            name: field.size
            for name, field in self.spec.items()
            if 0 < field.size <= MOST_COLUMNS and field.dtype.kind != "b" and not image_layout(name, field)
        }
        stops = zip(sizes, accumulate(sizes.values()), strict=True)
        self.vectors = {name: slice(stop - sizes[name], stop) for name, stop in stops}
        self.inputs = [name for name in self.vectors if name in inputs]
        metadata = metadata_in({name: spec[name] for name in sizes})
        self.fields = [name for name, size in sizes.items() for _ in range(size)]
        self.names = [text for name, size in sizes.items() for text in metadata.column_names(name, size)]
        self.states = np.flatnonzero([name in inputs for name in self.fields])
        self.commands = np.flatnonzero([name not in inputs for name in self.fields])
        self.clocks = [
            name
            for name, field in spec.items()
            if field.dtype.kind in "iuf" and field.size == 1 and CLOCK.fullmatch(name.lower())
        ]

    def describe(self, column: int) -> str:
        """A column's name for a message, with its field."""
        field = self.fields[column]
        return f"column {self.names[column]} of {field!r}" if self.spec[field].names else self.names[column]

    def neighbours(self, column: int) -> slice:
        """The columns of a column's field or, if it is a single number, of the adjacent such fields."""
        part = self.vectors[self.fields[column]]
        start, stop = part.start, part.stop
        if stop - start == 1:
            while start and self.spec[self.fields[start - 1]].size == 1:
                start -= 1
            while stop < len(self.fields) and self.spec[self.fields[stop]].size == 1:
                stop += 1
        return slice(start, stop)

    def place(self, column: int) -> int:
        """The index of a block's column within its own field."""
        return column - self.vectors[self.fields[column]].start


class Block:
    """Consecutive steps of all vector fields, side by side, and the figures that several checks need.

    Attributes:
        values: float64 `[columns, steps]`. A column that is not finite is all zeros.
        moves: `[columns, steps - 1]`, the size of each change.
        largest, mean_move: of each column's moves.
        low, high: each column's range, without its outer tenths.
    """

    def __init__(self, start: int, values: np.ndarray) -> None:
        self.start, self.values = start, values
        self.moves = np.abs(values[:, 1:] - values[:, :-1])
        self.mean_move = self.moves.sum(axis=1) / self.moves.shape[1]
        if not (finite := np.isfinite(self.mean_move)).all():
            values[~finite] = self.moves[~finite] = self.mean_move[~finite] = 0
        self.largest = self.moves.max(axis=1)
        some = np.sort(values[:, :: -(-values.shape[1] // _STEPS_SORTED)], axis=1)
        outer = (some.shape[1] + 5) // 10
        self.low, self.high = some[:, outer], some[:, -1 - outer]
        self.magnitude = np.maximum(-self.low, self.high)


class Suspect(NamedTuple):
    """Something that a check saw in one episode, and will judge once it knows the other episodes."""

    field: str
    column: int | None  # of a block
    step: int
    size: float  # of the suspects in one column of an episode, only the largest is kept
    figures: tuple[float, ...] = ()
    rows: np.ndarray | None = None  # the values around it; kept for a few episodes only


Suspects = list[tuple[str, Suspect]]  # each with the key of its episode


def read_blocks(layout: Layout, columns: Columns, start: int, stop: int) -> Iterator[Block]:
    """Read these steps in overlapping blocks of about equal length."""
    if not layout.vectors or stop - start < 2:
        return
    count = -(-(stop - start) // max(_LEAST_BLOCK_STEPS, _BLOCK_VALUES // len(layout.fields)))
    for number in range(count):
        first = start + number * (stop - start) // count
        last = min(stop, start + (number + 1) * (stop - start) // count + _OVERLAP_STEPS)
        values = np.empty((len(layout.fields), last - first))
        for name, part in layout.vectors.items():
            values[part] = columns[name].read(first, last).reshape(last - first, -1).T
        yield Block(first, values)
