"""Record CartPole demos with the velocities hidden, train a policy on them, and measure its success."""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from streamtrain.cli.flags import Parser, add_settings, given_settings
from streamtrain.envs import cartpole
from streamtrain.errors import shell_word
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings, settings_of
from streamtrain.storage.atomic import write_text
from streamtrain.training.trainer import Trainer
from streamtrain.workflows.collect import collect
from streamtrain.workflows.rollout import rollout

# The noise matters: clean demos never show a recovery, so a policy cloned from them drops the pole.
DEMOS: dict[str, Any] = {"episodes": 200, "horizon": 200, "noise": 0.3}
_TEST_EPISODES = 100
_EFFORT = 0.25  # this task needs no more, and the demo should be quick


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--run-dir", metavar="RUN", help="a new or empty folder for the run (default: a new one under ./runs)"
    )
    parser.add_argument(
        "--memory", metavar="gru|lstm|none", help="type of the network's recurrent layer (default: gru)"
    )
    add_settings(parser, settings_of("demo"))


def run(arguments: argparse.Namespace) -> None:
    values: dict[str, Any] = {"effort": _EFFORT} | given_settings(arguments)
    Settings.from_values(values)
    folder = RunFolder(arguments.run_dir) if arguments.run_dir else RunFolder.named_after("demo")
    folder.check_unused()
    demos = RunFolder(f"{folder.path.absolute()}-episodes")
    demos.check_unused()
    collect(cartpole.make_env, demos.path, expert=cartpole.expert, workers=values.get("workers"), **DEMOS)
    print(f"recorded {DEMOS['episodes']} CartPole demos, with the velocities hidden\n", flush=True)
    Trainer(demos.path, run_dir=folder.path, **values).fit()
    result = rollout(
        folder.path,
        cartpole.make_env,
        episodes=_TEST_EPISODES,
        parallel=_TEST_EPISODES,
        workers=values.get("workers"),
    )
    outcome = {name: result[name] for name in ("episodes", "success_rate", "mean_return")}
    write_text(folder / "demo.json", json.dumps(outcome, indent=2) + "\n")
    print(
        f"\nsuccess: {result['success_rate']:.0%} on {_TEST_EPISODES} unseen seeds "
        f"(mean return {result['mean_return']:.0f} of 500)\n\n"
        f"report    {folder / 'report.html'}\n"
        f"twin      {folder / 'twin.keras'}\n"
        f"episodes  {demos.path}\n\n"
        "Try next:"
    )
    for command in _next_commands(shell_word(str(folder.path))):
        print(f"  {command}")


def _next_commands(run_dir: str) -> Iterator[str]:
    """Commands to try after the demo. `make demo` neither activates its environment nor installs LiteRT."""
    activate = Path(sys.prefix, "bin", "activate")
    if not shutil.which("streamtrain") and activate.exists():
        yield f"source {shell_word(str(activate))}"
    yield f"streamtrain evaluate {run_dir}"
    yield (
        f"streamtrain rollout {run_dir} --env CartPole-v1 "
        "--observations 'observation=observation[0],observation[2]'"
    )
    if not find_spec("ai_edge_litert"):
        yield "pip install ai-edge-litert    # for the export below"
    yield f"streamtrain export {run_dir} --format litert --out cartpole-policy"
    yield "streamtrain demo --memory none    # without memory, the policy drops the pole"
    yield "streamtrain fit --episodes-dir YOUR_EPISODES"
