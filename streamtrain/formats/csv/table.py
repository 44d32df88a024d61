"""Reading a CSV file as people and their tools write it: finding its separator, header and rows."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile, zip_longest
from typing import NamedTuple

import numpy as np

from streamtrain.data.limits import check_claim, check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.csv.cells import CellError, Marks, is_missing, is_value, plain_numbers, to_array
from streamtrain.storage.files import LFS_START, File, read_bytes, unreadable
from streamtrain.storage.text import decode

SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
PLAIN_UNIT = r"-|%|°|(deg|rad|[mcµu]?m|[mnµu]?s|sec|m?[NAV]|Nm|k?g|Hz|rpm|bool)(/\S+)?"

_SAMPLED_ROWS = 200
_SAMPLED_CHARACTERS = 2**18
_ZERO_RUN = "\0" * 8
# Loggers in C may write the zero that ends each string. One between digits stays, or it would join numbers.
_PADDING = re.compile(r"(?<![0-9])\0|\0(?![0-9])")
_MEMORY_PER_BYTE = 12  # cells are Python strings while a file is parsed
_MEMORY_PER_CELL = 64
_DECLARED = re.compile(r"\"?sep=(.)\"?[,;\t]*\n", re.IGNORECASE)
_COMMENT = re.compile(r"(#(?![A-Z]+[/!?]|N[AV]$)|%|//)+\s*")
_UNIT = re.compile(rf"[(\[].*[)\]]|{PLAIN_UNIT}")
_SUMMARY = re.compile(r"((grand |sub)?total|sum|summe|mean|average|avg|min|max|std|count)s?:?", re.IGNORECASE)
_RULE = re.compile(r":?[-=_+]{3,}:?")
_FREE_TEXT = re.compile(r"(notes?|comments?|remarks?|description|(language_)?instruction)", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written. A value of None is detected from the file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None


class _Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: _Row | None
    first_line: int  # of the data
    numeric: tuple[int, ...]  # the columns that mostly hold values
    score: tuple[float, ...]  # how well the separator explains the file


def read_table(file: File, dialect: Dialect) -> dict[str, np.ndarray | str]:
    """Each column by its name: an array, or the message that says why it has none."""
    text, layout = _text_and_layout(file, dialect)
    rows = _data_rows(file.path, text, layout)
    columns = list(zip(*(row.cells for row in rows), strict=True))
    names = _names(file.path, layout.header, columns)
    marks = _marks([columns[index] for index in layout.numeric], layout.separator, dialect.decimal)
    table: dict[str, np.ndarray | str] = {}
    for index, name in names.items():
        try:
            table[name] = parsed_column(name, columns[index], marks)
        except CellError as error:
            row = rows[error.row]
            table[name] = (
                f"{file.path}, line {row.line}, column {name!r}: {row.cells[index]!r} {error.cause}."
            )
    return table


def read_header(file: File, dialect: Dialect) -> dict[str, str]:
    """Each name in the header, with its entry in the row of units below it, or ""."""
    text, layout = _text_and_layout(file, dialect)
    if layout.header is None:
        return {}
    names, units = list(map(_name, layout.header.cells)), []
    for line, cells in takewhile(lambda row: row.line < layout.first_line, _rows(text, layout.separator)):
        is_unit = [bool(_UNIT.fullmatch(cell)) for cell in cells if cell]
        if line > layout.header.line and len(cells) <= len(names) and 2 * sum(is_unit) > len(is_unit):
            units = [cell[1:-1] if cell[:1] + cell[-1:] in ("()", "[]") else cell for cell in cells]
    return dict(zip_longest(names, units, fillvalue=""))


def read_records(path: str, *needed: Callable[[str], bool]) -> list[dict[str, str]]:
    """The rows of a table of text. Its header is the first row that has a name for each of `needed`."""
    text = _text(path, None)
    for separator in SEPARATORS.values():
        rows = (row.cells for row in _rows(text, separator))
        for header in islice(rows, _SAMPLED_ROWS):
            if all(any(map(is_needed, header)) for is_needed in needed):
                return [dict(zip(header, cells, strict=False)) for cells in rows]
    return []


def _text_and_layout(file: File, dialect: Dialect) -> tuple[str, _Layout]:
    check_size(f"parsing {file.path}", file.size * _MEMORY_PER_BYTE)
    text = _text(file.path, dialect.encoding)
    separator = dialect.separator
    if declared := _DECLARED.match(text):
        separator, text = separator or declared[1], text[declared.end() - 1 :]
    start = text[: text.find("\n", _SAMPLED_CHARACTERS) + 1 or None]
    # The semicolon is tried in any case: it stands for a file of one column.
    candidates = [separator] if separator else [mark for mark in SEPARATORS.values() if mark in start + ";"]
    layouts = [_layout(start, mark) for mark in candidates]
    layout = max(filter(None, layouts), key=lambda layout: layout.score, default=None)
    if layout is None:
        hint = " Is the option separator right?" if dialect.separator else ""
        raise StreamtrainError(f"{file.path} has no rows of numbers.{hint}")
    return text, layout


def _text(path: str, encoding: str | None) -> str:
    data = read_bytes(path)
    if not data or data.startswith(LFS_START):
        raise unreadable(path, "a CSV file", "")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise StreamtrainError(f"{path} is a workbook or an archive, not text. Save or unpack it as CSV.")
    try:
        # Latin-1 accepts every byte, so the numbers of a file in another code page are still read.
        text = data.decode(encoding) if encoding else decode(data, ["latin_1"])
    except ValueError as error:
        raise unreadable(path, f"{encoding or 'CSV'} text", error) from None
    # A power cut leaves zeros at the end, and DOS tools a Ctrl-Z.
    text = text.replace("\ufeff", "").removeprefix("ï»¿").rstrip("\0\x1a")
    text, zero_run, _ = text.partition(_ZERO_RUN)
    text = _without_zeros(path, text).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if zero_run:
        line = text.count("\n") + 1
        raise StreamtrainError(f"{path}, line {line} holds zero bytes: the file is damaged, or is not text")
    return text


def _without_zeros(path: str, text: str) -> str:
    """Drop zero bytes that are only padding. Many that are not would silently garble the cells."""
    if not text[::2].strip("\0") or not text[1::2].strip("\0"):  # a zero beside every character
        return text.replace("\0", "")
    if text.count("\0") > len(text) // 3:
        raise StreamtrainError(
            f"{path} holds many zero bytes: it is damaged, or is UTF-16 without a byte-order mark. "
            "Save it as UTF-8, or give --format-options encoding=utf-16-le (or utf-16-be)."
        )
    return _PADDING.sub("", text)


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """The rows that hold anything, with their cells stripped. Raises csv.Error."""
    lines: Iterable[str] = io.StringIO(text)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield _Row(line, cells)
        line = reader.line_num + 1


def _layout(text: str, separator: str) -> _Layout | None:
    """Where the header and the data start if this is the separator; None if that gives no numbers."""
    try:
        rows = list(islice(_rows(text, separator), _SAMPLED_ROWS))
    except csv.Error:
        return None
    values = {row.line: frozenset(i for i, cell in enumerate(row.cells) if is_value(cell)) for row in rows}
    counted = [row for row in rows if values[row.line] and not _COMMENT.match(row.cells[0])]
    if not counted:
        return None
    # Rows are weighed by their values, so that a long preamble of `name,value` lines does not decide.
    weights: Counter[frozenset[int]] = Counter()
    for row in counted:
        weights[values[row.line]] += len(values[row.line]) ** 2
    numeric = weights.most_common(1)[0][0]
    dense = [row for row in counted if 2 * len(values[row.line] & numeric) > len(numeric)]
    first = dense[0]
    header = _header([row for row in rows if row.line < first.line], max(numeric) + 1, separator, values)
    if header is None and len(dense) > 1 and _counts_columns(first.cells, dense[1].cells):
        header, first = (
            _Row(first.line, [f"column_{cell}" if cell.isdigit() else cell for cell in first.cells]),
            dense[1],
        )
    if header:  # rows with gaps may come before the first full one; a row of units may too
        after = (row for row in rows if row.line > header.line and not _COMMENT.match(row.cells[0]))
        first = next(row for row in after if values[row.line] or _is_all_gaps(row.cells) or row is first)
    width = len(_trimmed(header.cells)) if header else 0
    fitting = sum(len(_trimmed(row.cells)) <= width for row in dense) / len(dense)
    in_values = sum(len(row.cells[index]) for row in dense for index in values[row.line])
    share = in_values / sum(len(cell) for row in dense for cell in row.cells)
    fits = fitting > 0.5 and width > 1
    # Names, dates and notes hold spaces, so any other separator that fits the header is more likely.
    score = (fits, fits and separator != " ", width > 1 and share == 1, share, fitting)
    return _Layout(separator, header, first.line, tuple(sorted(numeric)), score)


def _header(rows: list[_Row], width: int, separator: str, values: dict[int, frozenset[int]]) -> _Row | None:
    """Find the header: the last row above the data with the most names. Titles have fewer; units repeat."""
    best, most = None, 0
    for line, cells in rows:
        if comment := _COMMENT.match(cells[0]):  # NumPy and ROS write the header as a comment
            rest = cells[0][comment.end() :]
            cells = [rest, *cells[1:]] if rest or separator != " " else cells[1:]
        names = {cell for cell in cells if cell and not is_value(cell) and not _RULE.fullmatch(cell)}
        if best and all(_UNIT.fullmatch(name) or is_missing(name) for name in names):
            continue
        if (
            len(cells) >= width - 1
            and 2 * len(names) >= width
            and len(names) >= max(most, len(values[line]) + 1)
        ):
            best, most = _Row(line, cells), len(names)
    return best


def _counts_columns(cells: list[str], following: list[str]) -> bool:
    """Whether a row is a header with the 0, 1, 2... that pandas gives to columns without names."""
    numbers = [cell for cell in cells if is_value(cell)]
    is_count = len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]
    return is_count and not all(cell.lstrip("-").isdigit() for cell in following if is_value(cell))


def _is_all_gaps(cells: list[str]) -> bool:
    return all(map(is_missing, cells)) and any(cell.strip("-") for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells at the end of a row."""
    stop = len(cells)
    while stop and not cells[stop - 1]:
        stop -= 1
    return cells[:stop]


