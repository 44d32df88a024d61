"""The standard datasets, made once and kept."""

import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

import streamtrain as st

DEFAULT_FOLDER = Path(tempfile.gettempdir()) / "streamtrain-benchmarks"

_LOW_DIM = {"obs/robot0_eef_pos": 3, "obs/robot0_eef_quat": 4, "obs/robot0_gripper_qpos": 2, "obs/object": 31}
_CAMERAS = ("front_image", "wrist_image")


@dataclass(frozen=True)
class Workload:
    """Attributes:
    vectors: the width of each float32 field. The last one is the action.
    cameras: the uint8 fields, each `side` x `side` x 3.
    lengths: the fewest and the most steps in an episode.
    """

    name: str
    episodes: int
    batch_size: int
    vectors: dict[str, int]
    cameras: tuple[str, ...] = ()
    lengths: tuple[int, int] = (60, 200)
    side: int = 128
    folder: Path = DEFAULT_FOLDER

    @property
    def path(self) -> Path:
        return self.folder / "{}-{}x{}-{}-{}px".format(self.name, self.episodes, *self.lengths, self.side)

    @property
    def fields(self) -> list[str]:
        return [*self.cameras, *self.vectors]

    @property
    def is_decoded(self) -> bool:
        return self.name not in ("raw", "low-dim")

    @property
    def is_hdf5(self) -> bool:
        return self.name not in ("png", "video")

    def episode_lengths(self) -> list[int]:
        return np.random.default_rng(0).integers(*self.lengths, self.episodes, endpoint=True).tolist()

    def open(self) -> st.Dataset:
        return st.open_dataset(self.path, fields=self.fields)

    def shrunk(self) -> Self:
        """Enough to see that everything runs, and too little to measure."""
        return replace(self, episodes=6 * self.batch_size, lengths=(6, 18), side=32)

    def made(self) -> Self:
        """Write the files unless they exist. A folder gets its name only when it is complete."""
        from harness.writers import WRITERS

        if not self.path.exists():
            print(f"writing {self.path}", file=sys.stderr)
            self.folder.mkdir(parents=True, exist_ok=True)
            temporary = Path(tempfile.mkdtemp(dir=self.folder))
            try:
                WRITERS[self.name](self, temporary)
                temporary.rename(self.path)
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
        return self

    def warm(self) -> None:
        """Bring the files into the page cache, so that whoever runs first does not pay for the disk."""
        for file in self.path.rglob("*.*"):
            if file.is_file():
                file.read_bytes()


# Each epoch is a dozen batches or more. The cheaper a format is to read, the more episodes it gets.
_STANDARD = (
    Workload("raw", 128, 4, {"state": 14, "action": 7}, _CAMERAS),
    Workload("png", 48, 4, {"joint_positions": 7, "joint_velocities": 7}, ("front_rgb", "wrist_rgb")),
    Workload("low-dim", 2000, 32, _LOW_DIM | {"actions": 7}),
    Workload("jpeg", 72, 4, {"state": 14, "action": 7}, _CAMERAS),
    Workload("gzip", 48, 4, {"state": 14, "action": 7}, _CAMERAS),
    Workload(
        "video",
        48,
        4,
        {"observation.state": 14, "action": 7},
        ("observation.images.front", "observation.images.wrist"),
    ),
)
NAMES = [workload.name for workload in _STANDARD]


def standard(folder: Path, quick: bool) -> dict[str, Workload]:
    """Every workload by name. None is written yet."""
    placed = (replace(workload, folder=folder.absolute()) for workload in _STANDARD)
    return {workload.name: workload.shrunk() if quick else workload for workload in placed}
