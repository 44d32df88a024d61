"""Measure DAgger, PPO and DQN with their default settings.

    python benchmarks/online.py [--only cartpole taxi] [--seeds N]

Results are for the final policy, acting greedily, on seeds that training did not use.
It needs the `envs` extra.
"""

import json
import math
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import tasks
from harness.closed_loop import study_parser
from harness.output import run_main
from harness.steps_to_threshold import ReturnThreshold, stopping_at

import streamtrain as st
from streamtrain.envs import cartpole
from streamtrain.runs.display import aligned
from streamtrain.settings.config_file import read_config
from streamtrain.storage.tables import read_csv

Figures = dict[str, float]

# These save time, and do not change what is learned.
TIME_SAVERS = {"workers": 0, "rollout_at": [0], "rollout_episodes": 1}


@dataclass(frozen=True)
class StudyContext:
    """The folder, seed and evaluation settings of one run of a study."""

    folder: Path
    seed: int
    episodes: int
    first_seed: int
    changes: dict[str, Any]

    def learn(self, algorithm: Callable[..., Path], env: Any, name: str = "run", **settings: Any) -> Path:
        return algorithm(
            env,
            run_dir=self.folder / name,
            seed=self.seed,
            quiet=True,
            **TIME_SAVERS | settings | self.changes,
        )

    def measure(self, run: Path, env: Any, figure: str = "mean_return") -> float:
        return st.rollout(
            run, env, episodes=self.episodes, seed=self.first_seed, parallel=self.episodes, workers=0
        )[figure]

    def clone(self, env: Any, demos: dict[str, Any], **settings: Any) -> Path:
        st.collect(env, self.folder / "demos", seed=1000 * self.seed, **{"expert": cartpole.expert} | demos)
        shape = {"units": 64, "dense": 64, "val_fraction": 0, "seed": self.seed, "quiet": True}
        return st.Trainer(self.folder / "demos", run_dir=self.folder / "clone", **shape | settings).fit()


def ppo_return(env: Any, **settings: Any) -> Callable[[StudyContext], Figures]:
    def study(context: StudyContext) -> Figures:
        run = context.learn(st.ppo, env, **settings)
        return {
            "return": context.measure(run, env),
            "steps": float(read_csv(run / "history.csv")[-1]["steps"]),
        }

    return study


def dagger(context: StudyContext) -> Figures:
    env = cartpole.make_env
    clone = context.clone(env, {"episodes": 20}, memory="gru", window=50, updates=1000, learning_rate=3e-3)
    run = context.learn(
        st.dagger,
        env,
        expert=cartpole.expert,
        dataset=context.folder / "demos",
        init_from=clone,
        steps=20_000,
    )
    return {
        "success, cloned": context.measure(clone, env, "success_rate"),
        "success, after DAgger": context.measure(run, env, "success_rate"),
    }


def from_a_clone(
    env: Any, demos: dict[str, Any], cloning: dict[str, Any], goal: tuple[float, int], steps: int
) -> Callable[[StudyContext], Figures]:
    def study(context: StudyContext) -> Figures:
        clone = context.clone(env, demos, memory="none", **cloning)
        figures = {"return, cloned": context.measure(clone, env)}
        for name, start in (("from the clone", clone), ("from scratch", None)):
            threshold = ReturnThreshold(*goal)
            context.learn(st.ppo, env, name, init_from=start, steps=steps, callbacks=[stopping_at(threshold)])
            figures[f"steps to {goal[0]}, {name}"] = threshold.steps if threshold.is_reached else math.inf
        return figures

    return study


def cue(context: StudyContext) -> Figures:
    runs = {
        memory: context.learn(st.dqn, tasks.Cue, memory, memory=memory, steps=10_000)
        for memory in ("gru", "none")
    }
    return {
        f"success, memory {name}": context.measure(run, tasks.Cue, "success_rate")
        for name, run in runs.items()
    }


def guided(context: StudyContext) -> Figures:
    figures = {}
    for name, guide in (("guided", tasks.lock_guide), ("alone", None)):
        run = context.learn(st.dqn, tasks.Lock, name, guide=guide, streak=10, steps=30_000)
        figures[f"steps to 10 unaided wins, {name}"] = float(read_csv(run / "history.csv")[-1]["steps"])
    return figures


STUDIES: dict[str, Callable[[StudyContext], Figures]] = {
    "cartpole": ppo_return("CartPole-v1", steps=95_000),
    "hidden-velocities": ppo_return(cartpole.make_env, steps=100_000, memory="gru"),
    "pendulum": ppo_return("Pendulum-v1", steps=60_000),
    "taxi": ppo_return(tasks.strict_taxi, steps=150_000),
    "dagger": dagger,
    "cartpole-from-a-clone": from_a_clone(
        "CartPole-v1", {"episodes": 5, "horizon": 200, "noise": 0.3}, {"updates": 10}, (475, 10), 100_000
    ),
    "taxi-from-a-clone": from_a_clone(
        tasks.TAXI,
        {"episodes": 30, "expert": tasks.taxi_expert},
        {"updates": 100, "ids": "observation", "id_size": 32},
        (0, 50),
        150_000,
    ),
    "cue": cue,
    "guide": guided,
}


def measured(name: str, context: StudyContext) -> Figures:
    figures = STUDIES[name](context)
    print(f"{name}, seed {context.seed}: {figures}", file=sys.stderr, flush=True)
    return figures


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=list(STUDIES), default=list(STUDIES), help="studies to run"
    )
    parser.add_argument("--jobs", type=int, default=2, help="number of runs at a time")
    arguments = parser.parse_args()
    changes = read_config(arguments.config) if arguments.config else {}
    results: dict[str, dict[str, list[float]]] = {name: {} for name in arguments.only}
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as scratch:
        folder, evaluation = arguments.out or Path(scratch), (arguments.episodes, arguments.first_seed)
        contexts = {
            (name, seed): StudyContext(folder / f"{name}-{seed}", seed, *evaluation, changes)
            for name in arguments.only
            for seed in range(arguments.seeds)
        }
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            futures = {key: pool.submit(measured, key[0], it) for key, it in contexts.items()}
        for (name, _), future in futures.items():
            for figure, value in future.result().items():
                results[name].setdefault(figure, []).append(value)
    rows = [
        (name, figure, f"{statistics.mean(values):.6g}", " ".join(f"{value:.6g}" for value in values))
        for name, figures in results.items()
        for figure, values in figures.items()
    ]
    print(
        json.dumps(results, indent=2)
        if arguments.json
        else aligned([("study", "figure", "mean", "by seed"), *rows])
    )


if __name__ == "__main__":
    run_main(main)
