"""Record episodes of an expert, a trained policy, a mixture of the two, or random actions."""

import argparse
import json

from streamtrain.cli.flags import (
    STORED_MODEL,
    Parser,
    add_checkpoint_flag,
    add_settings,
    given_settings,
    results_alone_on_stdout,
)
from streamtrain.errors import shell_word, warn
from streamtrain.settings.definitions import settings_of
from streamtrain.workflows.collect import NAMES, CollectOptions, collect


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s --env ID --out DIR --episodes N [--expert FILE.py:NAME] [--policy RUN] [flags]"
    parser.add_argument(
        "--out", metavar="DIR", required=True, help="the folder for the episodes: a new one, or one to add to"
    )
    parser.add_argument(
        "--expert", metavar="FILE.py:NAME", help="the expert: a function from an observation to an action"
    )
    parser.add_argument(
        "--policy", metavar="RUN", help="a trained policy to act with: a run folder or an export"
    )
    add_checkpoint_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_settings(parser, kind=CollectOptions)
    add_settings(
        parser,
        settings_of("collect"),
        helps=STORED_MODEL | {"env": "the environment to act in: a Gymnasium id or FILE.py:FUNCTION"},
    )


def run(arguments: argparse.Namespace) -> None:
    actors = {name: getattr(arguments, name) for name in ("expert", "policy", "checkpoint")}
    given = {"env": None} | given_settings(arguments, NAMES)
    with results_alone_on_stdout():
        result = collect(out=arguments.out, quiet=False, **actors, **given)
    if arguments.json:
        print(json.dumps(result, indent=2))
        return
    success = "" if result["success_rate"] is None else f", success {result['success_rate']:.0%}"
    broken = f", {result['errors']} ended by simulator errors" if result["errors"] else ""
    if not (arguments.expert or arguments.policy):
        warn("the actions are random, since there is neither an --expert nor a --policy")
    print(
        f"wrote {result['episodes']} episodes ({result['steps']:,} steps) of {result['played']} played: "
        f"return {result['mean_return']:.4g}{success}{broken}\n"
        f"Train on them with: streamtrain fit --episodes-dir {shell_word(arguments.out)}"
    )
