"""Means and standard deviations that stay accurate for any dtype and magnitude."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Moments:
    """Statistics over `count` rows; each array is float64 with the shape of a row.

    The standard deviation is kept rather than a sum of squares, which would cancel for values near
    1e9 and overflow for values near 1e200.
    """

    count: int
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: bool  # every value is an integer

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        """Compute the statistics of finite rows `[N, ...]`, with N > 0."""
        values = rows.astype(np.float64)
        low, high = values.min(axis=0), values.max(axis=0)
        whole = rows.dtype.kind != "f" or bool((np.rint(values) == values).all())
        centre, radius = low / 2 + high / 2, high / 2 - low / 2
        values -= centre
        values /= np.where(radius > 0, radius, 1)
        mean, std = centre + values.mean(axis=0) * radius, values.std(axis=0) * radius
        return cls(len(rows), mean, std, low, high, whole)

    def merged(self, other: "Moments | None") -> "Moments":
        if other is None:
            return self
        count = self.count + other.count
        mine, theirs = self.count / count, other.count / count
        gap = other.mean - self.mean
        within = np.hypot(self.std * np.sqrt(mine), other.std * np.sqrt(theirs))
        return Moments(
            count,
            self.mean + gap * theirs,
            np.hypot(within, gap * np.sqrt(mine * theirs)),
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.whole and other.whole,
        )

    def without_glitches(self, sampled: np.ndarray, cleaned: np.ndarray) -> "Moments":
        """A copy in which each column that has a glitch gets the moments of the cleaned sample.

        The sample is `[N, size]`. If these moments are of chunks, every step of the chunk gets the same.
        """
        others, own = Moments.of(cleaned), self.mapped(lambda it: it.reshape(-1, cleaned.shape[1]))
        low, high = _fences(cleaned)
        beyond = (own.low < np.minimum(low, others.low)) | (own.high > np.maximum(high, others.high))
        # A glitch may lie outside the sample. The variance says about how many values are that extreme.
        farthest = np.maximum(own.high - others.mean, others.mean - own.low)
        with np.errstate(all="ignore"):
            count = self.count * (np.square(own.std / farthest) - np.square(others.std / farthest))
        glitched = (sampled != cleaned).any(axis=0) | (beyond & (count <= few_glitches(self.count) + 0.5))
        mean, std, low, high = (
            np.where(glitched, getattr(others, name), getattr(own, name)).reshape(np.shape(self.mean))
            for name in ("mean", "std", "low", "high")
        )
        return Moments(self.count, mean, std, low, high, self.whole)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Moments":
        """A copy with each array indexed or rearranged by `function`."""
        mean, std, low, high = map(function, (self.mean, self.std, self.low, self.high))
        return Moments(self.count, mean, std, low, high, self.whole)

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def constant(self) -> np.ndarray:
        """A mask of the nearly constant columns. Standardising them would turn sensor noise into a signal.

        The threshold is 1e-6, lowered in proportion for a field whose values are all far below 1.
        """
        return self.std <= CONSTANT_STD * min(1.0, float(self.magnitude.max()))


CONSTANT_STD = 1e-6
FEW_GLITCHES = 3
_OUTLIER_WIDTHS = 10

Statistics = dict[str, Moments]


def merge_into(total: Statistics, part: Statistics) -> None:
    for name, moments in part.items():
        total[name] = moments.merged(total.get(name))


def few_glitches(rows: int) -> float:
    """The most outliers among this many rows that are taken for glitches. More are part of the task."""
    return max(FEW_GLITCHES, rows / 10_000)


def without_outliers(rows: np.ndarray, widths: float = _OUTLIER_WIDTHS) -> np.ndarray:
    """`[N, ...]` rows, with each column's outliers replaced by its median.

    An outlier lies outside the middle 98% of its column by more than `widths` times that range. A
    column that is constant in 98% of the rows, such as a rare flag, has no such range and is left alone.
    """
    low, high = _fences(rows, widths)
    return np.where((rows < low) | (rows > high), np.median(rows, axis=0), rows)


def _fences(rows: np.ndarray, widths: float = _OUTLIER_WIDTHS) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.quantile(rows, [0.01, 0.99], axis=0, method="nearest")
    with np.errstate(over="ignore"):
        margin = np.where(high > low, widths * (high - low), np.inf)
        return low - margin, high + margin
