"""Writes the synthetic episodes of each workload in its on-disk format."""

import io
import json
import pickle
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from harness.workloads import Workload

_CLIP_FRAMES = 256
_NOISE_LEVELS = 2.0  # standard deviation, on a scale of 0 to 255
_FPS = 30


@cache
def clip(size: tuple[int, int]) -> np.ndarray:
    """Render a looping clip of a shaded scene with moving discs and sensor noise.

    Episodes are cut from it, so each frame is encoded once. They share no files, and no decoder
    remembers a frame, so reading costs what it would if all frames differed.
    """
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(40, 216, (6, 6, 3), dtype=np.uint8))
    scene = np.asarray(coarse.resize(size[::-1], Image.Resampling.BICUBIC), np.float32)
    y, x = np.mgrid[: size[0], : size[1]] / size[1]
    discs = rng.random((5, 6))
    frames = np.empty((_CLIP_FRAMES, *size, 3), np.uint8)
    for number, frame in enumerate(frames):
        image, turn = scene.copy(), 2 * np.pi * number / _CLIP_FRAMES
        for *colour, across, down, radius in discs:
            middle = 0.5 + 0.35 * np.cos(turn + 6 * across), 0.5 + 0.35 * np.sin(2 * turn + 6 * down)
            image[np.hypot(x - middle[0], y - middle[1]) < 0.05 + 0.1 * radius] = 255 * np.array(colour)
        frame[...] = np.clip(image + rng.normal(0, _NOISE_LEVELS, image.shape), 0, 255)
    return frames


@cache
def _encoded(size: tuple[int, int], kind: str) -> list[bytes]:
    def encode(frame: np.ndarray) -> bytes:
        if kind == "gzip":
            return zlib.compress(frame.tobytes(), 4)
        file = io.BytesIO()
        Image.fromarray(frame).save(file, kind, quality=90)
        return file.getvalue()

    return [encode(frame) for frame in clip(size)]


def _episodes(workload: Workload) -> Iterator[tuple[int, dict[str, np.ndarray], dict[str, np.ndarray]]]:
    """Yield each episode's number, its vectors, and for each camera the indices of its frames in the clip."""
    rng = np.random.default_rng(1)
    for number, length in enumerate(workload.episode_lengths()):
        vectors = {
            name: rng.standard_normal((length, width), np.float32) for name, width in workload.vectors.items()
        }
        starts = {name: rng.integers(_CLIP_FRAMES) for name in workload.cameras}
        yield number, vectors, {name: (at + np.arange(length)) % _CLIP_FRAMES for name, at in starts.items()}


def _episode_files(kind: str, workload: Workload, root: Path) -> None:
    size = workload.frame
    for number, vectors, cameras in _episodes(workload):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file.update(vectors)
            for name, rows in cameras.items():
                if kind == "raw":
                    file[name] = clip(size)[rows]
                    continue
                frames = [_encoded(size, kind)[row] for row in rows]
                if kind == "jpeg":  # rows padded with zeros, as ALOHA's recorder writes them
                    file[name] = np.array(frames).view(np.uint8).reshape(len(rows), -1)
                    continue
                shape = (*size, 3)
                stored = file.create_dataset(
                    name, (len(rows), *shape), np.uint8, chunks=(1, *shape), compression="gzip"
                )
                for row, frame in enumerate(frames):
                    stored.id.write_direct_chunk((row, 0, 0, 0), frame)


def _robomimic(workload: Workload, root: Path) -> None:
    with h5py.File(root / "demos.hdf5", "w") as file:
        for number, vectors, _ in _episodes(workload):
            file.create_group(f"data/demo_{number}").update(vectors)


def _rlbench(workload: Workload, root: Path) -> None:
    for number, vectors, cameras in _episodes(workload):
        folder = root / f"reach/variation0/episodes/episode{number}"
        for name, rows in cameras.items():
            (folder / name).mkdir(parents=True)
            for step, row in enumerate(rows):
                (folder / name / f"{step}.png").write_bytes(_encoded(workload.frame, "png")[row])
        steps = [dict(zip(vectors, values, strict=True)) for values in zip(*vectors.values(), strict=True)]
        (folder / "low_dim_obs.pkl").write_bytes(pickle.dumps(steps))


def _lerobot(workload: Workload, root: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for folder in ("meta", "data/chunk-000", *(f"videos/chunk-000/{name}" for name in workload.cameras)):
        (root / folder).mkdir(parents=True)
    lengths = workload.episode_lengths()
    for number, vectors, cameras in _episodes(workload):
        steps = np.arange(lengths[number])
        columns = {
            name: pa.FixedSizeListArray.from_arrays(a.ravel(), a.shape[1]) for name, a in vectors.items()
        }
        columns |= {
            "timestamp": (steps / _FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, number),
            "index": sum(lengths[:number]) + steps,
            "task_index": np.zeros_like(steps),
        }
        pq.write_table(pa.table(columns), root / f"data/chunk-000/episode_{number:06}.parquet")
        for name, rows in cameras.items():
            _video(root / f"videos/chunk-000/{name}/episode_{number:06}.mp4", clip(workload.frame)[rows])
    features = {name: {"dtype": "float32", "shape": [width]} for name, width in workload.vectors.items()}
    features |= {name: {"dtype": "video", "shape": [*workload.frame, 3]} for name in workload.cameras}
    info = {
        "codebase_version": "v2.1",
        "fps": _FPS,
        "chunks_size": len(lengths),
        "total_episodes": len(lengths),
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "features": features,
    }
    rows = [{"episode_index": n, "tasks": ["reach"], "length": length} for n, length in enumerate(lengths)]
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "reach"}) + "\n")


def _video(path: Path, frames: np.ndarray) -> None:
    """Write H.264 with LeRobot's default settings: a key frame every second frame, and CRF 30."""
    import av

    with av.open(str(path), "w") as container:
        options = {"g": "2", "crf": "30", "preset": "veryfast"}
        stream = container.add_stream("libx264", rate=_FPS, options=options)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, _FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


_WRITERS = {
    **{kind: partial(_episode_files, kind) for kind in ("raw", "jpeg", "gzip")},
    "low-dim": _robomimic,
    "png": _rlbench,
    "video": _lerobot,
}


def written(workload: Workload, write: Callable[[Workload, Path], None] | None = None) -> Workload:
    """Write the workload's files unless they exist. Its folder appears only when it is complete."""
    if not workload.path.exists():
        print(f"writing {workload.path}", file=sys.stderr)
        workload.folder.mkdir(parents=True, exist_ok=True)
        temporary = Path(tempfile.mkdtemp(dir=workload.folder))
        try:
            (write or _WRITERS[workload.name])(workload, temporary)
            temporary.rename(workload.path)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
    return workload
