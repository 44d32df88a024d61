"""Show the settings in which runs differ, and their verdicts on the episodes that none of them trained on."""

import argparse
import json
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from streamtrain.cli.flags import Parser, add_checkpoint_flag, add_settings, given_settings
from streamtrain.errors import printable
from streamtrain.runs.display import Display, aligned
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.verdict import BASELINES, Verdict
from streamtrain.runs.verdict_text import CAVEAT, WIDTH, number, outcome, shortened, worst_jump
from streamtrain.settings.options import flag
from streamtrain.workflows.compare import Comparison, compare_runs

# The settings that say where the episodes are and how to load them. Each run keeps its own others.
_SETTINGS = ("episodes_dir", "format", "format_options", "loader", "on_error", "workers", "load_timeout")
_LONGEST_VALUE = 30


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN [RUN ...] [flags]"
    parser.add_argument("runs", metavar="RUN", nargs="+", help="the run folders to compare")
    add_checkpoint_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_settings(parser, _SETTINGS, defaults=dict.fromkeys(_SETTINGS, "as in the run"))


def run(arguments: argparse.Namespace) -> None:
    folders = [RunFolder.open(path) for path in arguments.runs]
    result = compare_runs(folders, given_settings(arguments), arguments.checkpoint, Display(stderr=True))
    if arguments.json:
        print(json.dumps(_as_json(arguments.runs, result), indent=2))
        return
    names = [folder.path.absolute().name for folder in folders]
    names = names if len(set(names)) == len(names) else arguments.runs
    rows = [["", *map(shortened, names)]]
    rows += [[flag(name), *map(_setting, values)] for name, values in result.settings.items()]
    rows += [[""] * len(rows[0]), *_figures(result.verdicts)] if result.verdicts else []
    print(aligned(rows), end="\n\n")
    for line in _remarks(names, result):
        print(textwrap.fill(printable(line), WIDTH, subsequent_indent="  ", break_on_hyphens=False))


def _as_json(paths: Sequence[str], result: Comparison) -> dict[str, Any]:
    runs = [
        {
            "run": path,
            "settings": {name: values[place] for name, values in result.settings.items()},
            "verdict": result.verdicts[place].to_json() if result.verdicts else None,
        }
        for place, path in enumerate(paths)
    ]
    return {"runs": runs, "episodes": result.episodes, "advice": result.advice}


def _setting(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    text = (
        " ".join(map(str, value)) if isinstance(value, list | tuple) else "" if value is None else str(value)
    )
    return shortened(text, _LONGEST_VALUE) or "-"


def _figures(verdicts: Sequence[Verdict]) -> list[list[str]]:
    """A row for each figure that any run has."""
    columns = [dict(_figures_of(verdict)) for verdict in verdicts]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label[-1], *(column.get(label, "-") for column in columns)] for label in labels]
    return [row for row in rows if set(row[1:]) != {"-"}]


def _figures_of(verdict: Verdict) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each figure's text, with a key that ends in its label."""
    yield ("verdict",), outcome(verdict.passed)
    if not verdict.columns:
        return
    yield ("update",), str(verdict.update)
    yield ("agreement",), "-" if math.isnan(verdict.agreement) else f"{verdict.agreement:.2f}"
    for name, figures in verdict.outputs.items():
        yield (name, f"{shortened(name)} error"), number(figures["error"])
        for baseline in BASELINES:
            yield (name, f"  {baseline}"), number(figures[baseline])
    for label, figure in (("first jump", "first_jump"), ("border jump", "border_jump")):
        if worst := worst_jump(verdict.columns, figure):
            policy, demos = getattr(worst, figure), getattr(worst, f"demo_{figure}")
            yield (f"{label} (demos)",), f"{number(policy)} ({number(demos)})"
    yield ("outside the range",), "-" if math.isnan(verdict.outside_range) else f"{verdict.outside_range:.1%}"
    for name, it in verdict.inputs.items():
        yield (name, f"{shortened(name)} shuffled"), f"{number(it.error_ratio, 2)}x"


def _remarks(names: Sequence[str], result: Comparison) -> Iterator[str]:
    if not result.settings:
        yield "The settings are the same."
    if result.verdicts:
        yield f"Judged on {len(result.episodes)} episode(s) that no run trained on. {CAVEAT}"
        periods = {tuple(sorted({it["plans_every"] for it in v.outputs.values()})) for v in result.verdicts}
        if len(periods - {()}) > 1:
            yield "The runs plan at different rates. Read each error beside its own baselines."
    for name, verdict in zip(names, result.verdicts, strict=False):
        for text in (*verdict.reasons, *verdict.warnings, *verdict.notes):
            yield f"{name}: {text}"
    if result.advice:
        yield result.advice
