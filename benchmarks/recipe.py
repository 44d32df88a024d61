"""What `fit` achieves with no settings but the fields: trains on each task, and rolls out in its simulator.

Push-T and ALOHA need their demos, and are left out without them. The other demos are recorded here.
Any other Meta-World task can be named too, as metaworld:NAME or metaworld-pixels:NAME.
"""

import argparse
import json
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import simulators
from harness.closed_loop import record_demos, replay_with_camera, require_package, study_parser, timed_fit
from harness.minigrid_experts import MemoryExpert, door_key_expert
from harness.output import run_main

import streamtrain as st
from streamtrain.cli.demo import DEMOS as CARTPOLE_DEMOS
from streamtrain.envs import cartpole
from streamtrain.runs.display import aligned

# The rules were not developed on the last two, which were drawn at random from those that the expert solves.
META_WORLD = ("pick-place", "button-press-wall", "hammer")
_GRID = {"success": "return>0", "horizon": 100}
_ALOHA, _FEW_AT_ONCE = ("gym_aloha", "gym-aloha mujoco==3.3.0"), {"parallel": 4}
_PUSH_T = ("gym_pusht", "gym-pusht 'pymunk<7'")


@dataclass(frozen=True)
class Task:
    package: tuple[str, str]  # the module that it needs, and what to install for that
    env: Callable[[], Any]
    demos: (
        Callable[[Path], Any] | str
    )  # a function that records them in a folder, or the flag with their path
    fields: tuple[str, ...] = ()  # the flags that name the fields
    rollout: Mapping[str, Any] = field(default_factory=dict)
    scored: bool = False  # by the mean of each episode's best reward, as well as by success
    camera: str | None = None  # one that the given demos lack, so they are replayed to draw it


def meta_world_task(name: str, pixels: bool = False) -> Task:
    def record(folder: Path) -> None:
        from metaworld.policies import ENV_POLICY_MAP

        expert = ENV_POLICY_MAP[f"{name}-v3"]()

        def act(_: Any, seen: Any) -> np.ndarray:
            return np.clip(expert.get_action((seen["state"] if pixels else seen).copy()), -1, 1)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constant")  # that the expert's commands are clipped
            record_demos(folder, env(), act, 50)

    env = partial(simulators.meta_world_pixels if pixels else simulators.meta_world, name)
    fields = ("--inputs", "observation/image", "observation/hand") if pixels else ()
    return Task(("metaworld", "metaworld"), env, record, fields, {"stop_on_success": True, "parallel": 4})


TASKS = {
    "pusht": Task(_PUSH_T, simulators.push_t, "pusht", ("--inputs", "state"), scored=True),
    "pusht-pixels": Task(
        _PUSH_T,
        simulators.push_t_pixels,
        "pusht_pixels",
        ("--define", "pusher=state[0:2]", "--inputs", "img", "pusher"),
        scored=True,
    ),
    "aloha-cube": Task(
        _ALOHA, simulators.aloha_cube, "aloha", ("--inputs", "qpos", "env_state"), _FEW_AT_ONCE
    ),
    "aloha-pixels": Task(
        _ALOHA,
        partial(simulators.aloha_cube, camera=True),
        "aloha",
        ("--inputs", "top", "qpos"),
        _FEW_AT_ONCE,
        camera="top",
    ),
    **{f"metaworld:{name}": meta_world_task(name) for name in META_WORLD},
    "metaworld-pixels:hammer": meta_world_task("hammer", pixels=True),
    "memory": Task(
        ("minigrid", "minigrid"),
        simulators.minigrid_memory,
        lambda folder: record_demos(folder, simulators.minigrid_memory(), MemoryExpert(), 200),
        ("--inputs", "observation/image", "observation/direction"),
        _GRID,
    ),
    "doorkey-pixels": Task(
        ("minigrid", "minigrid"),
        simulators.door_key_pixels,
        lambda folder: record_demos(folder, simulators.door_key_pixels(), door_key_expert, 400, noise=0.15),
        rollout=_GRID,
    ),
    "cartpole": Task(
        ("gymnasium", "gymnasium"),
        cartpole.make_env,
        lambda folder: (
            folder.exists() or st.collect(cartpole.make_env, folder, expert=cartpole.expert, **CARTPOLE_DEMOS)
        ),
    ),
}


