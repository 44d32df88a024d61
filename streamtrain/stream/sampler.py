"""Which steps of which episodes make up batch k: a pure function of the seed, k and the dataset."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BATCHES_SORTED_TOGETHER = 20
_BLUR = 0.03


class Piece(NamedTuple):
    """One row of a batch."""

    key: str
    start: int = 0
    stop: int | None = None  # None: to the episode's end, wherever that is
    lead: int = 0  # steps at the front that are only context


class Sampler:
    """Covers every step once an epoch, in whole episodes or in windows that tile each episode.

    Args:
        lengths: steps per episode; needed only for windows.
        lead: earlier steps to put before each window, where the episode has them.
        by_length: batch whole episodes of similar length; needs `lengths`.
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
        lead: int = 0,
        by_length: bool = False,
    ) -> None:
        self._by_length = by_length and not window  # windows are alike already
        self.keys = keys
        self.batch_size = batch_size
        self.seed = seed
        self.window = window
        self._shuffle = shuffle
        self._lead = lead
        self._lengths = np.asarray([] if lengths is None else lengths, np.int64)
        counts = -(-self._lengths // window) if window else np.ones(len(keys), np.int64)
        self._first_piece = np.concatenate([[0], np.cumsum(counts)])
        self._order: tuple[int, np.ndarray] | None = None

    @property
    def pieces_per_epoch(self) -> int:
        return int(self._first_piece[-1])

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.pieces_per_epoch // self.batch_size)

    @property
    def longest(self) -> int | None:
        """The most steps in any piece, if the lengths are known."""
        if not self._lengths.size:
            return None
        longest = int(self._lengths.max())
        return min(longest, self.window + self._lead) if self.window else longest

    def batch(self, index: int) -> list[Piece]:
        """The rows of a batch; `index` runs on through the epochs."""
        epoch, place = divmod(index, self.batches_per_epoch)
        numbers = self._epoch_order(epoch)[place * self.batch_size :][: self.batch_size]
        if not self.window:
            return [Piece(self.keys[number]) for number in numbers.tolist()]
        episodes = np.searchsorted(self._first_piece, numbers, side="right") - 1
        starts = (numbers - self._first_piece[episodes]) * self.window
        stops = np.minimum(starts + self.window, self._lengths[episodes])
        leads = np.minimum(starts, self._lead)
        keys = [self.keys[episode] for episode in episodes.tolist()]
        return list(map(Piece, keys, (starts - leads).tolist(), stops.tolist(), leads.tolist()))

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if self._order is None or self._order[0] != epoch:
            order = np.arange(self.pieces_per_epoch, dtype=np.min_scalar_type(self.pieces_per_epoch))
            if self._shuffle:
                rng = np.random.default_rng([self.seed, epoch])
                rng.shuffle(order)
                order = self._grouped(order, rng) if self._by_length else order
            self._order = epoch, order
        return self._order[1]

    def _grouped(self, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sort runs of a few batches by blurred length, so that batch mates differ from epoch to epoch."""
        blurred = self._lengths[order] * rng.uniform(1 - _BLUR, 1 + _BLUR, len(order))
        full = len(order) - len(order) % self.batch_size
        runs = np.arange(full) // (self.batch_size * _BATCHES_SORTED_TOGETHER)
        batches = order[np.lexsort((blurred[:full], runs))].reshape(-1, self.batch_size)
        return np.concatenate([rng.permutation(batches).ravel(), order[full:]])