def _data_rows(path: str, text: str, layout: _Layout) -> list[_Row]:
    """The rows that hold steps, padded or trimmed to the same number of cells."""
    rows: list[_Row] = []
    try:
        for row in _rows(text, layout.separator):
            rows.append(row)
    except csv.Error as error:
        line = rows[-1].line if rows else 0
        raise StreamtrainError(
            f"{path} has a quote after line {line} that is never closed ({error})"
        ) from None
    header = layout.header.cells if layout.header else None
    # A logger that is restarted writes its title and header again.
    above = [row.cells for row in rows if row.line < layout.first_line]
    rows = [row for row in rows if row.line >= layout.first_line and row.cells not in above]
    rows = [row for row in rows if not _is_remark(row.cells, layout)]
    while len(rows) > 1 and _is_footer(rows[-1].cells, rows[0].cells, layout):
        rows.pop()
    if not rows:
        raise StreamtrainError(f"{path} has no rows of numbers")
    most_common = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    width = len(header) if header else most_common
    longest = max(map(len, chain.from_iterable(row.cells for row in rows)))
    # Short rows are padded, and a column of text takes the room of its longest cell on every row.
    check_claim(path, (len(rows),), max(_MEMORY_PER_CELL * width, 4 * longest), len(text))
    has_quotes = '"' in text
    for row in rows:
        if has_quotes and any(_swallows_rows(cell, layout) for cell in row.cells if "\n" in cell):
            raise StreamtrainError(
                f"{path}, line {row.line} has a quote that is never closed. Close or remove it."
            )
        if len(row.cells) != width:
            lacks_only_text = len(row.cells) > max(layout.numeric)
            if any(row.cells[width:]) or not lacks_only_text:
                raise StreamtrainError(_wrong_width_message(path, row, width, layout, row is rows[-1]))
            row.cells[:] = (row.cells + [""] * width)[:width]
    return rows


