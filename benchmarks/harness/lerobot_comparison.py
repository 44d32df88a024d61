"""Compares streamtrain with LeRobot's loader, on random windows of a dataset that LeRobot has written."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import streamtrain as st
from harness.consumer import checksum
from harness.isolation import ForkServers
from harness.output import table
from harness.workloads import Workload
from harness.writers import clip, written
from streamtrain.storage.cache_home import stored_files
from streamtrain.stream.platform import usable_cores

_WINDOWS, _ROWS, _IMAGE_SIZE = (1, 2), 32, 128
_SWEEP_BATCHES = 12


def compare(servers: ForkServers, python: str, video: Workload, repeats: int, quick: bool) -> dict[str, Any]:
    """The seconds of each epoch, by window. A first epoch includes opening the data and starting loaders."""
    workload = replace(video, name="lerobot", episodes=4 if quick else 16, side=160 if quick else 640)
    workload = written(replace(workload, is_wide=True), lambda own, root: _write(python, own, root))
    workload.warm()
    steps, results = sum(workload.episode_lengths()), {}
    for window in _WINDOWS:
        given = "load", str(workload.path), workload.fields, window, _ROWS
        small = [_IMAGE_SIZE * side // workload.side for side in workload.frame]
        choices = [(workers, size) for workers in (0, usable_cores()) for size in (None, small)]
        best = min(choices, key=lambda it: _in_lerobot(python, *given, *it, _SWEEP_BATCHES)["epochs"])
        rounds = []
        for repeat in range(repeats):
            print(f"windows of {window}: round {repeat + 1} of {repeats}", file=sys.stderr)
            theirs = _in_lerobot(python, *given, *best, 0)
            with tempfile.TemporaryDirectory() as home:
                ours = [servers.call("numpy", _ours, workload, window, cache_home=home) for _ in range(2)]
                cache_bytes = _bytes_in(Path(home))
            if {it["windows"] for it in (theirs, *ours)} != {steps}:
                raise AssertionError(f"an epoch has {steps} windows: ours {ours}, LeRobot's {theirs}")
            rounds.append([*theirs["epochs"], *ours[0]["epochs"], ours[1]["epochs"][0]])
        names = ("lerobot_first", "lerobot_later", "first", "later", "second_run")
        medians = dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        results[window] = medians | {"workers": best[0], "resized": bool(best[1]), "rounds": rounds}
    sizes = {"steps": steps, "dataset_bytes": _bytes_in(workload.path), "cache_bytes": cache_bytes}
    return {**sizes, "frame": workload.frame, "lerobot": theirs["versions"], "windows": results}


def report(result: dict[str, Any]) -> str:
    rows = [
        [f"windows of {window}, {title}", own[theirs], own[ours], own[theirs] / own[ours]]
        for window, own in result["windows"].items()
        for title, theirs, ours in (
            ("first epoch", "lerobot_first", "first"),
            ("later epoch", "lerobot_later", "later"),
            ("first epoch of a second run", "lerobot_first", "second_run"),
        )
    ]
    height, width = result["frame"]
    title = f"Seconds for {result['steps']:,} random windows of two {width}x{height} cameras, with start-up"
    return (
        f"{table(title, ['', 'LeRobot', 'streamtrain', 'speed-up'], rows)}\n\n"
        f"The dataset takes {result['dataset_bytes'] / 1e6:.0f} MB, and streamtrain's cache of it at "
        f"{_IMAGE_SIZE} pixels {result['cache_bytes'] / 1e6:.0f} MB."
    )


def _ours(workload: Workload, window: int) -> dict[str, Any]:
    ends, began = [], time.perf_counter()
    options = {"window": window, "stride": 1, "image_size": _IMAGE_SIZE}
    with st.EpisodeStream(workload.open(), _ROWS, epochs=2, **options) as stream:
        for _ in range(2):
            windows = 0
            for _ in range(len(stream) // 2):
                checksum((batch := next(stream)).values())
                windows += len(batch.mask)
            ends.append(time.perf_counter() - began)
    return {"epochs": np.diff(ends, prepend=0).tolist(), "windows": windows}


def _write(python: str, workload: Workload, root: Path) -> None:
    root.rmdir()  # LeRobot insists on making it
    with tempfile.NamedTemporaryFile(suffix=".npy") as frames:
        np.save(frames.name, clip(workload.frame))
        fields = workload.cameras, workload.vectors
        _in_lerobot(python, "write", str(root), frames.name, workload.episode_lengths(), *fields)


def _in_lerobot(python: str, *call: Any) -> Any:
    command = [python, Path(__file__).with_name("lerobot_side.py"), json.dumps(call)]
    with tempfile.TemporaryDirectory() as home:
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": home}
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables)
        except OSError as error:
            raise st.StreamtrainError(f"--lerobot: cannot run {python}: {error.strerror}") from None
    if done.returncode:
        raise st.StreamtrainError(f"--lerobot: {python} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _bytes_in(folder: Path) -> int:
    return sum(file.size for file in stored_files(folder))
