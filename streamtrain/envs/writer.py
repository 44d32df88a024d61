"""Adds episodes to a folder, one file each."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.defaults import MASK
from streamtrain.data.episode import columns_of, flattened, spec_of
from streamtrain.data.fields import Spec
from streamtrain.envs.mapping import OBSERVATION, flat
from streamtrain.envs.recording import Recording
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.common.alignment import apply_plan, plan_rows
from streamtrain.formats.filetypes.npz import read_members
from streamtrain.runtime.policy import Arrays
from streamtrain.storage.atomic import locking, write_arrays, writing
from streamtrain.storage.files import File

_NAME = re.compile(r"episode_(\d+)\.npz")


def episode_file(number: int) -> str:
    return f"episode_{number:06}.npz"


def episode_files(folder: Path) -> dict[int, Path]:
    """By number, in order."""
    found = {int(match[1]): path for path in folder.glob("*.npz") if (match := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items()))


class EpisodeWriter:
    """Writes episodes that `fit` reads. A file appears only when it is whole, and none is ever replaced.

    Give it each step, with `begin` and `step`, or whole episodes, with `write`. A folder that already has
    episodes is extended, also by several processes at once; all must have the same fields.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        if self.folder.exists() and not self.folder.is_dir():
            raise StreamtrainError(f"cannot write episodes to {self.folder}: it is not a folder")
        earlier = episode_files(self.folder)
        self._next = max(earlier, default=-1) + 1
        self._spec = _spec(read_members(File.at(earlier[self._next - 1]))) if earlier else None
        self._recording: Recording | None = None

    def begin(self, observation: Any, info: Mapping[str, Any] | None = None) -> None:
        """Takes what `env.reset()` gives. An episode that has not ended is dropped."""
        self._recording = Recording(_observed(observation, info))

    def step(
        self,
        action: Any,
        observation: Any,
        reward: float = 0.0,
        terminated: bool = False,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> Path | None:
        """Takes an action, and what `env.step()` gave for it. Returns the file, if that ended the episode.

        Args:
            more: further fields, such as `executed_action` where `action` is an expert's label.
        """
        if self._recording is None:
            raise StreamtrainError("call begin(observation) at the start of each episode")
        ends = {"terminated": bool(terminated), "truncated": bool(truncated)}
        done = _numbers({"action": action, "reward": float(reward), **ends, **more}, "")
        self._recording.add(_observed(observation, info), done)
        if not (terminated or truncated):
            return None
        path = self.write(self._recording.arrays())
        self._recording = None
        return path

    def write(self, episode: Mapping[str, Any], *, number: int = 0) -> Path:
        """A whole episode: arrays by field, time first. Observations may have one more row than actions.

        Args:
            number: the least that its file may have.
        """
        arrays = {name: _array(name, value) for name, value in flattened(episode)}
        spec = _spec({name: ArrayColumn(array) for name, array in arrays.items()})
        self._check(spec)
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with locking(self.folder, wait=True):
            self._next = max(self._next, number)
            while (path := self.folder / episode_file(self._next)).exists():
                self._next += 1
            write_arrays(path, arrays)
        self._spec, self._next = self._spec or spec, self._next + 1
        return path

    def _check(self, spec: Spec) -> None:
        default = self._spec or spec
        differences = [
            f"{name} is {spec.get(name, 'absent')}, not {default.get(name, 'absent')}"
            for name in spec | default
            if repr(spec.get(name)) != repr(default.get(name))
        ]
        if differences:
            raise StreamtrainError(f"the episode is unlike those in {self.folder}: {listing(differences, 5)}")


def _observed(observation: Any, info: Mapping[str, Any] | None) -> Arrays:
    mask = {MASK: np.array(info[MASK], bool)} if info and MASK in info else {}
    return _numbers(observation, OBSERVATION) | mask


def _numbers(value: Any, name: str) -> Arrays:
    """As `flat`, and text is left out, as a mission is. But anything else would be lost unnoticed."""
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = (_numbers(item, f"{name}/{key}".lstrip("/")) for key, item in items)
        return {field: array for part in parts for field, array in part.items()}
    if not (found := dict(flat(value, name))) and not isinstance(value, str):
        raise StreamtrainError(f"{name} must be a NumPy array or plain numbers, not {type(value).__name__}")
    return found


def _array(name: str, value: Any) -> np.ndarray:
    with suppress(ValueError):
        if (array := np.asarray(value)).dtype.kind in "biufSU":
            return array
    raise StreamtrainError(f"field {name!r} must be an array of numbers or text, with steps of one shape")


def _spec(stored: Mapping[str, Column]) -> Spec:
    """As a reader will find it. Refuses rows that a reader would."""
    return spec_of(columns_of(apply_plan(plan_rows(stored), stored, "the episode"), None))
