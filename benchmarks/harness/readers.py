"""Builds padded batches for the other loaders, with a plain reader or with streamtrain's."""

import io
import math
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.workloads import Workload
from streamtrain.data.episode import length_of
from streamtrain.data.reader import Reader
from streamtrain.stream.sampler import Sampler

Arrays = dict[str, Any]
Padded = tuple[Arrays, np.ndarray]  # `[B, T, ...]` by field, and the length of each row
Allocate = Callable[[tuple[int, ...], np.dtype], Any]


def epoch_order(workload: Workload, seed: int = 0) -> list[list[int]]:
    """List the episode numbers of each batch in streamtrain's first epoch, so all loaders pad alike."""
    sampler = Sampler([str(number) for number in range(workload.episodes)], workload.batch_size, seed=seed)
    return [[int(segment.key) for segment in sampler.batch(k)] for k in range(sampler.batches_per_epoch)]


class PlainReader:
    """Reads as most projects do: whole arrays with h5py, frames with Pillow or PyAV, and then pads."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._files: dict[int, Any] = {}  # the file of many demos stays open, once in each process

    def batch(self, numbers: Sequence[int], allocate: Allocate = np.empty) -> Padded:
        episodes = [self.episode(number) for number in numbers]
        lengths = np.array([len(episode[self.workload.fields[0]]) for episode in episodes])
        arrays = {}
        for name, first in episodes[0].items():
            arrays[name] = allocate((len(episodes), int(lengths.max()), *first.shape[1:]), first.dtype)
            for row, episode, length in zip(np.asarray(arrays[name]), episodes, lengths, strict=True):
                row[:length], row[length:] = episode[name], 0
        return arrays, lengths

    def episode(self, number: int) -> Arrays:
        episode = self.stored(number)
        if decode := {"png": _images, "jpeg": _images, "video": _video}.get(self.workload.name):
            episode |= {name: decode(episode[name]) for name in self.workload.cameras}
        return episode

    def stored(self, number: int) -> Arrays:
        """Read an episode without decoding it. Encoded cameras come as file paths or rows of bytes."""
        workload, root = self.workload, self.workload.path
        if workload.name == "png":
            folder = root / f"reach/variation0/episodes/episode{number}"
            steps = pickle.loads((folder / "low_dim_obs.pkl").read_bytes())
            paths = {
                name: [f"{folder}/{name}/{t}.png" for t in range(len(steps))] for name in workload.cameras
            }
            return paths | {name: np.stack([step[name] for step in steps]) for name in workload.vectors}
        if workload.name == "video":
            import pyarrow.parquet as pq

            stem = f"episode_{number:06}"
            table = pq.ParquetFile(root / f"data/chunk-000/{stem}.parquet").read(list(workload.vectors))
            return {name: root / f"videos/chunk-000/{name}/{stem}.mp4" for name in workload.cameras} | {
                name: table[name].combine_chunks().flatten().to_numpy().reshape(-1, width)
                for name, width in workload.vectors.items()
            }
        import h5py

        if workload.name == "low-dim":
            if os.getpid() not in self._files:
                self._files[os.getpid()] = h5py.File(root / "demos.hdf5")
            demo = self._files[os.getpid()][f"data/demo_{number}"]
            return {name: demo[name][()] for name in workload.fields}
        with h5py.File(root / f"episode_{number}.hdf5") as file:
            return {name: file[name][()] for name in workload.fields}


def _images(frames: Sequence[str | np.ndarray]) -> np.ndarray:
    from PIL import Image

    files = (frame if isinstance(frame, str) else io.BytesIO(frame) for frame in frames)
    return np.stack([np.asarray(Image.open(file)) for file in files])


def _video(path: Path) -> np.ndarray:
    import av

    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


class OurReader:
    """Reads with streamtrain's reader, decoding straight into the batch as its loader processes do."""

    def __init__(self, dataset: Any) -> None:
        self._keys = dataset.episode_keys
        self._reader = Reader(dataset.loader, dataset.spec)
        self._scratch = np.empty(0, np.uint8)

    def batch(self, numbers: Sequence[int], allocate: Allocate = np.empty) -> Padded:
        episodes = [self._reader.open(self._keys[number]) for number in numbers]
        lengths = np.array([length_of(columns) for columns in episodes])
        arrays = {}
        for name, field in self._reader.spec.items():
            arrays[name] = allocate((len(episodes), int(lengths.max()), *field.shape), field.dtype)
            for row, columns, length in zip(np.asarray(arrays[name]), episodes, lengths, strict=True):
                columns[name].read_into(row[:length], 0)
                row[length:] = 0
        return arrays, lengths

    def discard(self, number: int, rng: np.random.Generator | None = None) -> int:
        """Read and decode an episode into a reused buffer, and return its length."""
        columns = self._reader.open(self._keys[number], rng)
        for column in columns.values():
            size = math.prod(column.shape) * column.dtype.itemsize
            if size > self._scratch.size:
                self._scratch = np.empty(2 * size, np.uint8)
            if size:
                column.read_into(self._scratch[:size].view(column.dtype).reshape(column.shape), 0)
        return length_of(columns)
