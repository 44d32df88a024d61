"""One policy for many tasks: trains with the automatic recipe, and tests right and wrong instructions.

Any BabyAI level can be named, as babyai:PickupLoc. The script records the demos itself.
"""

import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from harness import instructed
from harness.closed_loop import record_demos, require_package, study_parser, timed_fit
from harness.minigrid_experts import BabyAIExpert
from harness.output import run_main

import streamtrain as st
from streamtrain.runs.display import aligned

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = ("babyai:GoToLocal", "metaworld", "metaworld-pretrained")


def demos_and_envs(name: str, folder: Path, count: int) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    """The demos, the environment for each kind of instruction, and the settings of the rollouts."""
    if name.startswith("babyai:"):
        require_package("minigrid", "minigrid")
        env = partial(instructed.babyai, name.partition(":")[2])
        demos = record_demos(folder / f"{name.replace(':', '-')}-demos", env(), BabyAIExpert(), count)
        missions = [it["observation/mission"][0] for it in st.open_dataset(demos).sample(min(count, 500))]
        shuffled = partial(instructed.with_shuffled, env, "mission", missions)
        return demos, {"right": env, "shuffled": shuffled}, {"success": "return>0"}
    if name not in TASKS:
        raise st.StreamtrainError(f"there is no task {name!r}. The tasks: {', '.join(TASKS)}")
    require_package("metaworld", "metaworld")
    env, sentences = instructed.meta_world_tasks, [own[0] for own in instructed.SENTENCES.values()]
    demos = record_demos(folder / "metaworld-demos", env(), instructed.meta_world_expert, 50 * len(sentences))
    envs = {"right": env, "shuffled": partial(instructed.with_shuffled, env, "instruction", sentences)}
    return demos, envs | {"rephrased": partial(env, rephrased=True)}, {"stop_on_success": True, "parallel": 4}


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument(
        "--tasks", nargs="+", metavar="NAME", default=TASKS, help=f"default: {' '.join(TASKS)}"
    )
    parser.add_argument("--demos", type=int, default=20_000, metavar="N", help="demos of a BabyAI level")
    arguments = parser.parse_args()
    results: dict[str, list[dict[str, float]]] = {name: [] for name in arguments.tasks}
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as scratch:
        folder = arguments.out or Path(scratch)
        for name, runs in results.items():
            demos, envs, rollout = demos_and_envs(name, folder, arguments.demos)
            for seed in range(arguments.seeds):
                run = folder / f"{name.replace(':', '-')}-{seed}"
                flags = ["--text-encoder", ENCODER] * name.endswith("pretrained")
                runs.append({"seconds": timed_fit(demos, run, seed, flags, arguments.config)})
                for kind, env in envs.items():
                    found = st.rollout(
                        run, env, episodes=arguments.episodes, seed=arguments.first_seed, **rollout
                    )
                    runs[-1][kind] = found["success_rate"]
                print(f"{name}, seed {seed}: {runs[-1]}", file=sys.stderr, flush=True)
    rows = [("task", "instructions", "success", "by seed", "fit")]
    for name, runs in results.items():
        seconds = f"{statistics.mean(run['seconds'] for run in runs):.0f} s"
        for kind in list(runs[0])[1:]:
            rates = [run[kind] for run in runs]
            rows.append(
                (name, kind, f"{statistics.mean(rates):.1%}", " ".join(map("{:.1%}".format, rates)), seconds)
            )
    print(json.dumps(results, indent=2) if arguments.json else aligned(rows))


if __name__ == "__main__":
    run_main(main)
