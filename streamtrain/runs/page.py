"""The parts of a self-contained HTML page. Users' text is escaped, and the page can load nothing."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from streamtrain.errors import printable_lines
from streamtrain.storage.atomic import write_text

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
pre { margin: 0; font-size: 13px; white-space: pre-wrap }
meter { width: 20rem }
"""


def write_page(path: Path, title: str, sections: Mapping[str, str]) -> None:
    """Write the sections that have any content, each under its heading."""
    body = "\n".join(
        f"<h2>{html_text(heading)}</h2>\n{content}" for heading, content in sections.items() if content
    )
    write_text(
        path,
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{html_text(title)}</title>\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<style>{_STYLE}</style>\n<h1>{html_text(title)}</h1>\n{body}\n</html>\n",
    )


def html_text(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    return escape(printable_lines(" ".join(map(str, value)) if isinstance(value, list) else str(value)))


def _cell(column: str, value: Any) -> str:
    """Format a cell. Decimal numbers are rounded, but names that look like them are not."""
    try:
        is_fraction = column not in ("episode", "env") and "." in str(value)
        return f"{float(value):.4g}" if is_fraction else html_text("" if value is None else value)
    except ValueError:
        return html_text(value)


def html_rows(rows: Iterable[str]) -> str:
    return "<table>" + "\n".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def html_table(rows: Sequence[Mapping[str, Any]], cell: Callable[[str, Any], str] = _cell) -> str:
    if not rows:
        return ""
    header = "".join(f"<th>{html_text(column)}</th>" for column in rows[0])
    return html_rows([header, *("".join(f"<td>{cell(*pair)}</td>" for pair in row.items()) for row in rows)])


def html_pairs(values: Mapping[str, Any]) -> str:
    return html_rows(
        f"<td>{html_text(name)}</td><td>{html_text(value)}</td>"
        for name, value in values.items()
        if value is not None
    )


def html_image(data: bytes, description: str) -> str:
    return (
        f'<img alt="{html_text(description)}" src="data:image/png;base64,{base64.b64encode(data).decode()}">'
    )


def html_figure(figure: Figure, description: str = "curves") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer)
    return html_image(buffer.getvalue(), description)
