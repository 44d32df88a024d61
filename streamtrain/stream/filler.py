"""The function that loader processes run: it reads the segments of one batch straight into a slot."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.episode import Columns, as_episode_error, length_of
from streamtrain.data.fields import Spec
from streamtrain.data.limits import check_size
from streamtrain.data.reader import Reader
from streamtrain.data.seeding import episode_generator
from streamtrain.data.text_columns import TextColumn
from streamtrain.errors import StreamtrainError
from streamtrain.storage.faults import retried
from streamtrain.stream.batch import batch_bytes, field_views
from streamtrain.stream.cache.episodes import Cache
from streamtrain.stream.cache.open_episodes import OpenEpisodes
from streamtrain.stream.sampler import Segment
from streamtrain.stream.slots import Slot
from streamtrain.stream.worker import announce

_MAX_ROUNDING_ERROR = 1e-3


class BatchRequest(NamedTuple):
    slot: int
    segments: list[Segment]
    epoch: int

    def arrays(self, slots: list[Slot], spec: Spec, steps: int) -> dict[str, np.ndarray]:
        """The `[B, steps, ...]` arrays in this request's slot, to be filled."""
        rows = len(self.segments)
        return field_views(
            slots[self.slot].view(batch_bytes(spec, rows, steps), to_fill=True), spec, rows, steps
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the segments as plain tuples, which is much faster than named ones."""
        return _unpickle_request, (self.slot, list(map(tuple, self.segments)), self.epoch)


def _unpickle_request(slot: int, segments: list[tuple[Any, ...]], epoch: int) -> BatchRequest:
    return BatchRequest(slot, [tuple.__new__(Segment, segment) for segment in segments], epoch)


class BatchShape(NamedTuple):
    steps: int  # T, with padding
    lengths: list[int]
    texts: Sequence[Mapping[str, TextColumn]] = ()  # for each row, if text fields are passed on as they are


class BatchFiller:
    """Fills the slot of a `BatchRequest`, or raises the `EpisodeError` of a segment that it cannot read.

    Args:
        steps: the length T of a batch of windows, or 0 to use its longest window. None for whole episodes.
        seed: the augmentation seed, or None for no augmentation.
    """

    def __init__(
        self, reader: Reader, slots: list[Slot], steps: int | None, seed: int | None, cache: Cache | None
    ) -> None:
        self._cache = cache
        self._reader = reader
        self._slots = slots
        self._steps = steps
        self._augment_seed = seed
        self._open_episodes = OpenEpisodes(reader)
        self._current_key = ""
        self._texts = [name for name in reader.texts if name not in reader.spec]

    def __call__(self, request: BatchRequest) -> BatchShape:
        try:
            return self._fill(request)
        except Exception as error:
            raise as_episode_error(self._reader.loader, self._current_key, error) from error

    @retried
    def _fill(self, request: BatchRequest) -> BatchShape:
        self._open_episodes.begin_batch()
        return (
            self._fill_episodes(request) if self._steps is None else self._fill_windows(request, self._steps)
        )

    def _fill_episodes(self, request: BatchRequest) -> BatchShape:
        episodes = [self._open(segment.key, request.epoch) for segment in request.segments]
        lengths = [length_of(columns) for columns in episodes]
        self._announce(request.segments[lengths.index(max(lengths))].key)
        check_size(f"its {max(lengths):,} steps", max(lengths) * self._reader.step_bytes)
        arrays = request.arrays(self._slots, self._reader.spec, max(lengths))
        texts = [self._texts_of(columns, 0, length_of(columns)) for columns in episodes if self._texts]
        for row, segment in enumerate(request.segments):
            self._announce(segment.key)
            copy_steps(episodes[row], 0, lengths[row], arrays, row)
            episodes[row] = {}  # free each episode once it is copied, to limit peak memory
        return BatchShape(max(lengths), lengths, texts)

    def _fill_windows(self, request: BatchRequest, steps: int) -> BatchShape:
        """Fill the rows episode by episode, so that each is loaded once and only one is open at a time."""
        steps = steps or max((segment.stop or 0) - segment.start for segment in request.segments)
        arrays = request.arrays(self._slots, self._reader.spec, steps)
        lengths = [0] * len(request.segments)
        key, texts = None, {}
        columns: Columns = {}
        for row in sorted(range(len(lengths)), key=request.segments.__getitem__):
            segment = request.segments[row]
            if segment.key != key:
                columns = {}  # free the previous episode before loading the next
                key, columns = segment.key, self._open(segment.key, request.epoch)
            assert segment.stop is not None
            if length_of(columns) < segment.stop:
                raise StreamtrainError(
                    f"it now has {length_of(columns)} steps, but had at least {segment.stop} when the "
                    "windows were laid out. With windows, neither the file nor augment() may shorten an "
                    "episode."
                )
            lengths[row] = segment.stop - segment.start
            copy_steps(columns, segment.start, lengths[row], arrays, row)
            if self._texts:
                texts[row] = self._texts_of(columns, segment.start, segment.stop)
        return BatchShape(steps, lengths, [texts[row] for row in sorted(texts)])

    def _texts_of(self, columns: Columns, start: int, stop: int) -> dict[str, TextColumn]:
        return {name: TextColumn.of(name, columns[name]).part(start, stop) for name in self._texts}

    def _announce(self, key: str) -> None:
        self._current_key = key
        announce(key)

    def _open(self, key: str, epoch: int) -> Columns:
        self._announce(key)
        if self._cache is None and self._augment_seed is None:
            return self._open_episodes.open(key)
        if self._cache and self._augment_seed is None and self._steps is not None:
            return self._open_episodes.open_cached(key, epoch, self._cache)
        rng = None if self._augment_seed is None else episode_generator(key, self._augment_seed, epoch)
        entries = self._cache.entries(key, epoch, rng is not None) if self._cache else None
        return self._reader.open(key, rng, entries)


def copy_steps(columns: Columns, start: int, length: int, arrays: dict[str, np.ndarray], row: int) -> None:
    """Read steps of an episode into one row of `[B, T, ...]` arrays, and pad the row."""
    for name, array in arrays.items():
        column, out = columns[name], array[row, :length]
        if column.dtype != out.dtype:
            _convert(name, column.read(start, start + length), out)
        elif out.size:
            column.read_into(out, start)
        if length < array.shape[1]:
            array[row, length:].fill(0)


def _convert(name: str, values: np.ndarray, out: np.ndarray) -> None:
    """Cast `values` into `out`. Episodes may mix float32 and float64, if the rounding error is small."""
    with np.errstate(over="ignore", invalid="ignore"):
        out[...] = values
        if (np.abs(out.astype(np.float64) - values) > _MAX_ROUNDING_ERROR).any():
            raise StreamtrainError(
                f"field {name!r} is {values.dtype} here, "
                f"with values too large for the {out.dtype} of the first episode"
            )
