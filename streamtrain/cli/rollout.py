"""Run a policy in Gymnasium environments, and report success, return and length with 95% intervals.

In the environments that a run was trained with, its stored settings replace the defaults below.
"""

import argparse
import itertools
import json
import os
from pathlib import Path

from streamtrain.cli.flags import (
    STORED_MODEL,
    Parser,
    add_checkpoint_flag,
    add_settings,
    given_settings,
    results_alone_on_stdout,
)
from streamtrain.envs.results import format_result, format_tasks
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.report import write_report
from streamtrain.settings.definitions import settings_of
from streamtrain.storage.atomic import write_text
from streamtrain.workflows.rollout import DEFAULT_EPISODES, DEFAULT_SEED, rollout

_SHOWN_TASKS = 20


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN --env ID [flags]"
    parser.add_argument("run", metavar="RUN", help="the policy: a run folder or an export")
    parser.add_argument(
        "--episodes",
        metavar="N",
        type=int,
        default=DEFAULT_EPISODES,
        help="number of episodes in each environment (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        dest="first_seed",
        metavar="N",
        type=int,
        default=DEFAULT_SEED,
        help="seed of the first episode (default: %(default)s)",
    )
    add_checkpoint_flag(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="the folder for the results and videos (default: under RUN/rollouts)"
    )
    parser.add_argument(
        "--save-episodes", metavar="DIR", help="save the episodes in this folder, as files that fit reads"
    )
    parser.add_argument("--render", action="store_true", help="show the episodes as they run")
    parser.add_argument(
        "--latency",
        metavar="MS",
        type=float,
        help="simulate plans that take this long, rounded up to whole steps",
    )
    parser.add_argument(
        "--overlap",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="with --latency, move on while a plan is made, instead of waiting for it (default: overlap)",
    )
    parser.add_argument(
        "--rate", metavar="HZ", type=float, help="steps per second, for --latency (default: the policy's)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_settings(parser, settings_of("rollout"), helps=STORED_MODEL)


def run(arguments: argparse.Namespace) -> None:
    folder = RunFolder(arguments.run)
    own = folder.has_run and os.access(folder.path, os.W_OK)
    name = arguments.checkpoint or ("final" if own and RunFolder.open(folder.path).has_ended else "last")
    places = (folder / "rollouts" / f"{name}-{number}" for number in itertools.count(1))
    out = next(place for place in places if not place.exists()) if own else None
    if arguments.out:
        out = Path(arguments.out).expanduser()
        RunFolder(out).check_unused("--out")
    with results_alone_on_stdout():
        result = rollout(
            arguments.run,
            episodes=arguments.episodes,
            seed=arguments.first_seed,
            checkpoint=arguments.checkpoint,
            out=out,
            save_episodes=arguments.save_episodes,
            render=arguments.render,
            latency=arguments.latency,
            overlap=arguments.overlap,
            rate=arguments.rate,
            quiet=False,
            **given_settings(arguments, settings_of("rollout")),
        )
    text = json.dumps(result, indent=2)
    print(
        text if arguments.json else "\n".join(map(format_result, result["environments"].values())), flush=True
    )
    if not arguments.json and (tasks := format_tasks(result["environments"].values(), _SHOWN_TASKS)):
        print(tasks)
    if result["success_rate"] is None and not arguments.json:
        print("The environment does not say what success is. Give a rule, such as --success 'return>=100'.")
    if out:
        write_text(out / "results.json", text + "\n")
        if own and (folder := RunFolder.open(folder.path)).has_ended:
            write_report(folder)
        if not arguments.json:
            print(f"results: {out}")
