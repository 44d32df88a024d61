"""Show what a dataset holds and what `fit` would use, and list every problem with its episode."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from streamtrain.cli.flags import Parser, add_settings, given_settings
from streamtrain.data.fields import Output
from streamtrain.data.metadata import printable
from streamtrain.errors import listing
from streamtrain.planning.sources import open_source
from streamtrain.runs.display import Display, aligned, labelled
from streamtrain.settings.definitions import Settings, settings_of
from streamtrain.workflows.inspect import inspect_dataset

_MOST_REMARKS = 20  # shown of each kind of problem that leaves its episode usable
_MOST_COLUMNS = 16  # named for each field


def add_flags(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--plots", metavar="DIR", help="write sample frames and plots of the actions to this folder"
    )
    add_settings(parser, settings_of("inspect"))


def run(arguments: argparse.Namespace) -> int:
    settings = Settings.from_values(given_settings(arguments))
    dataset = open_source(settings)
    found = inspect_dataset(dataset, settings, Display(stderr=True))
    if arguments.plots:
        from streamtrain.runs.previews import write_previews

        actions = [Output.parse(text, dataset.spec).field for text in found["fit"].get("outputs", ())]
        actions = actions or [name for name, field in dataset.spec.items() if field.is_numeric][:6]
        written = write_previews(
            dataset, list(found["episode_lengths"]), list(dict.fromkeys(actions)), Path(arguments.plots)
        )
        found["plots"] = list(map(str, written))
    print(json.dumps(found, indent=2) if arguments.json else _text(found))
    return 2 if found["unusable"] else 0


def _text(found: dict[str, Any]) -> str:
    fit, lengths = found["fit"], found["lengths"]
    extent = lengths and (
        f", {found['steps']:,} steps; length {lengths['min']} to {lengths['max']}, "
        f"median {lengths['median']:g}"
    )
    recipe = fit.get("recipe") or {"settings": {}, "reasons": []}
    chosen = fit | recipe["settings"]
    uses = [f"{part}: {' '.join(chosen[part])}" for part in ("inputs", "outputs") if part in fit]
    if "split" in fit:
        uses.append(f"{fit['train']} to train on, {fit['held_out']} for validation; {fit['split']}")
    uses += [*fit.get("notes", ()), *([f"would stop: {fit['error']}"] if "error" in fit else ())]
    idle = (
        f"{found['idle_share']:.0%} of all steps, at the starts. "
        "A policy may learn to wait for ever: `fit --trim-idle` leaves them out."
    )
    rows = {
        "format": found["format"],
        "episodes": f"{found['episodes']}{extent or ''}",
        "rate": f"{found['rate']:g} Hz" if found["rate"] else "unknown; give it with --rate HZ",
        "splits": ", ".join(f"{name} {count}" for name, count in found["splits"].items()),
        "fields": aligned(_field(name, field) for name, field in found["fields"].items()),
        "fit": "\n".join(uses),
        "recipe": "\n".join(recipe["reasons"]),
        "idle": idle if found["idle_share"] else "",
        "remarks": _problems(
            [problem for problem in found["problems"] if not problem["unusable"]], _MOST_REMARKS
        ),
        "unusable": _problems([problem for problem in found["problems"] if problem["unusable"]], None),
        "plots": "\n".join(found.get("plots", ())),
    }
    verdict = "every episode is usable" + (", but fit would stop" if "error" in fit else "")
    if found["unusable"]:
        verdict = (
            f"{len(found['unusable'])} of {found['episodes']} episodes are unusable. "
            "`fit --on-error skip` leaves them out."
        )
    return f"{labelled(rows)}\n\n{verdict}"


def _field(name: str, field: dict[str, Any]) -> tuple[str, str, str, str]:
    extent = "" if field["min"] is None else f"{field['min']:.4g} to {field['max']:.4g}"
    columns, units = field.get("names", []), field.get("units")
    if isinstance(units, list):
        pairs = zip(columns or map(str, range(len(units))), units, strict=True)
        columns = [f"{column} ({unit})" if unit else column for column, unit in pairs]
    elif units:
        extent = f"{extent} {units}".lstrip()
    return printable(name), f"{field['dtype']}{field['shape']}", extent, listing(columns, _MOST_COLUMNS)


def _problems(problems: list[dict[str, Any]], most: int | None) -> str:
    counts: Counter[str] = Counter()
    lines = []
    for problem in problems:
        counts[problem["kind"]] += 1
        if most is None or counts[problem["kind"]] <= most:
            lines.append(": ".join(filter(None, (problem["episode"], problem["kind"], problem["message"]))))
    more = [
        f"{kind}: {count - most} more (--json lists all)"
        for kind, count in counts.items()
        if most and count > most
    ]
    return "\n".join(lines + more)
