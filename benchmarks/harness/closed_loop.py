"""Shared code of the simulator benchmarks: their flags, and the recording of scripted demos."""

import argparse
import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import streamtrain as st
from streamtrain.envs.writer import episode_files
from streamtrain.storage.atomic import atomic_file


def study_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # otherwise streamtrain's `--seed 1` would be read as `--seeds 1`
    )
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="training runs per set-up")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="rollout episodes per run")
    parser.add_argument(
        "--first-seed",
        type=int,
        default=1_000_000,
        metavar="N",
        help="seed of the first rollout episode; use other seeds than the default for tuning",
    )
    parser.add_argument("--config", metavar="FILE", help="settings that override the script's own")
    parser.add_argument("--out", type=Path, metavar="DIR", help="folder in which to keep the runs")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    return parser


def require_package(module: str, packages: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise st.StreamtrainError(f"this benchmark needs {module}. Run: pip install {packages}")


def timed_fit(demos: Path, run: Path, seed: int, flags: Sequence[str], config: str | None) -> float:
    """Time the command as a user would run it, start-up and verdict included."""
    command = ["fit", "--episodes-dir", demos, *flags, "--seed", str(seed), "--run-dir", run]
    command += ["--recipe", "auto", "--config", config] if config else []
    began = time.perf_counter()
    if subprocess.run([sys.executable, "-m", "streamtrain", *command], stdout=sys.stderr).returncode:
        sys.exit(2)
    return time.perf_counter() - began


def record_demos(
    folder: Path, env: Any, expert: Callable[[Any, Any], Any], count: int, noise: float = 0
) -> Path:
    """Record expert episodes, with seeds from 0, until `folder` holds `count`. Each ends at success.

    A share `noise` of the executed actions is random, but the label is always the expert's action.
    Episodes already in the folder are kept, so that reusing `--out` does not duplicate them.
    """
    writer = st.EpisodeWriter(folder)
    for seed in range(len(episode_files(folder)), count):
        rng = np.random.default_rng(seed)
        env.action_space.seed(seed)
        observation, _ = env.reset(seed=seed)
        writer.begin(observation)
        over = False
        while not over:
            label = expert(env, observation)
            action = env.action_space.sample() if rng.random() < noise else label
            observation, reward, terminated, truncated, info = env.step(action)
            over = bool(writer.step(label, observation, reward, terminated, truncated or info.get("success")))
    return folder


def replay_with_camera(demos: Path, folder: Path, env: Any, camera: str) -> Path:
    """Replay each demo's actions from the seed that is its number, and keep what the environment shows.

    The camera is stored as JPEG in HDF5, as ALOHA's recorder does. Episodes already in the folder are kept.
    """
    import h5py
    import simplejpeg

    dataset = st.open_dataset(demos, fields=["action"])
    for seed, key in enumerate(dataset.episode_keys):
        if (path := folder / f"episode_{seed}.hdf5").exists():
            continue
        actions, steps = dataset[key]["action"], []
        observation, _ = env.reset(seed=seed)
        for action in actions:
            steps.append(observation | {camera: simplejpeg.encode_jpeg(observation[camera], 90)})
            observation, *_ = env.step(action)
        with atomic_file(path) as temporary, h5py.File(temporary, "w") as file:
            file["action"] = actions
            for name in observation:
                rows = np.array([step[name] for step in steps])
                file[name] = (
                    rows.view(np.uint8).reshape(len(rows), -1) if name == camera else rows.astype("f4")
                )
    return folder
