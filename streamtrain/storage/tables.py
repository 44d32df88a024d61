"""The CSV tables of a run folder."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from streamtrain.storage.atomic import write_text, writing


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read the complete rows of a CSV file. A missing file has no rows."""
    if not path.exists():
        return []
    text = path.read_bytes().decode("utf-8", "surrogateescape")
    return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline="")))


class Table:
    """A CSV file that grows by one row at a time."""

    def __init__(self, path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.path = path
        self.columns = list(columns)
        write_text(path, csv_text(self.columns, rows))

    def append(self, row: Mapping[str, Any]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(csv_text(self.columns, [row], header=False))
