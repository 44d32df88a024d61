"""`EpisodeWriter`: adds episodes to a folder, one `.npz` file each."""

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
from streamtrain.envs.mapping import OBSERVATION, flat_arrays, mask_array
from streamtrain.envs.recording import Recording
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.common.alignment import apply_plan, plan_rows
from streamtrain.formats.filetypes.npz import read_members
from streamtrain.runtime.signature import Arrays
from streamtrain.storage.atomic import locking, write_arrays, writing
from streamtrain.storage.files import File

_NAME = re.compile(r"episode_(\d+)\.npz")


def episode_file(number: int) -> str:
    return f"episode_{number:06}.npz"


def episode_files(folder: Path) -> dict[int, Path]:
    """The episode files of a folder, by number in ascending order."""
    found = {int(match[1]): path for path in folder.glob("*.npz") if (match := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items()))


class EpisodeWriter:
    """Writes episodes that `fit` can read. Files are written atomically and never replaced.

    Record step by step with `begin` and `step`, or write whole episodes with `write`. Episodes are added to
    those already in the folder, even by several processes at once. All must have the same fields.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        if self.folder.exists() and not self.folder.is_dir():
            raise StreamtrainError(f"cannot write episodes to {self.folder}: it is not a folder")
        earlier = episode_files(self.folder)
        self._next = max(earlier, default=-1) + 1
        self._spec = _spec(read_members(File.at(earlier[self._next - 1]))) if earlier else None
        self._recording: Recording | None = None

    def begin(
        self, observation: Any, info: Mapping[str, Any] | None = None, *, instruction: str | None = None
    ) -> None:
        """Start an episode with the results of `env.reset()`. An unfinished episode is dropped.

        Args:
            instruction: what the episode demonstrates, stored as the field `instruction`.
        """
        if not isinstance(instruction, str | None):
            raise StreamtrainError(f"`instruction` must be a string, not {type(instruction).__name__}")
        self._per_episode = {} if instruction is None else {"instruction": instruction}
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
        """Record an action and the results of `env.step()`. Returns the file if the episode has ended.

        Args:
            more: further fields, such as `executed_action` where `action` is an expert's label.
        """
        if self._recording is None:
            raise StreamtrainError("call begin(observation) at the start of each episode")
        ends = {"terminated": bool(terminated), "truncated": bool(truncated)}
        fields = _checked_arrays({"action": action, "reward": float(reward), **ends, **more}, "")
        self._recording.add(_observed(observation, info), fields)
        if not (terminated or truncated):
            return None
        path = self.write({**self._recording.arrays(), **self._per_episode})
        self._recording = None
        return path

    def write(self, episode: Mapping[str, Any], *, number: int = 0) -> Path:
        """Write a whole episode: arrays by field, time first. Observations may have one extra row.

        Args:
            number: the lowest number that the new file may get.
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
        expected = self._spec or spec
        differences = [
            f"{name} is {spec.get(name, 'absent')}, not {expected.get(name, 'absent')}"
            for name in spec | expected
            if repr(spec.get(name)) != repr(expected.get(name))
            and not all(it[name].is_text for it in (spec, expected) if name in it)  # a text may be absent
        ]
        if differences:
            raise StreamtrainError(f"the episode is unlike those in {self.folder}: {listing(differences, 5)}")


def _observed(observation: Any, info: Mapping[str, Any] | None) -> Arrays:
    mask = {MASK: mask_array(info[MASK])} if info and MASK in info else {}
    return _checked_arrays(observation, OBSERVATION) | mask


def _checked_arrays(value: Any, name: str) -> Arrays:
    """Like `flat_arrays` with texts, but reject what they would silently drop."""
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = (_checked_arrays(item, f"{name}/{key}".lstrip("/")) for key, item in items)
        return {field: array for part in parts for field, array in part.items()}
    if not (found := dict(flat_arrays(value, name, texts=True))):
        raise StreamtrainError(
            f"{name} must be a NumPy array or plain numbers, or a string, not {type(value).__name__}"
        )
    return found


def _array(name: str, value: Any) -> np.ndarray:
    with suppress(ValueError):
        if (array := np.asarray(value)).dtype.kind in "biufSU":
            return array
    raise StreamtrainError(f"field {name!r} must be an array of numbers or text, with steps of one shape")


def _spec(stored: Mapping[str, Column]) -> Spec:
    """The spec that a loader will find in the file. Raises if a loader would reject the row counts."""
    return spec_of(columns_of(apply_plan(plan_rows(stored), stored, "the episode"), None))
