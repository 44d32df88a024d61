"""Measure one whole `policy(observation)` call of the default network, an LSTM of 128 units.

Then the mean step of a flow policy that executes 8 actions a chunk, and of its whole model at every step.
The runtimes are timed in turn, within one process. It needs the `litert` and `onnx` extras.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness.output import table

import streamtrain as st

INPUTS, OUTPUTS, EXECUTED = 40, 8, 8
FORMATS = {"LiteRT": "litert", "ONNX Runtime": "onnx", "SavedModel": "savedmodel"}
Call = Callable[[np.ndarray], Any]


def trained(folder: Path, **settings: Any) -> Path:
    rng = np.random.default_rng(0)
    (folder / "episodes").mkdir(parents=True)
    for number in range(4):
        rows = rng.normal(size=(100, INPUTS)).astype(np.float32)
        np.savez(folder / "episodes" / f"{number}.npz", observation=rows, action=rows[:, :OUTPUTS] / 2)
    settings |= {"updates": 10, "workers": 0, "val_fraction": 0}
    return st.Trainer(folder / "episodes", run_dir=folder / "run", quiet=True, **settings).fit()


def runtimes(run: Path) -> dict[str, Call]:
    """Return one function per runtime. Each takes an observation and returns the action, both as NumPy."""
    import keras
    import tensorflow as tf

    def through(policy: Any) -> Call:
        return lambda row: policy({"observation": row})["action"]

    twin = keras.saving.load_model(run / "twin.keras")
    spec = {"observation": tf.TensorSpec((1, 1, INPUTS))}
    function = tf.function(twin, input_signature=[spec], autograph=False)
    calls = {
        "model.predict": lambda row: twin.predict({"observation": row[None, None]}, verbose=0)["action"][
            0, 0
        ],
        "tf.function": lambda row: function({"observation": row[None, None]})["action"].numpy()[0, 0],
        "run folder": through(st.load_policy(run)),
    }
    for name, kind in FORMATS.items():
        st.export(run, kind, run.parent / kind)
        calls[name] = through(st.load_policy(run.parent / kind))
    return calls


def chunked_runtimes(run: Path) -> dict[str, Call]:
    """Each function takes the steps of one chunk."""

    def through(policy: Any) -> Call:
        return lambda row: [policy({"observation": row}) for _ in range(EXECUTED)]

    calls = {}
    for name, kind in {"run folder": "run", **FORMATS}.items():
        if kind != "run":
            st.export(run, kind, run.parent / kind, limits="data")
        whole = st.load_policy(run.parent / kind)
        whole._between = whole._whole
        calls |= {name: through(st.load_policy(run.parent / kind)), f"{name}, whole": through(whole)}
    return calls


def timed(
    calls: dict[str, Call], rows: np.ndarray, rounds: int, seconds: float
) -> dict[str, dict[str, float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call(rows[0])
    for _ in range(rounds):
        for name, call in calls.items():
            until, own = time.perf_counter() + seconds, times[name]
            while (began := time.perf_counter()) < until:
                call(rows[len(own) % len(rows)])
                own.append(time.perf_counter() - began)
    return {
        name: {"calls": len(own), "median_ms": np.median(own) * 1e3, "p99_ms": np.percentile(own, 99) * 1e3}
        for name, own in times.items()
    }


def memory_growth(call: Call, rows: np.ndarray, steps: int) -> int:
    """Return how many bytes the process's resident memory grows over `steps` calls."""
    before = psutil.Process().memory_info().rss
    for step in range(steps):
        call(rows[step % len(rows)])
    return psutil.Process().memory_info().rss - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="number of rounds")
    parser.add_argument("--seconds", type=float, default=1.0, help="time per runtime in each round")
    parser.add_argument(
        "--steps", type=int, default=1_000_000, help="steps over which memory growth is measured"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    arguments = parser.parse_args()
    rows = np.random.default_rng(1).normal(size=(1000, INPUTS)).astype(np.float32)
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as folder:
        calls = runtimes(trained(Path(folder), memory="lstm", units=128))
        results = timed(calls, rows, arguments.repeats, arguments.seconds)
        grown = {
            name: memory_growth(calls[name], rows, arguments.steps) for name in ("LiteRT", "ONNX Runtime")
        }
        flow = trained(
            Path(folder, "flow"),
            memory="none",
            history=2,
            outputs=["action:flow"],
            chunk=16,
            execute=EXECUTED,
        )
        chunks = timed(chunked_runtimes(flow), rows, arguments.repeats, arguments.seconds / 2)
    means = {name: result["median_ms"] / EXECUTED for name, result in chunks.items()}
    steps = {
        name: {
            "mean_ms": means[name],
            "whole_ms": (whole := means[f"{name}, whole"]),
            "ratio": means[name] / whole,
        }
        for name in ("run folder", *FORMATS)
    }
    for result in results.values():
        for baseline in ("model.predict", "tf.function"):
            result[f"faster than {baseline}"] = results[baseline]["median_ms"] / result["median_ms"]
    if arguments.json:
        print(
            json.dumps(
                {"latency": results, "flow": steps, "steps": arguments.steps, "memory_growth_bytes": grown},
                indent=2,
            )
        )
        return
    header = ["", *results["LiteRT"]]
    print(table("One step", header, [[name, *result.values()] for name, result in results.items()]))
    print(
        table(
            "A flow policy's step",
            ["", *steps["LiteRT"]],
            [[name, *it.values()] for name, it in steps.items()],
        )
    )
    for name, size in grown.items():
        print(f"{name}: memory changed by {size / 1024:.0f} KiB over {arguments.steps:,} steps")


if __name__ == "__main__":
    main()
