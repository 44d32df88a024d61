"""Small datasets in each on-disk format. Every writer returns what a reader should give back."""

import io
import json
import pickle
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest import mock

import h5py
import numpy as np
from PIL import Image

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"


def write_hdf5(path, arrays, **dataset_options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(dataset_options if np.ndim(array) else {}))
    return arrays


def write_npz(path, arrays, compressed=False):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as stream:  # given a name, NumPy would append its own suffix
        (np.savez_compressed if compressed else np.savez)(stream, **arrays)
    return arrays


def write_pickle(path, value, protocol=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(pickle.dumps(value, protocol))
    return value


def write_calvin(folder, ranges):
    """`ranges` holds each episode's first and last step. Returns the episodes by first step."""
    episodes = {}
    for first, last in ranges:
        rng, length = np.random.default_rng(first), last - first + 1
        sizes = {"actions": 7, "rel_actions": 7, "robot_obs": 15, "scene_obs": 24}
        episode = episodes[first] = {name: rng.normal(size=(length, size)) for name, size in sizes.items()}
        episode["rgb_static"] = rng.integers(256, size=(length, 16, 16, 3), dtype=np.uint8)
        for row in range(length):
            step = {name: array[row] for name, array in episode.items()}
            write_npz(Path(folder) / f"episode_{first + row:07}.npz", step, compressed=True)
    np.save(Path(folder) / "ep_start_end_ids.npy", np.array(ranges))
    return episodes


def plain_episode(length=6, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "observation": rng.normal(size=(length, 3)).astype(np.float32),
        "action": rng.normal(size=(length, 2)).astype(np.float32),
        "reward": rng.normal(size=length),
    }


def encoded(frame, kind="png"):
    stream = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(frame)).save(stream, kind, quality=95)
    return stream.getvalue()


def padded_rows(frames):
    """Byte strings as the rows of a uint8 array, each followed by zeros."""
    width = max(map(len, frames)) + 5
    return np.stack([np.frombuffer(frame.ljust(width, b"\0"), np.uint8) for frame in frames])


def write_aloha(path, length=5, seed=0, jpeg_order=None, mobile=False):
    """One episode with reddish frames. `jpeg_order` is None for raw frames, or `bgr` or `rgb`."""
    rng = np.random.default_rng(seed)
    names = ["action", "observations/qpos", "observations/qvel"]
    episode = {name: rng.normal(size=(length, 14)).astype(np.float32) for name in names}
    if mobile:
        episode["base_action"] = rng.normal(size=(length, 2)).astype(np.float32)
    write_hdf5(path, episode)
    with h5py.File(path, "a") as file:
        frames = np.empty((length, 24, 32, 3), np.uint8)
        frames[...] = np.array([(220, 15 * step % 200, 30) for step in range(length)])[:, None, None]
        stored = episode["observations/images/top"] = frames
        if jpeg_order:
            step = -1 if jpeg_order == "bgr" else 1
            stored = padded_rows([encoded(frame[..., ::step], "jpeg") for frame in frames])
        file.create_dataset("observations/images/top", data=stored, chunks=(1, *stored.shape[1:]))
        if jpeg_order:
            file["compress_len"] = np.zeros((1, length), np.float32)
    return episode


