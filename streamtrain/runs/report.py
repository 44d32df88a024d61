"""report.html: one self-contained page about a run, made from the other files in its folder."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from streamtrain.runs.files import publish_text, read_csv
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.plots import curves_figure

_COUNTERS = ("update", "epoch", "episodes", "steps", "seconds")
_MOST_ROWS = 50
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: .15rem 1.2rem .15rem 0; border-bottom: 1px solid #ddd }
img { max-width: 100% }
"""


def write_report(run: RunFolder) -> None:
    record = run.record
    evaluation = read_csv(run / "evaluation.csv")
    results = evaluation[-1:] + evaluation[:-1][:_MOST_ROWS]
    settings = {name: value for name, value in record["settings"].items() if value not in (None, [], {})}
    sections = {
        "Outcome": _pairs({"status": record["status"], **record["counters"], "twin": record.get("twin")}),
        "Learning curves": _curves(read_csv(run / "history.csv")),
        "Results, in total and by episode": _table(list(results[0]), (row.values() for row in results))
        if results
        else "",
        "Predictions and labels": _picture_file(run, "predictions.png"),
        "Time and memory": _curves(read_csv(run / "usage.csv")),
        "Model": _picture_file(run, "model.png"),
        "Settings": _pairs(settings),
        "Versions": _pairs(record["versions"]),
    }
    name = escape(run.path.absolute().name)
    body = "\n".join(f"<h2>{heading}</h2>\n{content}" for heading, content in sections.items() if content)
    publish_text(
        run / "report.html",
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{name}</title>\n'
        f"<style>{_STYLE}</style>\n<h1>{name}</h1>\n{body}\n</html>\n",
    )


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    return escape(" ".join(map(str, value)) if isinstance(value, list) else str(value))


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = ["".join(f"<th>{_text(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows]
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines if line) + "</table>"


def _pairs(values: Mapping[str, Any]) -> str:
    return _table([], (pair for pair in values.items() if pair[1] is not None))


def _picture(data: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(data).decode()}">'


def _picture_file(run: RunFolder, name: str) -> str:
    return _picture((run / name).read_bytes(), name) if (run / name).exists() else ""


def _curves(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    held_out = {f"val_{name}" for name in rows[0]}
    buffer = io.BytesIO()
    curves_figure(rows, [name for name in rows[0] if name not in _COUNTERS and name not in held_out]).savefig(
        buffer
    )
    return _picture(buffer.getvalue(), "curves")
