"""report.html: one self-contained page about a run, made from the other files in its folder."""

import base64
import io
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from streamtrain.errors import listing
from streamtrain.runs import verdict_text as words
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.plots import curves_figure, rollouts_figure
from streamtrain.runs.verdict import Verdict
from streamtrain.storage.atomic import write_text
from streamtrain.storage.tables import read_csv

_COUNTERS = ("update", "epoch", "episodes", "steps", "seconds")
_MOST_ROWS = 50
_MOST_VIDEO_BYTES = 20 << 20
_BEST = {"loss": "lowest validation loss", "success": "highest success", "return": "highest return"}
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; display: block; overflow: auto; max-height: 40rem }
th, td { text-align: left; padding: .15rem 1.2rem .15rem 0; border-bottom: 1px solid #ddd }
img { max-width: 100% }
img[alt="model.png"] { max-height: 90rem }
td { white-space: pre-line; vertical-align: top }
.verdict { margin: 1rem 0; padding: .6rem 1rem; border-left: .4rem solid #888; background: #f3f3f3 }
.verdict p { margin: .3rem 0 }
.passed { border-color: #2a7d3b; background: #edf7ee }
.failed { border-color: #b3261e; background: #fcefee }
.warning { padding: .3rem 1rem; border-left: .4rem solid #c98a00; background: #fff8e6 }
figure { display: inline-block; margin: 0 1rem 1rem 0; width: 18rem; overflow-wrap: anywhere }
video { width: 100%; border: 1px solid #ddd }
meter { width: 20rem }
"""


def write_report(run: RunFolder) -> None:
    record = run.record
    evaluation = read_csv(run / "evaluation.csv")
    rollouts = read_csv(run / "rollouts.csv")
    settings = {name: value for name, value in run.config.items() if value not in (None, [], {})}
    best = [
        {"checkpoint": f"best-{reason}", "kept for the": _BEST[reason], **entry}
        for reason, entry in record.get("best", {}).items()
    ]
    best += [
        {"checkpoint": name, "kept for the": "milestone", "update": update, "value": None}
        for name, update in record.get("milestones", {}).items()
    ]
    verdict = Verdict.read(run.path)
    sections = {
        "Verdict": _verdict(verdict, run) if verdict else "",
        "Error of each column": _columns(verdict) if verdict else "",
        "Predictions and labels": _image_file(run, "predictions.png"),
        "Outcome": _pairs({"status": record["status"], **record["counters"], "twin": record.get("twin")}),
        "Best checkpoints": _table(best),
        "Learning curves": _curves(read_csv(run / "history.csv")),
        "Rollouts during training": _figure(rollouts_figure(rollouts)) + _table(rollouts) if rollouts else "",
        "Rollouts after training": _table(_later_rollouts(run)),
        "Videos": _videos(run, rollouts),
        "Error of the deployed policy, by episode": _episodes(verdict) if verdict else "",
        "Loss and metrics as in training, in total and by episode": _table(
            evaluation[-1:] + evaluation[:-1][:_MOST_ROWS]
        ),
        "Time and memory": _time_split(record.get("seconds", {})) + _curves(read_csv(run / "usage.csv")),
        "Model": _image_file(run, "model.png"),
        "Settings": _pairs(settings),
        "Versions": _pairs(record["versions"]),
    }
    name = escape(run.path.absolute().name)
    body = "\n".join(f"<h2>{heading}</h2>\n{content}" for heading, content in sections.items() if content)
    write_text(
        run / "report.html",
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{name}</title>\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<style>{_STYLE}</style>\n<h1>{name}</h1>\n{body}\n</html>\n",
    )


def _verdict(verdict: Verdict, run: RunFolder) -> str:
    style = {True: "passed", False: "failed", None: "none"}[verdict.passed]
    first = words.headline(verdict)
    advice = f"<p>{_text(verdict.advice)}</p>" if verdict.advice else ""
    warnings = "".join(f'<p class="warning">{_text(warning)}</p>' for warning in verdict.warnings)
    facts = {
        "judged": words.checkpoint_line(verdict, run, _MOST_ROWS) if verdict.columns else "",
        **words.checks(verdict, len(verdict.inputs)),
        "note": " ".join(verdict.notes),
    }
    box = f"<p><strong>{_text(first[0].upper() + first[1:])}</strong></p>{advice}"
    table = _pairs({label: text for label, text in facts.items() if text})
    return f'<div class="verdict {style}">{box}</div>{warnings}{table}'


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
    ) + _table([{heading: row[heading] for heading in used} for row in rows], _text_cell)


def _episodes(verdict: Verdict) -> str:
    rows = [
        {"episode": key, **{f"{name} error": words.number(error) for name, error in errors.items()}}
        for key, errors in verdict.episodes.items()
    ]
    return _table(rows, _text_cell)


def _text_cell(column: str, value: Any) -> str:
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    return escape(" ".join(map(str, value)) if isinstance(value, list) else str(value))


def _cell(column: str, value: Any) -> str:
    """Format a cell. Decimal numbers are rounded, but names that look like them are not."""
    try:
        is_fraction = column not in ("episode", "env") and "." in str(value)
        return f"{float(value):.4g}" if is_fraction else _text("" if value is None else value)
    except ValueError:
        return _text(value)


def _lines(rows: Iterable[str]) -> str:
    return "<table>" + "\n".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _table(rows: Sequence[Mapping[str, Any]], cell: Callable[[str, Any], str] = _cell) -> str:
    if not rows:
        return ""
    header = "".join(f"<th>{_text(column)}</th>" for column in rows[0])
    return _lines([header, *("".join(f"<td>{cell(*pair)}</td>" for pair in row.items()) for row in rows)])


def _pairs(values: Mapping[str, Any]) -> str:
    return _lines(
        f"<td>{_text(name)}</td><td>{_text(value)}</td>"
        for name, value in values.items()
        if value is not None
    )


def _time_split(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values()) or 1
    return _lines(
        f"<td>{_text(name)}</td><td>{spent:.1f} s</td><td>{spent / total:.0%}</td><td><meter "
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
    caption = f"<figcaption>{_text(f'{file.parent.name}: {file.stem}')}</figcaption>"
    return f'<figure><video controls loop muted src="{source}"></video>{caption}</figure>'


def _image(data: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(data).decode()}">'


def _image_file(run: RunFolder, name: str) -> str:
    return _image((run / name).read_bytes(), name) if (run / name).exists() else ""


def _figure(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer)
    return _image(buffer.getvalue(), "curves")


def _curves(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    left_out = {*_COUNTERS, *(f"val_{name}" for name in rows[0])}
    return _figure(
        curves_figure(
            rows,
            [
                name
                for name in rows[0]
                if name not in left_out and any(row[name] or row.get(f"val_{name}") for row in rows)
            ],
        )
    )
