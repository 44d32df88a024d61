"""Measure a run's predictions against recorded labels: per head, for each episode and in total."""

import argparse
import json
from pathlib import Path

from streamtrain.cli.flags import (
    SOURCE_SETTINGS,
    STORED_MODEL,
    Parser,
    add_checkpoint_flag,
    add_settings,
    given_settings,
)
from streamtrain.planning.sources import reopened, source_name
from streamtrain.runs.display import Display, aligned
from streamtrain.runs.folder import RunFolder
from streamtrain.workflows.evaluate import assess

_SHOWN_EPISODES = 30
_SPLITS = {"val": "held-out episode(s)", "train": "training episode(s)", "all": "episode(s)"}


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN [flags]"
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "--split",
        choices=_SPLITS,
        help="default: val if the data holds the run's held-out episodes, else all",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="for the table and the plot (default: under RUN/evaluations)"
    )
    add_checkpoint_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    names = [*SOURCE_SETTINGS, "model", "on_error", "batch_size", "window", "workers", "load_timeout"]
    add_settings(parser, names, helps=STORED_MODEL | {"batch_size": "episodes or windows at a time"})


def run(arguments: argparse.Namespace) -> None:
    folder = RunFolder.open(arguments.run)
    dataset, settings = reopened(folder, given_settings(arguments))
    result = assess(folder, dataset, settings, arguments.split, arguments.checkpoint, Display(stderr=True))
    evaluation = result.evaluation
    name = f"{source_name(settings) or 'loader'}-{result.split}"
    name += f"-{arguments.checkpoint}" if arguments.checkpoint else ""
    out = Path(arguments.out) if arguments.out else folder / "evaluations" / name
    evaluation.write(out, result.split)
    if arguments.json:
        print(
            json.dumps(
                {"split": result.split, "total": evaluation.total, "episodes": evaluation.episodes}, indent=2
            )
        )
        return
    shown = [*list(evaluation.episodes.items())[:_SHOWN_EPISODES], ("total", evaluation.total)]
    rows = [[key, *(_number(values.get(column)) for column in evaluation.total)] for key, values in shown]
    print(aligned([["episode", *evaluation.total], *rows]))
    print(
        f"{len(evaluation.episodes)} {_SPLITS[result.split]}: {out / 'evaluation.csv'}, "
        f"{out / 'predictions.png'}"
    )


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
