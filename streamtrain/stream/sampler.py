"""Which steps of which episodes make up batch k: a pure function of the seed, k and the dataset."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streamtrain.errors import StreamtrainError

_BATCHES_SORTED_TOGETHER = 20
_BLUR = 0.03


class Segment(NamedTuple):
    """One row of a batch."""

    key: str
    start: int = 0
    stop: int | None = None  # None: to the episode's end, wherever that is
    lead: int = 0  # steps at the front that are only context


class Share(NamedTuple):
    """A source: the next so many of the keys."""

    episodes: int
    weight: float


class Sampler:
    """Gives every piece once a pass: whole episodes, or windows that cover each episode.

    Args:
        lengths: steps per episode; needed only for windows.
        stride: between the starts of windows. Default: `window`, so that they tile the episode.
        pad: windows may run over an episode's end. Otherwise the last one ends with it.
        lead: earlier steps to put before each window, where the episode has them.
        by_length: batch whole episodes of similar length; needs `lengths`.
        shares: a pass keeps its size, but the sources share its steps by weight.
            Each source goes through all of its pieces before it repeats one.
        rank, ranks: give only every `ranks`-th row of a batch, from `rank` on. That may be none.
    """

    def __init__(
        self,
        keys: Sequence[str],
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        window: int | None = None,
        lengths: Sequence[int] | None = None,
        stride: int | None = None,
        pad: bool = True,
        lead: int = 0,
        by_length: bool = False,
        shares: Sequence[Share] = (),
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self._by_length = by_length and not window  # windows are alike already
        self.keys = keys
        self.batch_size = batch_size
        self.seed = seed
        self.window = window
        self._stride = stride or window or 1
        self._pad = pad
        self._shuffle = shuffle
        self._lead = lead
        self._shares = shares
        self._rank, self._ranks = rank, ranks
        self._lengths = np.asarray([] if lengths is None else lengths, np.int64)
        counts = np.ones(len(keys), np.int64)
        if window:
            covered = self._lengths if pad else np.maximum(self._lengths - window, 0) + self._stride
            counts = -(-covered // self._stride)
        self._first_segment = np.concatenate([[0], np.cumsum(counts)])
        self._order: tuple[int, np.ndarray] | None = None
        self._weights = [share.weight for share in shares]  # of pieces
        if shares and self._lengths.size:
            firsts = np.cumsum([0, *(share.episodes for share in shares)])[:-1]
            segments, steps = (np.add.reduceat(part, firsts) for part in (counts, self.steps_by_episode()))
            self._weights = (np.array(self._weights) * segments / steps).tolist()

    @property
    def segments_per_epoch(self) -> int:
        return int(self._first_segment[-1])

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.segments_per_epoch // self.batch_size)

    @property
    def most_rows(self) -> int:
        """That `batch` gives."""
        return -(-min(self.batch_size, self.segments_per_epoch or self.batch_size) // self._ranks)

    @property
    def longest(self) -> int | None:
        """The most steps in any piece, if the lengths are known."""
        if not self._lengths.size:
            return None
        longest = int(self._lengths.max())
        return min(longest, self.window + self._lead) if self.window else longest

    def steps_by_episode(self) -> np.ndarray:
        """How many target steps all pieces of each episode have together."""
        if not self.window:
            return self._lengths
        lengths, counts = self._lengths, np.diff(self._first_segment)
        if not self._pad:
            return counts * np.minimum(lengths, self.window)
        full = np.maximum((lengths - self.window) // self._stride + 1, 0)
        starts_of_the_rest = self._stride * (counts * (counts - 1) - full * (full - 1)) // 2
        return full * self.window + (counts - full) * lengths - starts_of_the_rest

    def batch(self, index: int) -> list[Segment]:
        """The rows of a batch; `index` runs on through the epochs."""
        epoch, place = divmod(index, self.batches_per_epoch)
        numbers = self._epoch_order(epoch)[place * self.batch_size :][
            self._rank : self.batch_size : self._ranks
        ]
        if not self.window:
            return [Segment(self.keys[number]) for number in numbers.tolist()]
        episodes, starts, stops = self._windows(numbers)
        leads = np.minimum(starts, self._lead)
        keys = [self.keys[episode] for episode in episodes.tolist()]
        return list(map(Segment, keys, (starts - leads).tolist(), stops.tolist(), leads.tolist()))

    def _windows(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert self.window
        episodes = np.searchsorted(self._first_segment, numbers, side="right") - 1
        lengths = self._lengths[episodes]
        starts = (numbers - self._first_segment[episodes]) * self._stride
        if not self._pad:
            starts = np.minimum(starts, np.maximum(lengths - self.window, 0))
        return episodes, starts, np.minimum(starts + self.window, lengths)

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if self._order is None or self._order[0] != epoch:
            dtype = np.min_scalar_type(self.segments_per_epoch)
            order = (
                self._mixed(epoch).astype(dtype)
                if self._shares
                else np.arange(self.segments_per_epoch, dtype=dtype)
            )
            if self._shuffle:
                rng = np.random.default_rng([self.seed, epoch])
                rng.shuffle(order)
                order = self._grouped(order, rng) if self._by_length else order
            self._order = epoch, order
        return self._order[1]

    def _mixed(self, epoch: int) -> np.ndarray:
        """Each source is an endless series of shuffled rounds, of which this pass takes its stretch."""
        bounds = self._first_segment[np.cumsum([0, *(share.episodes for share in self._shares)])].tolist()
        before, after = (self._drawn(passes * self.segments_per_epoch) for passes in (epoch, epoch + 1))
        parts = []
        for number, (first, last) in enumerate(zip(before, after, strict=True)):
            size = bounds[number + 1] - bounds[number]
            for turn in range(first // size, -(-last // size)):
                order = np.random.default_rng([self.seed, turn, 1 + number]).permutation(size)
                parts.append(bounds[number] + order[max(0, first - turn * size) : last - turn * size])
        return np.concatenate(parts)

    def _drawn(self, total: int) -> list[int]:
        """How many of the first `total` pieces come from each source. No count falls as `total` grows."""
        counts, weights = [], self._weights
        for number, weight in enumerate(weights):
            counts.append(round(total * (weight / sum(weights[number:]))))
            total -= counts[-1]
        return counts

    def _grouped(self, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sort runs of a few batches by blurred length, so that batch mates differ from epoch to epoch."""
        blurred = self._lengths[order] * rng.uniform(1 - _BLUR, 1 + _BLUR, len(order))
        full = len(order) - len(order) % self.batch_size
        runs = np.arange(full) // (self.batch_size * _BATCHES_SORTED_TOGETHER)
        batches = order[np.lexsort((blurred[:full], runs))].reshape(-1, self.batch_size)
        return np.concatenate([rng.permutation(batches).ravel(), order[full:]])


class Listed(Sampler):
    """For episodes that come and go: batch k is what `source` says, and each piece has a `stop`."""

    def __init__(self, batch_size: int) -> None:
        super().__init__([], batch_size, window=1)
        self.source: Callable[[int], list[Segment]] = lambda index: []

    @property
    def batches_per_epoch(self) -> int:
        return 1

    def batch(self, index: int) -> list[Segment]:
        return self.source(index)


def check_windows(window: int | None, stride: int | None, burn_in: int, pad: bool) -> None:
    for name, given in (("stride", stride), ("burn-in", burn_in), ("choice of padding", not pad)):
        if given and not window:
            raise StreamtrainError(f"a {name} needs a window: whole episodes are not cut")
    if window and stride and stride > window:
        raise StreamtrainError(f"a stride of {stride} would leave steps out between windows of {window}")
