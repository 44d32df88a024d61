"""Compare PPO or DQN with that of Stable-Baselines3, each with its own defaults and for the same steps.

Each run is a fresh process, timed from its start to its end. The final policies then act greedily on the same
unseen seeds. LunarLander needs `gymnasium[box2d]`, and the MuJoCo tasks `gymnasium[mujoco]`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import gymnasium
from harness.closed_loop import require_package, study_parser
from harness.output import run_main

import streamtrain as st
from streamtrain.runs.display import aligned

TASKS = {
    "ppo": ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "LunarLander-v3", "Hopper-v5", "HalfCheetah-v5"),
    "dqn": ("CartPole-v1", "Acrobot-v1"),
}
THEIRS = """
import sys
sys.modules["tensorflow"] = None  # otherwise TensorBoard imports it, which would count as their time
import stable_baselines3
algorithm, env, steps, seed, path = sys.argv[1:]
getattr(stable_baselines3, algorithm.upper())("MlpPolicy", env, seed=int(seed)).learn(int(steps)).save(path)
"""
Results = Mapping[str, list[dict[str, float]]]


def seconds_of(*arguments: object) -> float:
    began = time.perf_counter()
    if subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL).returncode:
        sys.exit(2)
    return time.perf_counter() - began


def their_return(algorithm: str, path: Path, name: str, seeds: range) -> float:
    import stable_baselines3

    model, env, total = getattr(stable_baselines3, algorithm.upper()).load(path), gymnasium.make(name), 0.0
    for seed in seeds:
        observation, ends = env.reset(seed=seed)[0], []
        while not any(ends):
            observation, reward, *ends, _ = env.step(model.predict(observation, deterministic=True)[0])
            total += float(reward)
    return total / len(seeds)


def table(results: Results) -> str:
    rows = [("task", "our median", "by seed", "their median", "by seed", "our time", "their time", "ratio")]
    for name, runs in results.items():
        row, seconds = [name], []
        for side in ("ours", "theirs"):
            returns = [run[side] for run in runs]
            row += [f"{statistics.median(returns):.0f}", " ".join(f"{it:.0f}" for it in returns)]
            seconds.append(statistics.mean(run[f"seconds, {side}"] for run in runs))
        rows.append((*row, *(f"{it:.0f} s" for it in seconds), f"{seconds[0] / seconds[1]:.2f}"))
    return aligned(rows)


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--algorithm", choices=list(TASKS), default="ppo")
    parser.add_argument("--tasks", nargs="+", metavar="ID", help="Gymnasium ids (default: the usual ones)")
    parser.add_argument("--steps", type=int, default=100_000, metavar="N")
    parser.set_defaults(episodes=20)
    arguments = parser.parse_args()
    require_package("stable_baselines3", "stable-baselines3")
    algorithm, steps = arguments.algorithm, arguments.steps
    results: Results = {name: [] for name in arguments.tasks or TASKS[algorithm]}
    for name in results:
        gymnasium.make(name)  # so that a missing simulator is reported at the start
    tests = range(arguments.first_seed, arguments.first_seed + arguments.episodes)
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as scratch:
        for name, seed in ((name, seed) for name in results for seed in range(arguments.seeds)):
            run = (arguments.out or Path(scratch)) / f"{algorithm}-{name}-{seed}"
            flags = ["--env", name, "--steps", steps, "--seed", seed, "--run-dir", run]
            flags += ["--config", arguments.config] if arguments.config else []
            found = {
                "seconds, ours": seconds_of("-m", "streamtrain", algorithm, *flags),
                "seconds, theirs": seconds_of("-c", THEIRS, algorithm, name, steps, seed, f"{run}.zip"),
                "ours": st.rollout(run, episodes=len(tests), seed=tests[0], parallel=len(tests))[
                    "mean_return"
                ],
                "theirs": their_return(algorithm, Path(f"{run}.zip"), name, tests),
            }
            results[name].append(found)
            print(f"{name}, seed {seed}: {found}", file=sys.stderr, flush=True)
    print(json.dumps(results, indent=2) if arguments.json else table(results))


if __name__ == "__main__":
    run_main(main)
