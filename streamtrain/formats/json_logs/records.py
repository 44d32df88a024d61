"""Parses a JSON or JSON Lines log into columns, with a row for each record."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.defaults import role
from streamtrain.data.limits import check_array_count, check_claim, check_depth, check_size
from streamtrain.errors import StreamtrainError, warn
from streamtrain.formats.common.folders import suffix
from streamtrain.formats.common.tables import Fields
from streamtrain.formats.csv.cells import CellError, Marks
from streamtrain.formats.csv.table import parsed_column
from streamtrain.storage.files import LFS_START, File, read_bytes, unreadable
from streamtrain.storage.text import decode

Record = dict[str, Any]

_MEMORY_PER_BYTE = 12  # every value is a Python object while a file is parsed
_BETWEEN_VALUES = re.compile(r"(?:[\s,\0\x1a\x1e\ufeff]|(?:#|//)[^\n]*)*")
_POINT = Marks.given(".")


class NoStepsError(StreamtrainError):
    """A file is valid JSON, but not a log."""


class Log(NamedTuple):
    records: list[Record]
    about: Record  # what the file says of the whole episode


def read_values(file: File) -> list[Any]:
    """The JSON values that follow each other in a file. A last line that was cut off is left out."""
    check_size(f"parsing {file.path}", file.size * _MEMORY_PER_BYTE)
    if not (data := read_bytes(file.path)) or data.startswith(LFS_START):
        raise unreadable(file.path, "JSON", "")
    try:
        text = decode(data).replace("\r\n", "\n").replace("\r", "\n")
    except ValueError as error:
        raise StreamtrainError(f"{file.path} cannot be read: {error}") from None
    values, decoder, end = list[Any](), json.JSONDecoder(), 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if values and "\n" not in text[start:]:
                warn(f"{file.path} is truncated: its last line is left out, and {len(values):,} are read")
                break
            raise unreadable(file.path, "JSON", error) from None
        values.append(value)
    return values


def read_log(file: File) -> Log:
    """The records of a file: one on each line, a list of them, or an object that holds such a list."""
    values = read_values(file)
    about: Record = {}
    if len(values) == 1 and isinstance(top := values[0], list | dict):
        steps, about = (top, {}) if isinstance(top, list) else _steps_in(top)
        values, about = (steps, about) if steps or suffix(file.path) == ".json" else (values, {})
    if not values or not all(isinstance(it, dict) for it in values):
        raise NoStepsError(
            f"{file.path} holds no steps: expected a JSON object for each, in a list or on its own line"
        )
    # A logger may describe the episode before its first step, or after its last.
    usual = set(Counter(map(tuple, values)).most_common(1)[0][0])
    rows = [row for row, it in enumerate(values) if 2 * len(usual.intersection(it)) > len(usual)] or [0]
    for other in (*values[: rows[0]], *values[rows[-1] + 1 :]):
        about |= other
    return Log(values[rows[0] : rows[-1] + 1], about)


def fields_of(records: Sequence[Record], label: str, file_bytes: int) -> Fields:
    """A column for each key, with nesting joined by `/`. A null or an absent number is NaN."""
    cells: dict[str, list[Any]] = {}
    for row, record in enumerate(records):
        for name, value in _leaves(record, "", label, 0):
            if name not in cells:
                check_array_count(label, len(cells) + 1)
                check_claim(label, (len(records),), 8 * (len(cells) + 1), file_bytes // 50)
                cells[name] = [None] * len(records)
            cells[name][row] = value
    actions = [own for name, own in cells.items() if role(name) == "action"]
    if len(records) > 1 and actions and all(own[-1] is None for own in actions):  # the final observation
        cells = {name: own[:-1] for name, own in cells.items()}
    columns = {name: _column(name, own, label, file_bytes) for name, own in cells.items()}
    return {name: it for name, it in columns.items() if it is not None}


def _steps_in(top: Record) -> tuple[list[Any], Record]:
    """The longest list of records in an object; or else the rows of its lists, if it holds one per field."""
    lists = {name: it for name, it in top.items() if isinstance(it, list) and it}
    records = [name for name, it in lists.items() if all(isinstance(item, dict) for item in it)]
    action = next((it for name, it in lists.items() if role(name) == "action"), [])
    columns = [name for name, it in lists.items() if len(it) - len(action) in (0, 1)]
    if len(action) > 1 and len(columns) > 1:
        steps = [{name: lists[name][row] for name in columns} for row in range(len(action))]
    elif columns := sorted(records, key=lambda name: len(lists[name]))[-1:]:
        steps = lists[columns[0]]
    else:
        steps = []
    return steps, {name: it for name, it in top.items() if name not in columns}


def _leaves(value: Any, name: str, label: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        check_depth(label, depth)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}/{key}" if name else str(key), label, depth + 1)
    elif value is not None and value != []:
        yield name, value


def _column(name: str, cells: list[Any], label: str, file_bytes: int) -> np.ndarray | str | None:
    """An array; the message that says why there is none; or None for what is neither numbers nor text."""
    kinds = set(map(type, cells))
    first = next((it for it in cells if it is not None), None)
    if kinds == {bool}:
        return np.array(cells)
    if str in kinds:
        texts = ["" if it is None else it.strip() if isinstance(it, str) else json.dumps(it) for it in cells]
        check_claim(f"{label}: {name!r}", (len(texts),), 4 * max(map(len, texts)), file_bytes)
        try:
            return parsed_column(name, texts, _POINT)
        except CellError as error:
            return f"{label}, step {error.row}, key {name!r}: {texts[error.row]!r} {error.cause}."
    if first is None or (isinstance(first, list) and _is_words(first)):
        return None
    rows: list[np.ndarray] = []
    for row, cell in enumerate([first, *cells], -1):
        try:
            rows.append(rows[0] * np.nan if cell is None else np.array(cell, np.float64))
            if rows[-1].shape != rows[0].shape:
                raise ValueError(f"its shape is {rows[-1].shape}, and {rows[0].shape} at first")
        except (ValueError, TypeError, OverflowError) as error:
            return f"{label}, step {max(row, 0)}, key {name!r} is not an array like the others: {error}"
        if row < 0:
            check_claim(f"{label}: {name!r}", (len(cells), *rows[0].shape), 8, file_bytes)
    return np.array(rows[1:])


def _is_words(items: list[Any]) -> bool:
    return isinstance(items[0], str) and not re.fullmatch(r"[-+.\d][-+.\deE]*|nan", items[0], re.IGNORECASE)
