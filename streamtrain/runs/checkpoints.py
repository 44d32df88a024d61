"""Checkpoint files: named arrays and one JSON text in an npz, written atomically."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.runs.folder import RunFolder
from streamtrain.storage.atomic import write_arrays, writing
from streamtrain.storage.faults import check_system_fault, retried

_BEST = {"best": "loss", **{f"best-{reason}": reason for reason in ("loss", "success", "return")}}
CHOICES = "last|best|best-success|best-return|UPDATE"


@dataclass(frozen=True)
class Checkpoint:
    update: int
    arrays: dict[str, list[np.ndarray]]  # by owner, such as `weights` and `optimizer`
    state: dict[str, Any]


class Checkpoints:
    """The files `<update>.npz` of a run, and beside them the network that their weights belong to."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.folder = run / "checkpoints"
        self.network = self.folder / "untrained.keras"
        self.outline = self.folder / "layers.json"
        self.own_twin = self.folder / "untrained_twin.keras"
        self.encoder = self.folder / "encoder.keras"

    def updates(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("*.npz") if path.stem.isdecimal())

    def save(self, checkpoint: Checkpoint) -> None:
        members: dict[str, Any] = {
            f"{owner}/{index}": array
            for owner, arrays in checkpoint.arrays.items()
            for index, array in enumerate(arrays)
        }
        state = {
            **checkpoint.state,
            "array_counts": {owner: len(arrays) for owner, arrays in checkpoint.arrays.items()},
        }
        text = np.frombuffer(json.dumps(state).encode(), np.uint8)
        write_arrays(self.folder / _name(checkpoint.update), {"state": text, **members})

    def load(self, which: str | int = "last") -> Checkpoint:
        """Load `last`, an update, a milestone, `best-success`, `best-return` or `best-loss` (also `best`).

        `best-success@ENV` and `best-return@ENV` are those of another environment than the first.
        """
        updates = self.updates()
        if not updates:
            raise StreamtrainError(f"the run {self._run.path} has no checkpoint")
        if which == "last":
            return self._newest_intact(updates)
        kind, _, env = str(which).partition("@")
        if reason := _BEST.get(kind):
            envs = self._run.record.get("envs", [])
            if env and env not in envs:
                raise StreamtrainError(f"checkpoint {which}: {unknown('environment', env, envs)}")
            key = f"{reason}@{env}" if env in envs[1:] else reason
            if key not in self._run.record.get("best", {}):
                lacks = "validation loss" if reason == "loss" else f"{reason} from rollouts during training"
                raise StreamtrainError(
                    f"the run {self._run.path} has no {which} checkpoint: it has no {lacks}"
                )
            which = self._run.record["best"][key]["update"]
        milestones = self._run.record.get("milestones", {})
        which = milestones.get(str(which), which)
        if not str(which).isdecimal() or int(which) not in updates:
            raise StreamtrainError(
                f"the run {self._run.path} has no checkpoint {which!r}. Choose last, "
                f"best, best-success, best-return, or one of {listing([*milestones, *updates], 30)}"
            )
        return self._read(int(which))

    def chosen(self, which: str | int | None) -> Checkpoint | None:
        """The checkpoint that the user asked for.

        By default it is the last one of an unfinished run. For a run that has ended it is None, which
        stands for the final model files.
        """
        if which is None and self._run.has_ended:
            return None
        found = self.load("last" if which is None else which)
        if which is None:
            warn(
                f"the run {self._run.path} has not finished: its checkpoint at update {found.update} is used"
            )
        return found

    def prune(self, newest: int, keep: Collection[int]) -> None:
        for update in self.updates()[:-newest]:
            if update not in keep:
                with writing(path := self.folder / _name(update)):
                    retried(path.unlink)(missing_ok=True)

    def set_aside_after(self, update: int) -> None:
        """Rename the damaged checkpoints that a run has fallen back from."""
        for later in self.updates():
            if later > update:
                with writing(path := self.folder / _name(later)):
                    path.replace(path.with_suffix(".damaged"))

    def _newest_intact(self, updates: list[int]) -> Checkpoint:
        for update in reversed(updates[1:]):
            try:
                return self._read(update)
            except StreamtrainError as error:
                check_system_fault(error)
                warn(f"{error}. Using the previous checkpoint.")
        return self._read(updates[0])

    @retried
    def _read(self, update: int) -> Checkpoint:
        """Read every member, which checks each against its CRC."""
        path = self.folder / _name(update)
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as members:
                state = json.loads(members["state"].tobytes())
                arrays = {
                    owner: [members[f"{owner}/{index}"] for index in range(count)]
                    for owner, count in state.pop("array_counts").items()
                }
                if members.zip and (member := members.zip.testzip()):  # NumPy may stop short of the CRC
                    raise ValueError(f"bad CRC for {member}")
        except Exception as error:  # damage can surface as nearly any error of zipfile, NumPy or json
            check_system_fault(error)
            raise StreamtrainError(f"checkpoint {path} is damaged ({error})") from None
        return Checkpoint(update, arrays, state)


def is_free_name(milestone: str) -> bool:
    is_taken = milestone == "last" or milestone.partition("@")[0] in _BEST or milestone.isdecimal()
    return bool(milestone) and not is_taken


def _name(update: int) -> str:
    return f"{update:08}.npz"
