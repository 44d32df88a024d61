"""LeRobot's side of `lerobot_comparison.py`. LeRobot's own Python runs it, which need not have streamtrain.

The argument is a JSON list of a function's name and its arguments. The last line printed is the result.
"""

import json
import sys
import time
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from consumer import checksum
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import Resize

_NAME, _FPS = "local/benchmark", 30


def write(root: str, clip: str, lengths: list[int], cameras: list[str], vectors: dict[str, int]) -> None:
    """Record episodes with LeRobot's writer and its default codec, from the frames in a .npy file."""
    frames, rng = np.load(clip, mmap_mode="r"), np.random.default_rng(1)
    axes = ["height", "width", "channels"]
    features = {name: {"dtype": "video", "shape": frames.shape[1:], "names": axes} for name in cameras}
    features |= {
        name: {"dtype": "float32", "shape": (size,), "names": None} for name, size in vectors.items()
    }
    dataset = LeRobotDataset.create(
        _NAME, _FPS, features, Path(root), streaming_encoding=True, encoder_queue_maxsize=max(lengths) + 1
    )
    for length in lengths:
        starts = dict(zip(cameras, rng.integers(len(frames), size=len(cameras)), strict=True))
        for step in range(length):
            seen = {name: np.array(frames[(start + step) % len(frames)]) for name, start in starts.items()}
            state = {name: rng.standard_normal(size, np.float32) for name, size in vectors.items()}
            dataset.add_frame({**seen, **state, "task": "reach"})
        dataset.save_episode()
    dataset.finalize()


def load(
    root: str, fields: list[str], window: int, rows: int, workers: int, size: list[int] | None, most: int
) -> dict[str, Any]:
    """Time two epochs, of `most` batches if that is not 0. The options are those of `lerobot-train`.

    The workers are forked, which starts them seconds sooner than its default method does.
    """
    began = time.perf_counter()
    dataset = LeRobotDataset(
        _NAME,
        root,
        delta_timestamps={name: [at / _FPS for at in range(window)] for name in fields}
        if window > 1
        else None,
        image_transforms=size and Resize(size),
        return_uint8=True,
    )
    own = {"prefetch_factor": 4, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, rows, shuffle=True, num_workers=workers, **own if workers else {})
    ends, windows = [], 0
    for _ in range(1 if most else 2):
        windows = 0
        for batch in islice(loader, most or None):
            checksum(batch[name].contiguous() for name in fields)
            windows += len(batch[fields[0]])
        ends.append(time.perf_counter() - began)
    versions = {name: metadata.version(name) for name in ("lerobot", "torch", "torchcodec")}
    return {"epochs": np.diff(ends, prepend=0).tolist(), "windows": windows, "versions": versions}


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print("\n" + json.dumps({"write": write, "load": load}[name](*arguments)))
