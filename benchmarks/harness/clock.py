"""The one consumer and the one clock that every contender meets."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Delivery = tuple[Iterable[Any], int]  # the arrays of a batch, and its real steps


def checksum(arrays: Iterable[Any]) -> int:
    """Reads every byte. A sum of 32-bit words, which neither order nor padding with zeros changes."""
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
class Lap:
    """Consecutive batches, as they reached the consumer."""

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
        """Steps a second from the first batch on, or from each loader's first batch on if that is less.

        Work done ahead of the clock could flatter either figure: the first when the loaders' first
        batches arrive together, the second when one loader runs ahead while another is still starting.
        """
        return min(self.rate_after(1), self.rate_after(loaders))

    def rate_after(self, batches: int) -> float:
        first = min(max(1, batches), len(self.arrivals) - 1)
        return Lap(self.arrivals[first:]).steps / (self.end - self.arrivals[first - 1].time)


def consume(deliveries: Iterator[Delivery], most: int, loaders: int = 1, seconds: float = np.inf) -> Lap:
    """Take `most` batches, or stop after a whole round of the loaders once `seconds` have been timed."""
    arrivals: list[Arrival] = []
    each_round = max(1, loaders)
    while len(arrivals) < most and (delivery := next(deliveries, None)):
        total = checksum(delivery[0])
        arrivals.append(Arrival(time.perf_counter(), delivery[1], total))
        del delivery  # its memory may be needed for a later batch
        rounds, part = divmod(len(arrivals), each_round)
        if rounds > 1 and not part and arrivals[-1].time - arrivals[each_round - 1].time > seconds:
            break
    return Lap(arrivals)


def warm_up(deliveries: Iterator[Delivery], loaders: int, seconds: float) -> Lap:
    """Take the batches that may have been loaded while some loaders were still starting."""
    return consume(deliveries, 4 * loaders + 2, loaders, seconds)


def delivered(stream: Iterable[Any]) -> Iterator[Delivery]:
    """An `EpisodeStream` as deliveries. Unlike a generator, `map` holds on to no batch."""
    return map(lambda batch: (batch.values(), int(batch.mask.sum())), stream)  # noqa: C417
