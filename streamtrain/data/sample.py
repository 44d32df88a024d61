"""A bounded sample of the training episodes, held in memory, for statistics that need more than one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamtrain.data.episode import length_of
from streamtrain.data.examples import ExampleReader, label_key, valid_key
from streamtrain.data.fields import MOST_COLUMNS, image_layout
from streamtrain.data.health.idleness import idle_steps
from streamtrain.data.statistics import few_glitches, without_outliers
from streamtrain.data.summary import check_finite

_MOST_EPISODES = 256
_MOST_STEPS, _MOST_VALUES = 100_000, 4_000_000
_LEAST_EPISODES = 10  # down to this many, fewer episodes are read rather than less of each
_ABSURD_WIDTHS = 1000  # an input that far out is a glitch however often it occurs, such as an error code


@dataclass(frozen=True)
class SampledEpisode:
    length: int  # of the whole episode
    idle: int  # steps at its start
    rows: dict[str, np.ndarray]  # float64 `[T, size]`, from its start, for the steps that have every label
    task: bytes = b""  # equal for episodes that start with the same text inputs


@dataclass(frozen=True)
class Sample:
    """The vector inputs and the single-step labels of some episodes, keyed as in a batch."""

    episodes: Sequence[SampledEpisode]
    labels: frozenset[str]

    def __contains__(self, name: str) -> bool:
        return bool(self.episodes) and name in self.episodes[0].rows

    def stored(self, name: str) -> np.ndarray:
        """All rows of a field, glitches included."""
        return np.concatenate([episode.rows[name] for episode in self.episodes])

    def rows(self, name: str) -> np.ndarray:
        """All rows of a field, with each glitch replaced by its column's median."""
        return self._cleaned[name]

    def sequences(self, name: str) -> list[np.ndarray]:
        return self.split(self.rows(name))

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """Cut an array with a row for each sampled step into one array per episode."""
        return np.split(rows, np.cumsum(self._steps)[:-1])

    def later(self, steps: int) -> np.ndarray:
        """For each row, the row that many steps later (or earlier), but still within its episode."""
        stops = np.repeat(np.cumsum(self._steps), self._steps)
        return np.clip(np.arange(len(stops)) + steps, stops - np.repeat(self._steps, self._steps), stops - 1)

    @cached_property
    def _steps(self) -> list[int]:
        return [len(next(iter(episode.rows.values()))) for episode in self.episodes]

    @cached_property
    def _cleaned(self) -> dict[str, np.ndarray]:
        cleaned = {}
        for name in self.episodes[0].rows:
            stored = self.stored(name)
            without = without_outliers(stored)
            is_few = (stored != without).sum(axis=0) <= few_glitches(len(stored))
            kept = stored if name in self.labels else without_outliers(stored, _ABSURD_WIDTHS)
            cleaned[name] = np.where(is_few, without, kept)
        return cleaned


def sampled_names(reader: ExampleReader) -> list[str]:
    names = [*reader.measured, *(label_key(output.name) for output in reader.outputs)]
    return [
        name
        for name in names
        if reader.spec[name].size <= MOST_COLUMNS and not image_layout(name, reader.spec[name])
    ]


def step_budget(reader: ExampleReader) -> int:
    """The number of steps that a sample may hold."""
    columns = sum(reader.spec[name].size for name in sampled_names(reader))
    return min(_MOST_STEPS, _MOST_VALUES // max(1, columns))


def spread_keys(keys: Sequence[str], budget: int, length: int) -> list[str]:
    """Evenly spaced keys, as many as the budget allows for episodes of about this length."""
    return evenly_spaced(keys, min(_MOST_EPISODES, max(_LEAST_EPISODES, budget // length)))


def evenly_spaced(keys: Sequence[str], most: int) -> list[str]:
    count = min(len(keys), most)
    return [keys[index * len(keys) // count] for index in range(count)]


def sample_episode(most_steps: int, reader: ExampleReader, key: str) -> SampledEpisode:
    columns = reader.open(key)
    steps = min(length_of(columns), most_steps)
    valid = np.all([columns[valid_key(output.name)].read(0, steps) for output in reader.outputs], axis=0)
    rows = {"": np.zeros((int(valid.sum()), 0))}  # so that the steps are known even if every field is large
    for name in sampled_names(reader):
        rows[name] = columns[name].read(0, steps).reshape(steps, -1)[valid].astype(np.float64)
        check_finite(name, np.flatnonzero(valid), rows[name])
    task = b"".join(columns[name].read(0, 1).tobytes() for name in reader.texts)
    return SampledEpisode(length_of(columns), idle_steps(reader, columns), rows, task)