def _swallows_rows(cell: str, layout: _Layout) -> bool:
    """Whether a quoted cell of several lines continues with what looks like the next row of data."""
    following = cell.split("\n")[1].split(layout.separator)
    held = (following[index].strip() for index in layout.numeric if index < len(following))
    return not is_value(cell) and 2 * sum(map(is_value, held)) > len(layout.numeric)


def _is_remark(cells: list[str], layout: _Layout) -> bool:
    """Whether a row is a comment, a ruled line, or a note on a line of its own."""
    first = cells[0]
    if first[:1].isdigit() and 0 in layout.numeric:
        return False
    if _COMMENT.match(first) and (0 in layout.numeric or not any(map(is_value, cells[1:]))):
        return True
    if all(_RULE.fullmatch(cell) for cell in cells if cell):
        return True
    alone = len(layout.numeric) > 1 and not any(cells[1:])
    return alone and not first.lstrip("-+.")[:1].isdigit() and not is_missing(first)


def _is_footer(cells: list[str], first: list[str], layout: _Layout) -> bool:
    if _SUMMARY.fullmatch(cells[0]) and not _SUMMARY.fullmatch(first[0]):
        return True
    held = [cells[index] for index in layout.numeric if index < len(cells)]
    has_words = any(re.search(r"[^\W\d]{3}", cell) and not is_missing(cell) for cell in held)
    return has_words and 2 * sum(map(is_value, held)) < len(layout.numeric)


