"""report.html: one self-contained page about a run, made from the other files in its folder."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from streamtrain.data.health.grouping import grouped
from streamtrain.data.health.kinds import SEVERITIES
from streamtrain.errors import listing
from streamtrain.runs import verdict_text as words
from streamtrain.runs.display import columns_text, kind_text
from streamtrain.runs.folder import PROBLEMS, RunFolder
from streamtrain.runs.page import (
    html_figure,
    html_image,
    html_pairs,
    html_rows,
    html_table,
    html_text,
    write_page,
)
from streamtrain.runs.plots import curves_figure, rollouts_figure
from streamtrain.runs.verdict import Verdict
from streamtrain.storage.tables import read_csv

_COUNTERS = ("update", "epoch", "episodes", "steps", "seconds")
_MOST_ROWS = 50
_MOST_VIDEO_BYTES = 20 << 20
_BEST = {"loss": "lowest validation loss", "success": "highest success", "return": "highest return"}


def write_report(run: RunFolder) -> None:
    record = run.record
    evaluation = read_csv(run / "evaluation.csv")
    rollouts = read_csv(run / "rollouts.csv")
    settings = {name: value for name, value in run.config.items() if value not in (None, [], {})}
    best = [
        {"checkpoint": f"best-{reason}", "kept for the": _BEST[reason.partition("@")[0]], **entry}
        for reason, entry in record.get("best", {}).items()
    ]
    best += [
        {"checkpoint": name, "kept for the": "milestone", "update": update, "value": None}
        for name, update in record.get("milestones", {}).items()
    ]
    verdict = Verdict.read(run.path)
    sections = {
        "Verdict": _verdict(verdict, run) if verdict else "",
        "Problems in the data": _problems(run),
        "Tasks, worst first": _tasks(verdict, run) if verdict else "",
        "Error of each column": _columns(verdict) if verdict else "",
        "Predictions and labels": _image_file(run, "predictions.png"),
        "Outcome": html_pairs({"status": record["status"], **record["counters"], "twin": record.get("twin")}),
        "Inputs and outputs": _ports(record.get("signature", {})),
        "Best checkpoints": html_table(best),
        "Learning curves": _curves(read_csv(run / "history.csv")),
        "Rollouts during training": html_figure(rollouts_figure(rollouts)) + html_table(rollouts)
        if rollouts
        else "",
        "Rollouts after training": html_table(_later_rollouts(run)),
        "Videos": _videos(run, rollouts),
        "Error of the deployed policy, by episode": _episodes(verdict) if verdict else "",
        "Loss and metrics as in training, in total and by episode": html_table(
            evaluation[-1:] + evaluation[:-1][:_MOST_ROWS]
        ),
        "Time and memory": _time_split(record.get("seconds", {})) + _curves(read_csv(run / "usage.csv")),
        "Model": _image_file(run, "model.png"),
        "Settings": html_pairs(settings),
        "Versions": html_pairs(record["versions"]),
    }
    write_page(run / "report.html", run.path.absolute().name, sections)


def _verdict(verdict: Verdict, run: RunFolder) -> str:
    style = {True: "passed", False: "failed", None: "none"}[verdict.passed]
    first = words.headline(verdict)
    advice = f"<p>{html_text(verdict.advice)}</p>" if verdict.advice else ""
    warnings = "".join(f'<p class="warning">{html_text(warning)}</p>' for warning in verdict.warnings)
    facts = {
        "judged": words.checkpoint_line(verdict, run, _MOST_ROWS) if verdict.columns else "",
        **words.checks(verdict, len(verdict.inputs)),
        "note": " ".join(verdict.notes),
    }
    box = f"<p><strong>{html_text(first[0].upper() + first[1:])}</strong></p>{advice}"
    table = html_pairs({label: text for label, text in facts.items() if text})
    return f'<div class="verdict {style}">{box}</div>{warnings}{table}'


def _problems(run: RunFolder) -> str:
    records = json.loads((run / PROBLEMS).read_bytes()) if (run / PROBLEMS).exists() else []
    return html_rows(
        f"<td>{severity}</td><td>{html_text(text)}</td>"
        for severity in SEVERITIES
        for text in grouped(records, severity, f"{PROBLEMS} lists all")
    ) * bool(records)


def _ports(signature: Mapping[str, Any]) -> str:
    rows = [
        {
            "": side[:-1],
            "name": port["name"],
            "shape": kind_text(port),
            "columns": columns_text(port),
        }
        for side in ("inputs", "outputs")
        for port in signature.get(side, ())
    ]
    rate = f"<p>The policy takes {signature['rate']:g} steps a second.</p>" if signature.get("rate") else ""
    return rate + html_table(rows, _text_cell)


def _columns(verdict: Verdict) -> str:
    def jump(policy: float, demos: float) -> str:
        return "" if math.isnan(policy) else f"{words.number(policy)} ({words.number(demos)})"

    rows = [
        {
            "column": it.name,
            "unit": "wrong steps" if it.discrete else it.unit,
            "policy": words.amount(it.error, it),
            "mean action": words.amount(it.mean, it),
            "holding": words.amount(it.hold, it),
            "linear regression": words.amount(it.linear, it),
            "agreement": "" if math.isnan(it.agreement) else f"{it.agreement:.2f}",
            "first jump (demos)": jump(it.first_jump, it.demo_first_jump),
            "border jump (demos)": jump(it.border_jump, it.demo_border_jump),
            "outside the range": "" if math.isnan(it.outside_range) else f"{it.outside_range:.1%}",
        }
        for it in verdict.columns
    ]
    if not rows:
        return ""
    used = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    periods = listing(dict.fromkeys(f"{figures['plans_every']:g}" for figures in verdict.outputs.values()))
    return (
        f"<p>Mean absolute errors of the deployed policy, and of three baselines that also plan every "
        f"{periods} step(s). An agreement of 0 is chance, and 1 is perfect.</p>"
    ) + html_table([{heading: row[heading] for heading in used} for row in rows], _text_cell)


def _tasks(verdict: Verdict, run: RunFolder) -> str:
    replayed = [
        {"task": it.task, "episodes replayed": it.episodes, "agreement": words.number(it.agreement, 2)}
        for it in verdict.tasks
    ]
    losses = read_csv(run / "tasks.csv")[:_MOST_ROWS]
    return html_table(replayed, _text_cell) + html_table(losses, _text_cell)


def _episodes(verdict: Verdict) -> str:
    rows = [
        {"episode": key, **{f"{name} error": words.number(error) for name, error in errors.items()}}
        for key, errors in verdict.episodes.items()
    ]
    return html_table(rows, _text_cell)


def _text_cell(column: str, value: Any) -> str:
    return html_text(value)


def _time_split(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values()) or 1
    return html_rows(
        f"<td>{html_text(name)}</td><td>{spent:.1f} s</td><td>{spent / total:.0%}</td><td><meter "
        f'value="{spent / total:.3f}"></meter></td>'
        for name, spent in sorted(seconds.items(), key=lambda pair: -pair[1])
    )


def _later_rollouts(run: RunFolder) -> list[dict[str, Any]]:
    return [
        {
            "folder": file.parent.name,
            **{name: result[name] for name in ("env", "episodes", "success_rate")},
            "95% interval": "{:.0%} to {:.0%}".format(*result["success_interval"])
            if result["success_interval"]
            else None,
            **{name: result[name] for name in ("mean_return", "mean_length", "errors", "crashes")},
        }
        for file in sorted(run.path.glob("rollouts/*/results.json"))
        for result in json.loads(file.read_bytes())["environments"].values()
    ]


def _videos(run: RunFolder, rollouts: Sequence[Mapping[str, str]]) -> str:
    """Embed videos up to a size limit: those made after training, then the last and first made during it."""
    folders = sorted(file.parent for file in run.path.glob("rollouts/*/results.json"))
    folders += [run / "rollouts" / f"update-{row['update']}" for row in (*rollouts[-1:], *rollouts[:1])]
    shown, room = [], _MOST_VIDEO_BYTES
    for file in (file for folder in dict.fromkeys(folders) for file in sorted(folder.glob("[!.]*.mp4"))):
        if file.stat().st_size <= room:
            room -= file.stat().st_size
            shown.append(_video(file))
    return "\n".join(shown)


def _video(file: Path) -> str:
    source = f"data:video/mp4;base64,{base64.b64encode(file.read_bytes()).decode()}"
    caption = f"<figcaption>{html_text(f'{file.parent.name}: {file.stem}')}</figcaption>"
    return f'<figure><video controls loop muted src="{source}"></video>{caption}</figure>'


def _image_file(run: RunFolder, name: str) -> str:
    return html_image((run / name).read_bytes(), name) if (run / name).exists() else ""


def _curves(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    left_out = {*_COUNTERS, *(f"val_{name}" for name in rows[0])}
    return html_figure(
        curves_figure(
            rows,
            [
                name
                for name in rows[0]
                if name not in left_out and any(row[name] or row.get(f"val_{name}") for row in rows)
            ],
        )
    )
