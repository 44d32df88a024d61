"""Measure how limits and late plans change success, on the runs that `recipe.py --out DIR` has kept.

Each run is exported to ONNX, and the export is rolled out. Push-T and ALOHA also get late plans.
"""

import argparse
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from harness.closed_loop import study_parser
from harness.output import run_main
from recipe import TASKS, Task, task_named

import streamtrain as st
from streamtrain.runs.display import aligned

RATES = {"pusht": 10, "aloha-cube": 50}  # their demos do not state it


def conditions(name: str, latencies: list[float]) -> dict[str, tuple[str, dict[str, Any]]]:
    """The limits and the options of `rollout` for each row."""
    found: dict[str, tuple[str, dict[str, Any]]] = {"no limits": ("none", {}), "limits": ("data", {})}
    for latency in latencies if name in RATES else ():
        for how, overlap in (("waiting", False), ("overlapping", True)):
            found[f"{latency:g} ms, {how}"] = (
                "data",
                {"latency": latency, "overlap": overlap, "rate": RATES[name]},
            )
    return found


def rolled_out(
    task: Task, arguments: argparse.Namespace, job: tuple[Path, dict[str, Any]]
) -> dict[str, float]:
    export, options = job
    found = st.rollout(
        export,
        task.env,
        episodes=arguments.episodes,
        seed=arguments.first_seed,
        **task.rollout | options,
        workers=1,
    )
    steps = found["mean_length"] * found["episodes"]
    result = {
        "success": found["success_rate"],
        "limited": found["limited_steps"] / steps,
        "held": found["held_steps"] / steps,
    }
    score = statistics.mean(outcome["best_reward"] or 0 for outcome in found["outcomes"])
    return result | ({"score": score} if task.scored else {})


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--tasks", nargs="+", metavar="NAME", help="default: all that have runs in --out")
    parser.add_argument("--latency", nargs="*", type=float, default=[0, 100, 200], metavar="MS")
    arguments = parser.parse_args()

    def runs_of(name: str) -> list[Path]:
        places = (arguments.out / f"{name.replace(':', '-')}-{seed}" for seed in range(arguments.seeds))
        return [it for it in places if it.exists()]

    if not arguments.out or not (names := [it for it in arguments.tasks or TASKS if runs_of(it)]):
        raise st.StreamtrainError("give the folder of runs that recipe.py has kept, as --out DIR")
    results: dict[str, dict[str, list[dict]]] = {}
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as scratch, ThreadPoolExecutor(2) as threads:
        for name in names:
            rows = conditions(name, arguments.latency)
            results[name] = {row: [] for row in rows}
            for run in runs_of(name):
                exports = {limits: Path(scratch, run.name, limits) for limits in ("none", "data")}
                for limits, export in exports.items():
                    st.export(run, "onnx", export, limits=limits)
                jobs = [(exports[limits], options) for limits, options in rows.values()]
                for row, result in zip(
                    rows, threads.map(partial(rolled_out, task_named(name), arguments), jobs), strict=True
                ):
                    results[name][row].append(result)
                    print(f"{run.name}, {row}: {result}", file=sys.stderr, flush=True)
    print(json.dumps(results, indent=2) if arguments.json else table(results))


def table(results: dict[str, dict[str, list[dict]]]) -> str:
    shown = {"success": "{:.1%}", "score": "{:.3f}", "limited": "{:.1%}", "held": "{:.1%}"}
    lines = [("task", "", "success", "score", "steps limited", "steps without an action")]
    for name, rows in results.items():
        for row, runs in rows.items():
            means = (
                text.format(statistics.mean(it[key] for it in runs)) if key in runs[0] else ""
                for key, text in shown.items()
            )
            lines.append((name, row, *means))
    return aligned(lines)


if __name__ == "__main__":
    run_main(main)
