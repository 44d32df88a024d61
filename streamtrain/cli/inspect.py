"""Show what a dataset holds and what `fit` would use, and list every problem with its episode."""

import argparse
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamtrain.cli.flags import Parser, add_settings, given_settings
from streamtrain.data.fields import Output
from streamtrain.data.health.grouping import grouped
from streamtrain.data.health.kinds import SEVERITIES
from streamtrain.errors import StreamtrainError, StreamtrainWarning, printable
from streamtrain.planning.fields import left_out_text
from streamtrain.planning.sources import open_source
from streamtrain.runs.display import Display, aligned, columns_text, labelled, task_text
from streamtrain.settings.definitions import Settings, settings_of
from streamtrain.workflows.inspect import inspect_dataset

_SHOWN_TASKS = 20


def add_flags(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--plots", metavar="DIR", help="write sample frames and plots of the actions to this folder"
    )
    parser.add_argument(
        "--report", metavar="FILE.html", help="write a page that shows each problem with its evidence"
    )
    parser.add_argument("--strict", action="store_true", help="exit with status 2 on any warning")
    add_settings(parser, settings_of("inspect"))


def run(arguments: argparse.Namespace) -> int:
    settings = Settings.from_values(given_settings(arguments))
    report = Path(arguments.report or "").expanduser()
    if arguments.report and report.suffix.lower() not in (".html", ".htm"):  # so that no data is overwritten
        raise StreamtrainError(f"--report needs the name of an HTML file, such as report.html, not {report}")
    with _noting_warnings() as warned:
        dataset = open_source(settings)
        found = inspect_dataset(dataset, settings, Display(stderr=True))
    fit = found["fit"]
    actions = list(dict.fromkeys(Output.parse(text, dataset.spec).field for text in fit.get("outputs", ())))
    if arguments.plots:
        from streamtrain.runs.previews import write_previews

        shown = actions or [name for name, field in dataset.spec.items() if field.is_numeric][:6]
        written = write_previews(dataset, list(found["episode_lengths"]), shown, Path(arguments.plots))
        found["plots"] = list(map(str, written))
    if arguments.report:
        from streamtrain.runs.dataset_report import write_dataset_report
        from streamtrain.runs.evidence import Evidence

        evidence = Evidence(dataset, found["episode_lengths"], fit.get("inputs", list(dataset.spec)), actions)
        title = " ".join(settings.episodes_dir) or str(settings.loader)
        write_dataset_report(report, title, _outcome(found), _summary(found), found["problems"], evidence)
        found["report"] = str(report)
    print(json.dumps(found, indent=2) if arguments.json else _text(found))
    failing = ("unusable", "warning") if arguments.strict else ("unusable",)
    is_failure = any(it["severity"] in failing for it in found["problems"]) or (arguments.strict and warned)
    return 2 if found["unusable"] or is_failure else 0


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Collect the warnings that are printed, such as those of files that are left out."""
    noted: list[str] = []
    show = warnings.showwarning

    def note(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        noted.extend([str(message)] * issubclass(category, StreamtrainWarning))
        show(message, category, *place, **more)

    with warnings.catch_warnings():
        warnings.showwarning = note
        yield noted


def _text(found: dict[str, Any]) -> str:
    problems = {
        label: "\n".join(grouped(found["problems"], severity, "--json lists all"))
        for label, severity in zip(("unusable", "warnings", "remarks"), SEVERITIES, strict=True)
    }
    command = f"\n\nto train:\n  {found['command']}" if found.get("command") else ""
    files = {"plots": "\n".join(found.get("plots", ())), "report": found.get("report", "")}
    return f"{labelled(_summary(found) | problems | files)}\n\n{_outcome(found)}{command}"


def _summary(found: dict[str, Any]) -> dict[str, str]:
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
    is_mixed = any(problem["kind"] == "mixed rates" for problem in found["problems"])
    no_rate = "differs between the episodes" if is_mixed else "unknown; give it with --rate HZ"
    return {
        "format": found["format"],
        "episodes": f"{found['episodes']}{extent or ''}",
        "rate": f"{found['rate']:g} Hz" if found["rate"] else no_rate,
        "splits": ", ".join(f"{printable(name)} {count}" for name, count in found["splits"].items()),
        "topics": aligned(map(_topic, topics := found.get("topics", ())))
        + "\n(as counted in one of the bags)" * (bool(topics) and found["episodes"] > 1),
        "fields": aligned(_field(name, field) for name, field in found["fields"].items()),
        "tasks": _tasks(found),
        "fit": "\n".join(map(printable, uses)),
        "left out": left_out_text(fit.get("left_out_reasons", {})),
        "recipe": "\n".join(recipe["reasons"]),
        "idle": f"{found['idle_share']:.0%} of all steps, at the starts" if found["idle_share"] else "",
    }


def _topic(topic: dict[str, Any]) -> tuple[str, ...]:
    use = "" if topic["read"] else "not read; see topics=" if topic["known_type"] else "unknown type"
    return (
        printable(topic["topic"]),
        topic["type"],
        f"{topic['messages']:,} messages",
        f"{topic['rate']:.3g} Hz",
        use,
    )


def _tasks(found: dict[str, Any]) -> str:
    if not (tasks := found["tasks"]):
        return ""
    rows = (
        (f"{it['episodes']:,} episode(s)", f"{it['steps']:,} steps", task_text(it["task"]))
        for it in tasks[:_SHOWN_TASKS]
    )
    rest = f"\nand {len(tasks) - _SHOWN_TASKS:,} more; --json lists all" * (len(tasks) > _SHOWN_TASKS)
    return f"{len(tasks):,} in {printable(found['instruction'])}\n{aligned(rows)}{rest}"


def _outcome(found: dict[str, Any]) -> str:
    if found["unusable"]:
        return (
            f"{len(found['unusable'])} of {found['episodes']} episodes are unusable. "
            "`fit --on-error skip` leaves them out."
        )
    counts = Counter(problem["severity"] for problem in found["problems"])
    warned = f", with {counts['warning']:,} warning(s)" * bool(counts["warning"])
    return f"every episode is usable{warned}" + ", but fit would stop" * ("error" in found["fit"])


def _field(name: str, field: dict[str, Any]) -> tuple[str, str, str, str]:
    extent, units = (
        "" if field["min"] is None else f"{field['min']:.4g} to {field['max']:.4g}",
        field.get("units", ""),
    )
    if isinstance(units, str):  # one unit follows the range
        extent, field = f"{extent} {units}".strip(), field | {"units": ""}
    return name, f"{field['dtype']}{field['shape']}", extent, columns_text(field)
