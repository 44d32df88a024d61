"""Checkpoint files: named arrays and one JSON text in an npz, published by rename."""

import json
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError
from streamtrain.runs.files import publishing


@dataclass(frozen=True)
class Checkpoint:
    arrays: dict[str, list[np.ndarray]]  # by owner, such as `model` and `optimizer`
    state: dict[str, Any]


class Checkpoints:
    """The files `<update>.npz` in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, update: int) -> Path:
        return self.folder / f"{update:08}.npz"

    def updates(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("*.npz") if path.stem.isdecimal())

    def save(self, update: int, checkpoint: Checkpoint) -> None:
        members: dict[str, Any] = {
            f"{owner}/{index}": array
            for owner, arrays in checkpoint.arrays.items()
            for index, array in enumerate(arrays)
        }
        with publishing(self.path(update)) as draft:
            np.savez(draft, state=np.frombuffer(json.dumps(checkpoint.state).encode(), np.uint8), **members)

    def load(self, update: int) -> Checkpoint:
        """Every member is read, and so checked against its CRC."""
        arrays: dict[str, list[np.ndarray]] = {}
        try:
            with self.path(update).open("rb") as file, np.load(file) as members:
                for name in members:
                    if name != "state":
                        arrays.setdefault(name.rpartition("/")[0], []).append(members[name])
                return Checkpoint(arrays, json.loads(members["state"].tobytes()))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise StreamtrainError(f"checkpoint {self.path(update)} is damaged ({error})") from None

    def prune(self, newest: int, keep: Collection[int]) -> None:
        for update in self.updates()[:-newest]:
            if update not in keep:
                self.path(update).unlink()
