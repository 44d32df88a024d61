"""The standard synthetic datasets of the benchmarks, and the flags that choose their size and folder."""

import argparse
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
    """A synthetic dataset and its batch size.

    Attributes:
        vectors: the width of each float32 field. The last one is the action.
        cameras: the uint8 fields, whose frames are `side` pixels wide.
        is_wide: whether frames are 4 by 3, like a camera's, and not square.
        lengths: the minimum and maximum number of steps in an episode.
    """

    name: str
    episodes: int
    batch_size: int
    vectors: dict[str, int]
    cameras: tuple[str, ...] = ()
    lengths: tuple[int, int] = (60, 200)
    side: int = 128
    is_wide: bool = False
    folder: Path = DEFAULT_FOLDER

    @property
    def path(self) -> Path:
        return self.folder / "{}-{}x{}-{}-{}x{}px".format(
            self.name, self.episodes, *self.lengths, *self.frame
        )

    @property
    def frame(self) -> tuple[int, int]:
        """The height and the width."""
        return self.side * 3 // 4 if self.is_wide else self.side, self.side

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
        """Return a tiny version, large enough to test the scripts but too small to measure."""
        return replace(self, episodes=6 * self.batch_size, lengths=(6, 18), side=32)

    def warm(self) -> None:
        """Read the files into the page cache, so that the first loader does not wait for the disk."""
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
    """Return every workload by name. `writers.written` creates its files."""
    placed = (replace(workload, folder=folder.absolute()) for workload in _STANDARD)
    return {workload.name: workload.shrunk() if quick else workload for workload in placed}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/benchmarks"), help="folder for the results")
    add("--data-dir", type=Path, default=DEFAULT_FOLDER, help="folder in which the workloads are kept")
    add("--quick", action="store_true", help="use tiny data, only to check that the script works")


def at_most(dataset: st.Dataset, episodes: int) -> st.Dataset:
    return dataset.sample(min(episodes, len(dataset)))
