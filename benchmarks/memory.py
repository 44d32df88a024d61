"""Compares the LSTM, the GRU and the transformer: success, the time of an update, and that of a step.

The automatic recipe chooses all else. Then a transformer's cached step is timed beside computing its whole
context again. It needs the `litert` and `onnx` extras.
"""

import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import tasks
from harness.closed_loop import record_demos, study_parser
from harness.output import run_main
from latency import INPUTS, timed, trained
from recipe import TASKS as RECIPE_TASKS
from recipe import Task, demos_of, train_and_roll_out

import streamtrain as st
from streamtrain.runs.display import aligned

MEMORIES = ("lstm", "gru", "transformer")
CONTEXT, DELAY = 256, 200
TASKS = {
    "memory": RECIPE_TASKS["memory"],
    "cue": Task(
        ("gymnasium", "gymnasium"),
        partial(tasks.Cue, DELAY),
        lambda folder: record_demos(folder, tasks.Cue(DELAY), tasks.cue_expert, 200),
    ),
    "pusht": RECIPE_TASKS["pusht"],
}


def step_seconds(runs: dict[str, Path]) -> dict[str, float]:
    """The mean time of a LiteRT step, over as many steps as hold whole chunks."""
    calls, steps = {}, 24
    for memory, run in runs.items():
        st.export(run, "litert", run / "litert")
        policy = st.load_policy(run / "litert")
        middle = {
            it.name: np.broadcast_to(np.add(it.low, it.high) // 2, np.prod(it.shape, dtype=int))
            .reshape(it.shape)
            .astype(it.dtype)
            for it in policy.signature.inputs
        }
        calls[memory] = lambda _, policy=policy, middle=middle: [policy(middle) for _ in range(steps)]
    return {name: it["median_ms"] / steps / 1e3 for name, it in timed(calls, np.zeros(1), 5, 0.2).items()}


def compared(name: str, arguments: Any, folder: Path) -> dict[str, list[dict[str, float]]]:
    task, results = TASKS[name], {memory: [] for memory in arguments.memories}
    demos = demos_of(name, task, arguments, folder)
    for seed in range(arguments.seeds):
        runs = {memory: folder / f"{name}-{memory}-{seed}" for memory in results}
        for memory, run in runs.items():
            flags = ("--recipe", "auto", "--memory", memory)
            found = train_and_roll_out(task, demos, run, seed, arguments, flags)
            record = json.loads((run / "run.json").read_bytes())
            results[memory].append(
                found | {"update": record["seconds"]["updates"] / record["counters"]["update"]}
            )
            print(f"{name}, {memory}, seed {seed}: {results[memory][-1]}", file=sys.stderr, flush=True)
        for memory, seconds in step_seconds(runs).items():
            results[memory][-1]["step"] = seconds
    return results


def _step(policy: Any, row: np.ndarray) -> Any:
    return policy({"observation": row})


def cache_against_recomputing(folder: Path) -> dict[str, dict[str, float]]:
    """The median milliseconds of a step in each runtime, for one block of 128 units."""
    from harness.recomputing import network

    calls = {}
    for way in ("cached", "recomputed"):
        own = {"model": lambda blueprint, way=way: network(blueprint, CONTEXT, way == "cached")}
        run = trained(folder / way, **own)
        for kind in ("run", "litert", "onnx"):
            if kind != "run":
                st.export(run, kind, run.parent / kind)
            calls[kind, way] = partial(_step, st.load_policy(run.parent / kind))
    rows = np.random.default_rng(1).normal(size=(1000, INPUTS)).astype(np.float32)
    results: dict[str, dict[str, float]] = {}
    for (kind, way), found in timed(calls, rows, 5, 0.5).items():
        results.setdefault(kind, {})[way] = found["median_ms"]
    return results


def tables(results: dict[str, dict[str, list[dict[str, float]]]], steps: dict[str, dict[str, float]]) -> str:
    rows = [("task", "memory", "success", "by seed", "score", "fit", "update", "step")]
    for name, memory, runs in ((name, *pair) for name, own in results.items() for pair in own.items()):
        mean = {key: statistics.mean(run[key] for run in runs) for key in runs[0] if key != "verdict"}
        each = " ".join(f"{run['success']:.0%}" for run in runs)
        score = f"{mean['score']:.3f}" if "score" in mean else ""
        times = f"{mean['seconds']:.0f} s", f"{mean['update'] * 1e3:.1f} ms", f"{mean['step'] * 1e3:.2f} ms"
        rows.append((name, memory, f"{mean['success']:.1%}", each, score, *times))
    cached = [(f"a step with a context of {CONTEXT}", "cached", "recomputed", "ratio")]
    for kind, it in steps.items():
        cached.append(
            (kind, *(f"{ms:.2f} ms" for ms in it.values()), f"{it['recomputed'] / it['cached']:.1f}")
        )
    return f"{aligned(rows)}\n\n{aligned(cached)}"


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--tasks", nargs="*", choices=list(TASKS), help="default: all that have their demos")
    parser.add_argument("--memories", nargs="+", choices=MEMORIES, default=MEMORIES)
    parser.add_argument("--pusht", type=Path, metavar="PATH", help="the Push-T demos, as a Zarr buffer")
    arguments = parser.parse_args()
    names = [name for name in TASKS if name != "pusht" or arguments.pusht]
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as scratch:
        folder = arguments.out or Path(scratch)
        results = {
            name: compared(name, arguments, folder)
            for name in (names if arguments.tasks is None else arguments.tasks)
        }
        steps = cache_against_recomputing(Path(scratch))
    print(
        json.dumps({"tasks": results, "steps": steps}, indent=2) if arguments.json else tables(results, steps)
    )


if __name__ == "__main__":
    run_main(main)
