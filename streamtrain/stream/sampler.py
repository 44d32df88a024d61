"""Which steps of which episodes make up batch k: a pure function of the seed, k and the dataset."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streamtrain.errors import StreamtrainError

_BATCHES_SORTED_TOGETHER = 20
_LENGTH_JITTER = 0.03


class Segment(NamedTuple):
    """One row of a batch: a whole episode, or a window of one."""

    key: str
    start: int = 0
    stop: int | None = None  # None: to the end of the episode
    lead: int = 0  # steps at the start that are context and carry no loss


class DatasetWeight(NamedTuple):
    """One of several datasets or tasks that are mixed."""

    episodes: Sequence[int]  # their places among the sampler's keys
    weight: float


class Sampler:
    """Divides episodes into segments, and puts each segment in one batch per epoch.

    Args:
        lengths: steps per episode; needed for windows and for `by_length`.
        stride: steps between the starts of windows. Default: `window`, so that they tile the episode.
        pad: whether windows may run past an episode's end. If not, the last one starts earlier.
        lead: earlier steps to put before each window, where the episode has them.
        by_length: batch whole episodes of similar length together.
        shares: mix datasets by weight. An epoch keeps its size, and its steps are divided by weight. Each
            dataset goes through all of its segments before it repeats one.
        rank, ranks: return only every `ranks`-th row of a batch, from `rank` on. That may be none.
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
        shares: Sequence[DatasetWeight] = (),
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self._by_length = by_length and not window  # windows already have similar lengths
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
        self._cached_order: tuple[int, np.ndarray] | None = None
        self._weights = [share.weight for share in shares]  # converted below from steps to segments
        if shares and self._lengths.size:
            segments, steps = (
                np.array([part[share.episodes].sum() for share in shares])
                for part in (counts, self.steps_by_episode())
            )
            self._weights = (np.array(self._weights) * segments / steps).tolist()

    @property
    def segments_per_epoch(self) -> int:
        return int(self._first_segment[-1])

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.segments_per_epoch // self.batch_size)

    @property
    def max_rows(self) -> int:
        """The largest number of rows that `batch` returns."""
        return -(-min(self.batch_size, self.segments_per_epoch or self.batch_size) // self._ranks)

    @property
    def longest(self) -> int | None:
        """The number of steps in the longest segment, if the lengths are known."""
        if not self._lengths.size:
            return None
        longest = int(self._lengths.max())
        return min(longest, self.window + self._lead) if self.window else longest

    def steps_by_episode(self) -> np.ndarray:
        """For each episode, the steps that carry a loss, summed over its segments."""
        if not self.window:
            return self._lengths
        lengths, counts = self._lengths, np.diff(self._first_segment)
        if not self._pad:
            return counts * np.minimum(lengths, self.window)
        full = np.maximum((lengths - self.window) // self._stride + 1, 0)
        starts_of_the_rest = self._stride * (counts * (counts - 1) - full * (full - 1)) // 2
        return full * self.window + (counts - full) * lengths - starts_of_the_rest

    def batch(self, index: int) -> list[Segment]:
        """The rows of batch number `index`, which keeps counting across epochs."""
        epoch, position = divmod(index, self.batches_per_epoch)
        first = position * self.batch_size
        numbers = self._epoch_order(epoch)[first + self._rank : first + self.batch_size : self._ranks]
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
        if self._cached_order is None or self._cached_order[0] != epoch:
            count = self.segments_per_epoch
            dtype = np.min_scalar_type(count)
            order = self._mixed_order(epoch).astype(dtype) if self._shares else np.arange(count, dtype=dtype)
            if self._shuffle:
                rng = np.random.default_rng([self.seed, epoch])
                rng.shuffle(order)
                order = self._grouped_by_length(order, rng) if self._by_length else order
            self._cached_order = epoch, order
        return self._cached_order[1]

    def _mixed_order(self, epoch: int) -> np.ndarray:
        """The segments of one epoch: the next stretch of each dataset's endless series of shuffles."""
        before, after = (self._counts_by_source(n * self.segments_per_epoch) for n in (epoch, epoch + 1))
        parts = []
        for number, (first, last) in enumerate(zip(before, after, strict=True)):
            ends = self._first_segment
            own = np.concatenate([np.arange(ends[at], ends[at + 1]) for at in self._shares[number].episodes])
            size = len(own)
            for cycle in range(first // size, -(-last // size)):
                order = np.random.default_rng([self.seed, cycle, 1 + number]).permutation(size)
                parts.append(own[order[max(0, first - cycle * size) : last - cycle * size]])
        return np.concatenate(parts)

    def _counts_by_source(self, total: int) -> list[int]:
        """How many of the first `total` segments each dataset supplies. No count falls as `total` grows."""
        counts, weights = [], self._weights
        for number, weight in enumerate(weights):
            counts.append(round(total * (weight / sum(weights[number:]))))
            total -= counts[-1]
        return counts

    def _grouped_by_length(self, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sort groups of batches by episode length, with jitter so that batches differ between epochs."""
        jittered = self._lengths[order] * rng.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER, len(order))
        full = len(order) - len(order) % self.batch_size
        runs = np.arange(full) // (self.batch_size * _BATCHES_SORTED_TOGETHER)
        batches = order[np.lexsort((jittered[:full], runs))].reshape(-1, self.batch_size)
        return np.concatenate([rng.permutation(batches).ravel(), order[full:]])


class CallbackSampler(Sampler):
    """A sampler for a changing set of episodes: batch k is `source(k)`, whose segments all have a `stop`."""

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
