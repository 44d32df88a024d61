"""The replay buffer: collected episodes as files in the run folder, and random windows of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.algorithms.demos import Demos
from streamtrain.data.columns import ArrayColumn, Column, Rows
from streamtrain.data.loader import Episode, EpisodeLoader
from streamtrain.envs.writer import episode_file, episode_files
from streamtrain.errors import warn
from streamtrain.formats.filetypes.npz import read_members
from streamtrain.storage.atomic import flush, write_arrays, writing
from streamtrain.storage.faults import retried
from streamtrain.storage.files import COLUMN_BYTES, File, known
from streamtrain.stream.sampler import Segment

_DEMO = "demonstration "
_TINY_BYTES = 256 << 10  # a loader process keeps such an episode in memory


class ReplayLoader(EpisodeLoader):
    """Loads replay episodes. Each has an extra row for its final observation, with zeros in other fields."""

    def __init__(self, folder: Path, demos: Demos | None) -> None:
        self._folder = str(folder.absolute())
        self._demos = demos.loader if demos else None

    def load(self, key: str) -> Episode:
        if self._demos and key.startswith(_DEMO):
            return self._demos.load(key.removeprefix(_DEMO))
        file = File.at(f"{self._folder}/{key}")
        if (columns := known.get((file, "replay"))) is None:
            columns = _padded(read_members(file))
            weight = COLUMN_BYTES * len(columns)
            if file.size <= _TINY_BYTES:
                columns = {name: ArrayColumn(column.read()) for name, column in columns.items()}
                weight += file.size
            known.put((file, "replay"), columns, weight)
        return columns


def _padded(columns: Mapping[str, Column]) -> dict[str, Any]:
    rows = max(column.shape[0] for column in columns.values())
    return {
        name: column if column.shape[0] == rows else Rows(column, 0, rows) for name, column in columns.items()
    }


class Replay:
    """The episode files of a run. An evicted file stays until the next checkpoint, so a resume finds it.

    Attributes:
        lengths: the steps of each collected episode, by number, oldest first.
    """

    def __init__(self, folder: Path, demos: Demos | None) -> None:
        self.loader = ReplayLoader(folder, demos)
        self.lengths: dict[int, int] = {}
        self.steps = 0
        self._folder = folder
        self._demos = {_DEMO + key: steps for key, steps in demos.lengths.items()} if demos else {}
        self.demo_steps = sum(self._demos.values())
        self._listed_below = 0  # the numbers that the last checkpoint knows of
        self._evicted: list[int] = []

    def add(self, number: int, episode: Mapping[str, np.ndarray], steps: int) -> None:
        write_arrays(self._path(number), episode, durable=False)
        self.lengths[number] = steps
        self.steps += steps

    def evict(self, most_steps: int, before: int) -> None:
        """Drop the oldest episodes until at most `most_steps` are left, but none from number `before` on."""
        while self.steps > most_steps and (number := next(iter(self.lengths))) < before:
            self.steps -= self.lengths.pop(number)
            if number < self._listed_below:
                self._evicted.append(number)
            else:
                self._remove(number)

    def traces(self, window: int, lead: int, final: bool, since: int | None = None) -> "Traces":
        """A sampler of windows from all episodes, or only from those collected from number `since` on."""
        own = {
            episode_file(number): steps for number, steps in self.lengths.items() if number >= (since or 0)
        }
        return Traces(own | (self._demos if since is None else {}), window, lead, final)

    @retried
    def capture(self) -> np.ndarray:
        with writing(self._folder):
            for number in self.lengths:
                if number >= self._listed_below:
                    flush(self._path(number))
            if self.lengths:
                flush(self._folder)
        return np.array(list(self.lengths.items()), np.int64).reshape(-1, 2)

    def captured(self) -> None:
        self._listed_below = max(self.lengths, default=self._listed_below - 1) + 1
        while self._evicted:
            self._remove(self._evicted.pop())

    def restore(self, listed: np.ndarray) -> bool:
        """Return to a checkpoint's episodes, deleting later ones. False if any of its files is missing."""
        files = episode_files(self._folder)
        self.lengths = {number: steps for number, steps in listed.tolist() if number in files}
        self.steps = sum(self.lengths.values())
        self._evicted = [number for number in files if number not in self.lengths]
        self.captured()
        if lost := len(listed) - len(self.lengths):
            warn(f"{lost} episode(s) are gone from {self._folder}, so the run continues without them")
        return not lost

    def _path(self, number: int) -> Path:
        return self._folder / episode_file(number)

    def _remove(self, number: int) -> None:
        with writing(self._folder):
            self._path(number).unlink(missing_ok=True)


class Traces:
    """Draws windows at random, such that every step is equally likely to be in one.

    Args:
        window: 0 for whole episodes.
        final: add the row after the window, if there is one, as the next observation.
    """

    def __init__(self, lengths: Mapping[str, int], window: int, lead: int, final: bool) -> None:
        self._keys, self._lengths = list(lengths), list(lengths.values())
        self._window, self._lead, self._final = window, lead, final
        self._ends = np.cumsum([steps + window - 1 if window else 1 for steps in self._lengths])

    def draw(self, count: int, rng: np.random.Generator) -> list[Segment]:
        draws = rng.integers(self._ends[-1], size=count)
        episodes = np.searchsorted(self._ends, draws, side="right")
        return list(map(self._segment, episodes.tolist(), (self._ends[episodes] - draws).tolist()))

    def _segment(self, episode: int, before_end: int) -> Segment:
        key, steps = self._keys[episode], self._lengths[episode]
        start = steps - before_end if self._window else 0
        stop = min(start + (self._window or steps), steps)
        stop += self._final and (stop < steps or not key.startswith(_DEMO))
        lead = min(self._lead, start := max(start, 0))
        return Segment(key, start - lead, stop, lead)
