"""The consumer that reads and times the batches of every loader in a benchmark."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Delivery = tuple[Iterable[Any], int]  # the arrays of a batch, and its number of unpadded steps


def checksum(arrays: Iterable[Any]) -> int:
    """Read every byte, and return a sum of 32-bit words that does not depend on order or zero padding."""
    total = 0
    for array in arrays:
        data = np.asarray(array).reshape(-1).view(np.uint8)
        whole = data.size - data.size % 4
        total += int(data[:whole].view(np.uint32).sum(dtype=np.uint32)) + sum(data[whole:].tolist())
    return total % 2**32


class Arrival(NamedTuple):
    time: float  # when the consumer had read the batch
    steps: int
    checksum: int


@dataclass(frozen=True)
class TimedBatches:
    """Consecutive batches, with the time at which the consumer had read each."""

    arrivals: list[Arrival]

    @property
    def steps(self) -> int:
        return sum(arrival.steps for arrival in self.arrivals)

    @property
    def checksum(self) -> int:
        return sum(arrival.checksum for arrival in self.arrivals) % 2**32

    @property
    def end(self) -> float:
        return self.arrivals[-1].time

    def rate(self, loaders: int) -> float:
        """Steps per second after the first batch, or after one batch per loader, whichever is lower.

        Loading done before timing starts can inflate either rate: the first when the loaders' first
        batches arrive together, the second when one loader runs ahead while another is still starting.
        """
        return min(self.rate_after(1), self.rate_after(loaders))

    def rate_after(self, batches: int) -> float:
        first = min(max(1, batches), len(self.arrivals) - 1)
        return TimedBatches(self.arrivals[first:]).steps / (self.end - self.arrivals[first - 1].time)


def consume(
    deliveries: Iterator[Delivery], most: int, loaders: int = 1, seconds: float = np.inf
) -> TimedBatches:
    """Read up to `most` batches. Once `seconds` have been timed, stop at a multiple of `loaders` batches."""
    arrivals: list[Arrival] = []
    each_round = max(1, loaders)
    while len(arrivals) < most and (delivery := next(deliveries, None)):
        total = checksum(delivery[0])
        arrivals.append(Arrival(time.perf_counter(), delivery[1], total))
        del delivery  # its memory may be needed for a later batch
        rounds, part = divmod(len(arrivals), each_round)
        if rounds > 1 and not part and arrivals[-1].time - arrivals[each_round - 1].time > seconds:
            break
    return TimedBatches(arrivals)


def warm_up(deliveries: Iterator[Delivery], loaders: int, seconds: float) -> TimedBatches:
    """Read the batches that may have been loaded while some loaders were still starting."""
    return consume(deliveries, 4 * loaders + 2, loaders, seconds)


def delivered(stream: Iterable[Any]) -> Iterator[Delivery]:
    """Adapt an `EpisodeStream` for `consume`. A generator would keep the last batch alive; `map` does not."""
    return map(lambda batch: (batch.values(), int(batch.mask.sum())), stream)  # noqa: C417
