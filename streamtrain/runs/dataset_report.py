"""The page of `inspect --report`: what a dataset holds, and each problem with its evidence."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from streamtrain.data.health.grouping import Record, heading, remedy
from streamtrain.data.health.kinds import SEVERITIES
from streamtrain.runs.evidence import Evidence
from streamtrain.runs.page import html_figure, html_rows, html_table, html_text, write_page

_MOST_FIGURES, _MOST_ROWS = 10, 500  # for each kind of problem
_BOXES = {"unusable": "verdict failed", "warning": "warning", "remark": "verdict"}
_PLACE = ("episode", "field", "column", "step", "message")


def write_dataset_report(
    path: Path,
    title: str,
    outcome: str,
    summary: Mapping[str, str],
    problems: Sequence[Record],
    evidence: Evidence,
) -> None:
    groups: dict[tuple[str, str], list[Record]] = {}
    for problem in problems:
        groups.setdefault((problem["severity"], problem["kind"]), []).append(problem)
    worst = min((severity for severity, _ in groups), key=SEVERITIES.index, default="remark")
    box = "verdict passed" if worst == "remark" else _BOXES[worst]
    rows = (
        f"<td>{label}</td><td><pre>{html_text(text)}</pre></td>" for label, text in summary.items() if text
    )
    sections = {"Summary": f'<p class="{box}">{html_text(outcome)}</p>{html_rows(rows)}'}
    for (severity, kind), group in groups.items():
        sections[f"{severity.capitalize()}: {kind}"] = _section(group, _BOXES[severity], evidence)
    write_page(path, title, sections)


def _section(group: Sequence[Record], box: str, evidence: Evidence) -> str:
    parts = [f'<p class="{box}">{html_text(heading(group))}<br>{html_text(remedy(group))}</p>']
    for problem in group[:_MOST_FIGURES]:
        episode = "" if problem["episode"] is None else f"<strong>{html_text(problem['episode'])}</strong>: "
        parts.append(f"<p>{episode}{html_text(problem['message'])}</p>")
        if figure := evidence.figure(problem):
            parts.append(html_figure(figure, problem["message"]))
    rest = [{name: it[name] for name in _PLACE} for it in group[_MOST_FIGURES:_MOST_ROWS]]
    parts.append(html_table(rest, lambda _, value: html_text("" if value is None else value)))
    if len(group) > _MOST_ROWS:
        parts.append(f"<p>And {len(group) - _MOST_ROWS:,} more. <code>--json</code> lists all.</p>")
    return "\n".join(parts)