def task_named(name: str) -> Task:
    if name.startswith(("metaworld:", "metaworld-pixels:")):
        return meta_world_task(name.partition(":")[2], pixels=name.startswith("metaworld-"))
    if name not in TASKS:
        raise st.StreamtrainError(f"there is no task {name!r}. The tasks: {', '.join(TASKS)}")
    return TASKS[name]


def demos_of(name: str, task: Task, arguments: argparse.Namespace, folder: Path) -> Path:
    require_package(*task.package)
    demos = folder / f"{name.replace(':', '-')}-demos"
    if not isinstance(task.demos, str):
        task.demos(demos)
        return demos
    if (given := getattr(arguments, task.demos)) is None:
        raise st.StreamtrainError(f"{name} needs its demos: --{task.demos.replace('_', '-')} PATH")
    return replay_with_camera(given, demos, task.env(), task.camera) if task.camera else given


def train_and_roll_out(
    task: Task, demos: Path, run: Path, seed: int, arguments: argparse.Namespace, flags: Sequence[str] = ()
) -> dict:
    seconds = timed_fit(demos, run, seed, [*task.fields, *flags], arguments.config)
    found = st.rollout(run, task.env, episodes=arguments.episodes, seed=arguments.first_seed, **task.rollout)
    score = statistics.mean(outcome["best_reward"] or 0 for outcome in found["outcomes"])
    verdict = json.loads((run / "verdict.json").read_bytes())["passed"]
    result = {"success": found["success_rate"], "seconds": seconds, "verdict": verdict}
    return result | ({"score": score} if task.scored else {})


def table(results: Mapping[str, list[dict]]) -> str:
    rows = [("task", "result", "by seed", "verdict passed", "fit")]
    for name, runs in results.items():
        for measure, shown in (("score", "{:.3f}"), ("success", "{:.1%}")):
            if values := [run[measure] for run in runs if measure in run]:
                passed = f"{sum(bool(run['verdict']) for run in runs)} of {len(runs)}"
                seconds = f"{statistics.mean(run['seconds'] for run in runs):.0f} s"
                mean, each = shown.format(statistics.mean(values)), " ".join(map(shown.format, values))
                rows.append((name, f"{measure} {mean}", each, passed, seconds))
    return aligned(rows)


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--tasks", nargs="+", metavar="NAME", help=f"default: all of {', '.join(TASKS)}")
    parser.add_argument("--pusht", type=Path, metavar="PATH", help="the Push-T demos, as a Zarr buffer")
    parser.add_argument("--pusht-pixels", type=Path, metavar="PATH", help="the same with their frames, `img`")
    parser.add_argument("--aloha", type=Path, metavar="PATH", help="the ALOHA cube transfer demos")
    arguments = parser.parse_args()
    names = arguments.tasks or [
        name for name, it in TASKS.items() if not isinstance(it.demos, str) or getattr(arguments, it.demos)
    ]
    tasks, results = {name: task_named(name) for name in names}, {}
    if any(name.startswith(("aloha-pixels", "metaworld-pixels")) for name in names):
        simulators.render_in_software(True)  # MuJoCo chooses its renderer when it is first imported
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as scratch:
        folder = arguments.out or Path(scratch)
        demos = {name: demos_of(name, task, arguments, folder) for name, task in tasks.items()}
        for name, task in tasks.items():
            results[name] = []
            for seed in range(arguments.seeds):
                run = folder / f"{name.replace(':', '-')}-{seed}"
                results[name].append(train_and_roll_out(task, demos[name], run, seed, arguments))
                print(f"{name}, seed {seed}: {results[name][-1]}", file=sys.stderr, flush=True)
    print(json.dumps(results, indent=2) if arguments.json else table(results))


if __name__ == "__main__":
    run_main(main)
