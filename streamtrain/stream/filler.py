"""The work of a loader process: read the pieces of one batch straight into a slot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.episode import Columns, blame, length_of
from streamtrain.data.limits import check_size
from streamtrain.data.reader import Reader
from streamtrain.data.seeding import episode_generator
from streamtrain.errors import StreamtrainError
from streamtrain.stream.batch import batch_bytes, carve
from streamtrain.stream.cache.episodes import Cache
from streamtrain.stream.cache.open_episodes import Openings
from streamtrain.stream.sampler import Segment
from streamtrain.stream.slots import Slot
from streamtrain.stream.worker import announce

_MOST_ROUNDING = 1e-3


class BatchRequest(NamedTuple):
    slot: int
    segments: list[Segment]
    epoch: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain tuples, which pickle much faster than named ones."""
        return _order, (self.slot, list(map(tuple, self.segments)), self.epoch)


def _order(slot: int, segments: list[tuple[Any, ...]], epoch: int) -> BatchRequest:
    return BatchRequest(slot, [tuple.__new__(Segment, segment) for segment in segments], epoch)


class Filled(NamedTuple):
    steps: int  # T, with padding
    lengths: list[int]


class Filler:
    """Fills the slot that an order names, or raises the `EpisodeError` of a piece that it cannot read.

    Args:
        steps: T of every batch, for windows; 0 for that of each batch's longest. None for whole episodes.
        augment_seed: None for no augmentation.
    """

    def __init__(
        self,
        reader: Reader,
        slots: Sequence[Slot],
        steps: int | None,
        augment_seed: int | None,
        cache: Cache | None,
    ) -> None:
        self._cache = cache
        self._reader = reader
        self._slots = slots
        self._steps = steps
        self._augment_seed = augment_seed
        self._openings = Openings(reader)
        self._in_hand = ""

    def __call__(self, order: BatchRequest) -> Filled:
        self._openings.begin_batch()
        try:
            return self._episodes(order) if self._steps is None else self._windows(order, self._steps)
        except Exception as error:
            raise blame(self._reader.loader, self._in_hand, error) from error

    def _episodes(self, order: BatchRequest) -> Filled:
        episodes = [self._open(segment, order.epoch) for segment in order.segments]
        lengths = [length_of(columns) for columns in episodes]
        self._take_up(order.segments[lengths.index(max(lengths))].key)
        check_size(f"its {max(lengths):,} steps", max(lengths) * self._reader.step_bytes)
        arrays = self._arrays(order, max(lengths))
        for row, segment in enumerate(order.segments):
            self._take_up(segment.key)
            _copy(episodes[row], 0, lengths[row], arrays, row)
            episodes[row] = {}  # the slot's pages replace this episode's, rather than add to them
        return Filled(max(lengths), lengths)

    def _windows(self, order: BatchRequest, steps: int) -> Filled:
        """One episode is open at a time, and its windows share one load."""
        steps = steps or max((segment.stop or 0) - segment.start for segment in order.segments)
        arrays = self._arrays(order, steps)
        lengths = [0] * len(order.segments)
        key = None
        columns: Columns = {}
        for row in sorted(range(len(lengths)), key=order.segments.__getitem__):
            segment = order.segments[row]
            if segment.key != key:
                columns = {}  # the last episode goes before the next is loaded
                key, columns = segment.key, self._open(segment, order.epoch)
            assert segment.stop is not None
            if length_of(columns) < segment.stop:
                raise StreamtrainError(
                    f"it now has {length_of(columns)} steps, but had at least {segment.stop} when the "
                    "windows were laid out. With windows, neither the file nor augment() may shorten an "
                    "episode."
                )
            lengths[row] = segment.stop - segment.start
            _copy(columns, segment.start, lengths[row], arrays, row)
        return Filled(steps, lengths)

    def _arrays(self, order: BatchRequest, steps: int) -> dict[str, np.ndarray]:
        spec, rows = self._reader.spec, len(order.segments)
        return carve(
            self._slots[order.slot].view(batch_bytes(spec, rows, steps), to_fill=True), spec, rows, steps
        )

    def _take_up(self, key: str) -> None:
        self._in_hand = key
        announce(key)

    def _open(self, segment: Segment, epoch: int) -> Columns:
        self._take_up(segment.key)
        if self._cache is None and self._augment_seed is None:
            return self._openings.open(segment.key)
        if self._cache and self._augment_seed is None and self._steps is not None:
            return self._openings.open_cached(segment.key, epoch, self._cache)
        rng = (
            None if self._augment_seed is None else episode_generator(segment.key, self._augment_seed, epoch)
        )
        entries = self._cache.entries(segment.key, epoch, rng is not None) if self._cache else None
        return self._reader.open(segment.key, rng, entries)


def _copy(columns: Columns, start: int, length: int, arrays: dict[str, np.ndarray], row: int) -> None:
    for name, column in columns.items():
        array = arrays[name]
        out = array[row, :length]
        if column.dtype != out.dtype:
            _convert(name, column.read(start, start + length), out)
        elif out.size:
            column.read_into(out, start)
        if length < array.shape[1]:
            array[row, length:].fill(0)


def _convert(name: str, values: np.ndarray, out: np.ndarray) -> None:
    """Episodes may mix float32 and float64, but not at the cost of more than their last digits."""
    with np.errstate(over="ignore", invalid="ignore"):
        out[...] = values
        if (np.abs(out.astype(np.float64) - values) > _MOST_ROUNDING).any():
            raise StreamtrainError(
                f"field {name!r} is {values.dtype} here, "
                f"with values too large for the {out.dtype} of the first episode"
            )
