"""Measure what `streamtrain serve` adds to a call on loopback, and whether its memory grows.

It needs the `litert` and `serve` extras, and openpi-client. Local and remote calls are timed in turn.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness.output import table
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import streamtrain as st

CAMERAS = {"state only": (), "two 640x480 frames": ("front", "wrist")}


def exported(folder: Path, cameras: tuple[str, ...]) -> tuple[Path, dict[str, np.ndarray]]:
    """A small policy without memory, and one observation for it."""
    rng = np.random.default_rng(0)
    (folder / "episodes").mkdir(parents=True)
    for number in range(2):
        episode = {name: rng.integers(256, size=(8, 480, 640, 3), dtype=np.uint8) for name in cameras}
        episode["state"] = rng.normal(size=(8, 14)).astype(np.float32)
        np.savez(folder / "episodes" / f"{number}.npz", **episode, action=episode["state"] / 2)
    settings = {"memory": "none", "chunk": 4, "image_size": 32, "updates": 2, "workers": 0, "val_fraction": 0}
    run = st.Trainer(
        folder / "episodes", run_dir=folder / "run", quiet=True, inputs=list(episode), **settings
    ).fit()
    st.export(run, "litert", folder / "export", limits="data")
    return folder / "export", {name: rows[0] for name, rows in episode.items()}


@contextmanager
def serving(export: Path) -> Iterator[tuple[psutil.Process, str]]:
    command = [sys.executable, "-m", "streamtrain", "serve", str(export), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = next(line.split()[1] for line in server.stdout if line.startswith("serving"))
            yield psutil.Process(server.pid), url
        finally:
            server.terminate()


def added_times(export: Path, url: str, observation: dict[str, np.ndarray], seconds: float) -> dict[str, Any]:
    with st.connect(url) as remote:
        calls: dict[str, Callable[[Any], Any]] = {
            "local": st.load_policy(export).plan,
            "openpi's client": WebsocketClientPolicy(url).infer,
            "streamtrain's client": remote.plan,
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(10):
            for name, call in calls.items():
                until = time.perf_counter() + seconds / 10
                while (began := time.perf_counter()) < until:
                    call(observation)
                    times[name].append(1e3 * (time.perf_counter() - began))
    local = np.median(times["local"])
    return {
        name: {
            "median_ms": np.median(own),
            "added_ms": np.median(own) - local,
            "p99_ms": np.percentile(own, 99),
        }
        for name, own in times.items()
    }


def memory_growth(
    server: psutil.Process, url: str, observation: Any, calls: int, drops: int
) -> dict[str, int]:
    """The growth of the server's resident memory, after a tenth as much of each to warm it up."""

    def call(count: int) -> None:
        with st.connect(url) as remote:
            for _ in range(count):
                remote.plan(observation)

    def drop(count: int) -> None:
        for _ in range(count):
            remote = st.connect(url)
            remote.plan(observation)
            remote._abort()

    growth = {}
    for name, work, count in (("calls", call, calls), ("dropped connections", drop, drops)):
        work(count // 10)
        before = server.memory_info().rss
        work(count)
        growth[f"{count:,} {name}"] = server.memory_info().rss - before
    return growth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="time for each kind of call")
    parser.add_argument("--calls", type=int, default=100_000, help="calls over which memory is measured")
    parser.add_argument("--drops", type=int, default=1000, help="connections to drop without closing them")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    arguments = parser.parse_args()
    times = {}
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as folder:
        for name, cameras in CAMERAS.items():
            export, observation = exported(Path(folder, str(len(cameras))), cameras)
            with serving(export) as (server, url):
                times[name] = added_times(export, url, observation, arguments.seconds)
                if not cameras:
                    growth = memory_growth(server, url, observation, arguments.calls, arguments.drops)
    if arguments.json:
        print(json.dumps({"times": times, "memory_growth_bytes": growth}, indent=2))
        return
    for name, rows in times.items():
        print(table(name, ["", *rows["local"]], [[client, *row.values()] for client, row in rows.items()]))
    for name, size in growth.items():
        print(f"memory changed by {size / 1024:.0f} KiB over {name}")


if __name__ == "__main__":
    main()