def write_robomimic(path, lengths=None, masks=None, images=False, seed=0):
    """`lengths` maps demo numbers to steps. Returns the episodes by demo name."""
    rng = np.random.default_rng(seed)
    sizes = {"robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
    sizes |= {"robot0_joint_vel": 7, "object": 10}
    demos = {}
    for number, length in (lengths or {0: 5, 2: 7, 10: 4}).items():
        demo = demos[f"demo_{number}"] = {
            "actions": rng.normal(size=(length, 7)),
            "states": rng.normal(size=(length, 9)),
            "rewards": rng.random(length),
            "dones": np.ones(length, np.int64),
        }
        for group in ("obs", "next_obs"):
            demo |= {f"{group}/{name}": rng.normal(size=(length, size)) for name, size in sizes.items()}
        if images:
            demo["obs/agentview_image"] = rng.integers(256, size=(length, 16, 16, 3), dtype=np.uint8)
    arrays = {f"data/{key}/{name}": array for key, demo in demos.items() for name, array in demo.items()}
    write_hdf5(path, arrays | {f"mask/{name}": np.array(keys, "S") for name, keys in (masks or {}).items()})
    return demos


_RLBENCH = {
    name: type(name, (), {"__module__": "rlbench.demo" if name == "Demo" else "rlbench.backend.observation"})
    for name in (
        "Demo",
        "Observation",
        "BimanualObservation",
        "UnimanualObservation",
        "UnimanualObservationData",
    )
}


@contextmanager
def _rlbench_classes():
    """Classes that pickle under RLBench's names, and are importable only meanwhile."""
    names = ("rlbench", "rlbench.demo", "rlbench.backend", "rlbench.backend.observation")
    modules = {name: ModuleType(name) for name in names}
    for name, made in _RLBENCH.items():
        setattr(modules[made.__module__], name, made)
    with mock.patch.dict(sys.modules, modules):
        yield _RLBENCH["Demo"], _RLBENCH["Observation"]


def rlbench_object(name, **attributes):
    """An instance of `Demo` or of one of the observation classes, for `write_rlbench_pickle`."""
    made = _RLBENCH[name]()
    vars(made).update(attributes)
    return made


def write_rlbench_pickle(path, value):
    with _rlbench_classes():
        write_pickle(path, value)


def write_rlbench_episode(folder, length=5, seed=0, cameras=("front", "wrist"), grey_depth=False):
    folder = Path(folder)
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    sizes = {"joint_positions": 7, "joint_velocities": 7, "gripper_pose": 7, "task_low_dim_state": 5}
    episode = {name: rng.normal(size=(length, count)) for name, count in sizes.items()}
    episode["gripper_open"] = np.arange(length) % 2.0
    with _rlbench_classes() as (demo_class, observation_class):
        demo = demo_class()
        demo.random_seed = np.random.RandomState(seed).get_state()
        demo._observations = [observation_class() for _ in range(length)]
        for row, step in enumerate(demo._observations):
            vars(step).update({name: episode[name][row] for name in sizes}, front_rgb=None, overhead_rgb=None)
            step.gripper_open = float(episode["gripper_open"][row])
            step.misc = {"front_camera_near": 0.01} | ({"joint_position_action": np.ones(8)} if row else {})
        (folder / "low_dim_obs.pkl").write_bytes(pickle.dumps(demo))
    episode["misc/front_camera_near"] = np.full(length, 0.01)
    episode["misc/joint_position_action"] = np.ones((length, 8))
    episode["misc/joint_position_action"][0] = [*episode["joint_positions"][0], episode["gripper_open"][0]]
    shape = (length, 16, 18)
    for camera in cameras:
        rgb = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
        depth = rng.integers(256 if grey_depth else 2**24, size=shape)
        mask = rng.integers(2**24, size=shape, dtype=np.int32)
        episode[f"{camera}_rgb"], episode[f"{camera}_mask"] = rgb, mask
        episode[f"{camera}_depth"] = (depth / (1000 if grey_depth else 2**24 - 1)).astype(np.float32)
        stored = {
            "rgb": rgb,
            "depth": depth if grey_depth else np.stack([depth // 65536, depth // 256, depth], -1) % 256,
            "mask": np.stack([mask, mask // 256, mask // 65536], -1) % 256,
        }
        for kind, frames in stored.items():
            (folder / f"{camera}_{kind}").mkdir()
            for row, frame in enumerate(frames.astype(np.uint8)):
                (folder / f"{camera}_{kind}" / f"{row}.png").write_bytes(encoded(frame, "png"))
    return episode


def write_rlbench(root, lengths=None, **options):
    """`lengths` maps episode numbers to steps. Returns the episodes by key."""
    episodes = {}
    for number, length in (lengths or {0: 5, 2: 3}).items():
        key = f"reach/variation0/episodes/episode{number}"
        episodes[key] = write_rlbench_episode(Path(root) / key, length, seed=number, **options)
    return episodes


EMBEDDINGS_RECORD = {
    "format_version": 1,
    "complete": True,
    "encoder": "tiny",
    "encoder_digest": "00",
    "cameras": {},
    "defaults": {"inputs": ["observation"], "outputs": ["action"], "history": 1, "no_loss": None},
    "episodes": {"demo_7": "episodes/0a.npz"},
    "splits": {},
}


def write_embeddings(folder, record=EMBEDDINGS_RECORD):
    write_npz(folder / "episodes" / "0a.npz", plain_episode())
    (folder / "embeddings.json").write_text(json.dumps(record))
    (folder / "encoder.keras").touch()
    return folder


def assert_same(episode, expected):
    assert sorted(episode) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(episode[name], array, err_msg=name, strict=True)
