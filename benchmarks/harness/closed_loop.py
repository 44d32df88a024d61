"""Shared code of the simulator benchmarks: flags, scripted demos, one run per seed, and the results table."""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import streamtrain as st
from streamtrain.envs.writer import episode_files
from streamtrain.runs.display import aligned
from streamtrain.settings.config_file import read_config

Result = dict[str, Any]


def parser_with_setups(
    description: str | None, setups: Mapping[str, object], default: list[str]
) -> argparse.ArgumentParser:
    parser = study_parser(description)
    parser.add_argument("--setups", nargs="+", choices=list(setups), default=default, help="recipes to train")
    return parser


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


class Study:
    """Trains one run per seed, and rolls out its final weights on seeds that no demo used."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._scratch = tempfile.TemporaryDirectory(prefix="streamtrain-")
        self.folder = arguments.out or Path(self._scratch.name)
        self.results: dict[str, Result] = {}

    def run(self, name: str, data: Any, recipe: Mapping[str, Any], env: Any, **rollout_options: Any) -> None:
        arguments, runs = self._arguments, []
        settings = {**recipe, **(read_config(arguments.config) if arguments.config else {})}
        for seed in range(arguments.seeds):
            began = time.perf_counter()
            run = st.Trainer(
                data, run_dir=self.folder / f"{name}-{seed}", seed=seed, quiet=True, **settings
            ).fit()
            seconds = time.perf_counter() - began
            found = st.rollout(
                run, env, episodes=arguments.episodes, seed=arguments.first_seed, **rollout_options
            )
            best = statistics.mean(outcome["best_reward"] or 0 for outcome in found["outcomes"])
            runs.append({"success": found["success_rate"], "best_reward": best, "training_seconds": seconds})
            print(f"{name}, seed {seed}: {runs[-1]}", file=sys.stderr, flush=True)
        means = {key: statistics.mean(run[key] for run in runs) for key in runs[0]}
        self.results[name] = {**means, "runs": runs}

    def report(self, measure: str) -> None:
        """Print the results. In the JSON, `score` is the first set-up's `measure`, averaged over seeds."""
        score = next(iter(self.results.values()))[measure]
        if self._arguments.json:
            print(json.dumps({"score": score, "measure": measure, "setups": self.results}, indent=2))
            return
        rows = [
            (
                name,
                f"{result[measure]:.3f}",
                " ".join(f"{run[measure]:.3f}" for run in result["runs"]),
                f"{result['training_seconds']:.0f} s",
            )
            for name, result in self.results.items()
        ]
        print(aligned([("set-up", measure, "by seed", "training"), *rows]))
