"""Record CartPole demos with the velocities hidden, train on the files, and let the twin play."""

import argparse
import json
import shlex
from typing import Any

from streamtrain.cli.flags import Parser, add_settings, given_settings
from streamtrain.envs import cartpole
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings
from streamtrain.storage.atomic import write_text
from streamtrain.training.trainer import Trainer
from streamtrain.workflows.collect import collect
from streamtrain.workflows.rollout import rollout

# Clean demos never show a recovery, and their clones fall.
_DEMOS: dict[str, Any] = {"episodes": 200, "horizon": 200, "noise": 0.3}
_TESTS = 100
RECIPE: dict[str, Any] = {
    "memory": "gru",
    "units": 32,
    "dense": 32,
    "window": 50,
    "batch_size": 32,
    "epochs": 40,
    "learning_rate": 0.01,
    "schedule": "cosine",
}


def add_flags(parser: Parser) -> None:
    parser.add_argument("--run-dir", metavar="RUN", help="a new or empty folder (default: one under ./runs)")
    parser.add_argument("--memory", metavar="gru|lstm|none", help="the recurrent layer (default: gru)")
    add_settings(parser, ["seed", "workers"])


def run(arguments: argparse.Namespace) -> None:
    values = RECIPE | given_settings(arguments)
    Settings.from_values(values)
    folder = RunFolder(arguments.run_dir) if arguments.run_dir else RunFolder.named_after("demo")
    folder.check_unused()
    demos = RunFolder(f"{folder.path.absolute()}-episodes")
    demos.check_unused()
    collect(cartpole.make_env, demos.path, expert=cartpole.expert, workers=values.get("workers"), **_DEMOS)
    print(f"recorded {_DEMOS['episodes']} CartPole demos, with the velocities hidden\n", flush=True)
    Trainer(demos.path, run_dir=folder.path, **values).fit()
    result = rollout(
        folder.path, cartpole.make_env, episodes=_TESTS, parallel=_TESTS, workers=values.get("workers")
    )
    outcome = {name: result[name] for name in ("episodes", "success_rate", "mean_return")}
    write_text(folder / "demo.json", json.dumps(outcome, indent=2) + "\n")
    run_dir = shlex.quote(str(folder.path))
    print(
        f"\nsuccess: {result['success_rate']:.0%} on {_TESTS} unseen seeds "
        f"(mean return {result['mean_return']:.0f} of 500)\n\n"
        f"report    {folder / 'report.html'}\n"
        f"twin      {folder / 'twin.keras'}\n"
        f"episodes  {demos.path}\n\n"
        "Try next:\n"
        f"  streamtrain evaluate {run_dir}\n"
        f"  streamtrain rollout {run_dir} --env CartPole-v1 --observations "
        "'observation=observation[0],observation[2]'\n"
        f"  streamtrain export {run_dir} --format litert --out cartpole-policy\n"
        "  streamtrain demo --memory none    # the same without memory falls\n"
        "  streamtrain fit --episodes-dir YOUR_EPISODES"
    )
