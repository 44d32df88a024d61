"""The CSV tables of a run folder.

A spreadsheet would run a cell such as `=1+1` as a formula, so such text is stored behind an apostrophe.
"""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from streamtrain.storage.atomic import flush, write_text, writing
from streamtrain.storage.faults import retried

_FORMULA = re.compile(r"'*(\s*[-+=@]|[\t\r])")  # with apostrophes, so that adding one can be undone
_NUMBER = re.compile(r"-(inf|[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?)")
_LONE_RETURN = re.compile(r"\r(?!\n)")
_STAND_IN = "\udc0d"  # decoding never gives this character


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], header: bool = True) -> str:
    lines = [_line(columns)] if header else []
    return "".join(lines + [_line(row.get(name) for name in columns) for row in rows])


def _line(cells: Iterable[Any]) -> str:
    text = io.StringIO()
    # With its own line ending, the writer quotes carriage returns too.
    csv.writer(text).writerow(f"'{cell}" if _is_formula(cell) else cell for cell in cells)
    return text.getvalue().removesuffix("\r\n") + "\n"


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)


@retried
def read_csv(path: Path) -> list[dict[str, str]]:
    """Read the complete rows of a CSV file. A missing file has no rows."""
    if not path.exists():
        return []
    text = path.read_bytes().decode("utf-8", "surrogateescape")
    text = _LONE_RETURN.sub(_STAND_IN, text[: text.rfind("\n") + 1])  # the first release did not quote them
    header, *rows = [list(map(_cell, row)) for row in csv.reader(io.StringIO(text, newline="")) if row] or [
        []
    ]
    return [dict(zip_longest(header, row[: len(header)], fillvalue="")) for row in rows]


def _cell(stored: str) -> str:
    text = stored.replace(_STAND_IN, "\r")
    return text[1:] if text[:1] == "'" and _FORMULA.match(text) else text


class Table:
    """A CSV file that grows by one row at a time."""

    def __init__(self, path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.path = path
        self.columns = list(columns)
        write_text(path, text := csv_text(self.columns, rows))
        self._size = len(text.encode(errors="surrogateescape"))

    @retried
    def append(self, row: Mapping[str, Any]) -> None:
        line = csv_text(self.columns, [row], header=False).encode(errors="surrogateescape")
        with writing(self.path), self.path.open("ab") as file:
            if file.tell() > self._size:  # by a failed attempt
                file.truncate(self._size)
            file.write(line)
        self._size += len(line)

    @retried
    def flush(self) -> None:
        with writing(self.path):
            flush(self.path)
