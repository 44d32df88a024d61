"""Replay a run's policy on recorded episodes, compare it with the labels, and give a verdict."""

import argparse
import json
from pathlib import Path

from streamtrain.cli.flags import (
    STORED_MODEL,
    Parser,
    add_checkpoint_flag,
    add_settings,
    given_settings,
)
from streamtrain.errors import printable
from streamtrain.planning.sources import open_run_episodes, source_name
from streamtrain.runs.display import Display, aligned, task_text
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.verdict_text import summary
from streamtrain.settings.definitions import settings_of
from streamtrain.storage.cache_home import digest
from streamtrain.workflows.evaluate import Subset, evaluate_run

_SHOWN_EPISODES = 30
_SUBSET_HELPS = {
    "select": "evaluate only these episodes, given by key or number",
    "max_episodes": "evaluate at most N episodes, chosen at random but the same each time",
}
_SPLITS = {"val": "validation episode(s)", "train": "training episode(s)", "all": "episode(s)"}


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN [flags]"
    parser.add_argument("run", metavar="RUN", help="the run folder to evaluate")
    parser.add_argument(
        "--split",
        choices=_SPLITS,
        help="which episodes to use (default: val if the data has the run's validation episodes, else all)",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="the folder for the table and the plot (default: under RUN/evaluations)"
    )
    add_checkpoint_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    names = settings_of("evaluate")
    defaults = {name: "as in the run" for name in names if name not in _SUBSET_HELPS}
    add_settings(parser, names, helps=STORED_MODEL | _SUBSET_HELPS, defaults=defaults)


def run(arguments: argparse.Namespace) -> None:
    folder = RunFolder.open(arguments.run)
    dataset, settings = open_run_episodes(folder, given := given_settings(arguments))
    subset = Subset(**{name: getattr(settings, name) for name in _SUBSET_HELPS if name in given})
    result = evaluate_run(
        folder, dataset, settings, arguments.split, arguments.checkpoint, Display(stderr=True), subset
    )
    evaluation, verdict = result.evaluation, result.judgement.verdict
    name = f"{source_name(settings) or 'loader'}-{result.split}"
    name += f"-{arguments.checkpoint}" if arguments.checkpoint else ""
    name += f"-{digest(subset)[:6]}" * (subset != Subset())
    out = Path(arguments.out) if arguments.out else folder / "evaluations" / name
    evaluation.write(out, result.split, result.judgement)
    if arguments.json:
        results = {"split": result.split, "total": evaluation.total, "episodes": evaluation.episodes}
        print(json.dumps(results | {"tasks": evaluation.tasks, "verdict": verdict.to_json()}, indent=2))
        return
    print("The loss and metrics as in training, over whole chunks and within windows:")
    shown = [*list(evaluation.episodes.items())[:_SHOWN_EPISODES], ("total", evaluation.total)]
    rows = [
        [printable(key), *(_number(values.get(column)) for column in evaluation.total)]
        for key, values in shown
    ]
    print(aligned([["episode", *evaluation.total], *rows]))
    if evaluation.tasks:
        columns = ["episodes", *evaluation.total]
        rows = [
            [task_text(task), *(_number(values.get(column)) for column in columns)]
            for task, values in list(evaluation.tasks.items())[:_SHOWN_EPISODES]
        ]
        print(f"\n{aligned([['task, worst first', *columns], *rows])}\n")
    print(
        f"{len(evaluation.episodes)} {_SPLITS[result.split]}: {out / 'evaluation.csv'}, "
        f"{out / 'predictions.png'}"
    )
    print(f"\n{summary(verdict, folder)}")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