def _wrong_width_message(path: str, row: _Row, width: int, layout: _Layout, is_last: bool) -> str:
    count = len(row.cells)
    others = "the header has" if layout.header else "the others have"
    problem = f"{path}, line {row.line} has {count} cells, but {others} {width}"
    if count < width:
        return f"{problem}. " + (
            "The file seems truncated: delete that line." if is_last else "Complete or delete that line."
        )
    if layout.separator == ",":
        return f"{problem}. Decimal commas and text with commas need quotes, or another separator such as ;"
    return f"{problem}. Name every column, and put text that holds the separator in quotes."


def _name(cell: str) -> str:
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def _names(path: str, header: _Row | None, columns: list[tuple[str, ...]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for index, cells in enumerate(columns):
        name = _name(header.cells[index]) if header else ""
        if not name and any(cells):
            name = "index" if header and not index else f"column_{index}"  # pandas leaves its index unnamed
        if header and name in names.values():
            raise StreamtrainError(
                f"{path}, line {header.line}: two columns are called {name!r}. Rename one."
            )
        if name:
            names[index] = name
    return names


def _marks(columns: list[tuple[str, ...]], separator: str, decimal: str | None) -> Marks:
    if decimal:
        return Marks.given(decimal)
    # Semicolons are what spreadsheets use where the comma is decimal, so there a point proves nothing.
    default = None if separator == ";" else "."
    joined = "\n".join(chain.from_iterable(columns))
    for mark, other in (".,", ",."):
        if other not in joined and re.search(rf"(?m)^-?0[{mark}][0-9]+$", joined):
            return Marks(frozenset(mark), frozenset(), default)
    return Marks.of(set(chain.from_iterable(columns)), default)


def parsed_column(name: str, cells: Sequence[str], marks: Marks) -> np.ndarray:
    if _FREE_TEXT.fullmatch(name):  # "3" in one episode must not make it numbers there
        return np.array(cells, str)
    certain = marks.decimal or {marks.default}
    for mark in ".,":
        if (
            certain == {mark}
            and mark not in marks.grouping
            and (plain := plain_numbers(cells, mark)) is not None
        ):
            return plain
    return to_array(cells, marks)
