"""Parsing the cells of a CSV column as numbers, booleans or text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

_MISSING = {
    "", "nan", "-nan", "na", "n/a", "#n/a", "#na", "#nv", "<na>", "null", "none", "-", "--", "?", "\\n",
}  # fmt: skip
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "vero"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso"), 0.0),
}
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u200b": None, "\ufeff": None})
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)\s*(?P<digits>[0-9]+(?:[.,'\s][0-9]+)*\.?|[.,][0-9]+)(?:[eEdD](?P<exponent>[-+]?[0-9]+))?"
    r"(?:\s*(?P<unit>%|°[CF]?|(?:deg|rad|[mcµu]?m|[mnµu]?s|m?[NAV]|Nm|k?g|Hz|rpm)(?:/s[2²]?)?))?"
)
_ORDINARY = re.compile(r"-?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_WRAPPED = re.compile(r"=\"(.*)\"|'(.*?)'?|(?:np\.float\d+|tensor)\((.*)\)")
_NEGATIVE = re.compile(r"\((.*)\)|(.*)-")
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?P<mark>[.,'\s])(?:[0-9]{2,3}(?P=mark))*[0-9]{3}")
_LIST = re.compile(r"(?:array\()?\[([^\[\]]*)\]\)?|\((.*,.*)\)", re.DOTALL)
_NOT_PLAIN = re.compile(r"[^-+.,0-9eE\n]")
_NAMES = {".": "point", ",": "comma"}


class CellError(ValueError):
    """A cell that cannot be parsed. `row` counts within the column, and `cause` completes "the value ..."."""

    def __init__(self, row: int, cause: str) -> None:
        self.row = row
        self.cause = cause


@dataclass(frozen=True)
class Marks:
    """The decimal and thousands marks that a file uses, to resolve values such as 1,234."""

    decimal: frozenset[str]  # marks that are certainly decimal in some cell
    grouping: frozenset[str]  # marks that certainly separate thousands
    default: str | None  # the decimal mark to assume if no cell decides it

    @classmethod
    def given(cls, decimal: str) -> "Marks":
        return cls(frozenset(decimal), frozenset(".,") - {decimal}, decimal)

    @classmethod
    def of(cls, cells: Iterable[str], default: str | None) -> "Marks":
        decimal: set[str] = set()
        grouping: set[str] = set()
        for cell in cells:
            if (match := _matched(cell)) and (read := _split(match)) and not read.unsure:
                decimal.update(read.decimal)
                grouping.update(read.grouping)
        return cls(frozenset(decimal), frozenset(grouping), default)

    def is_decimal(self, mark: str) -> bool | None:
        """Whether the lone mark in a value such as 1,234 is decimal. None if the file does not tell."""
        if (mark in self.decimal) != (mark in self.grouping):
            return mark in self.decimal
        return True if mark == self.default and not self.decimal else None


@dataclass(frozen=True)
class _Digits:
    whole: str
    fraction: str
    decimal: str  # the mark, or nothing
    grouping: str
    unsure: bool  # a lone mark before three digits, taken here as decimal


def _is_number(cell: str) -> bool:
    match = _matched(cell)
    return bool(match and _split(match)) or bool(_INFINITE.fullmatch(cell))


def is_value(cell: str) -> bool:
    """Whether a cell is data that no header would hold: a number, a flag or a list of numbers."""
    if _ORDINARY.fullmatch(cell):
        return True
    return _is_number(cell) or cell.lower() in _BOOLEANS or bool(_list_items(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def plain_numbers(cells: Sequence[str], mark: str) -> np.ndarray | None:
    """Parse a column quickly if it holds only ordinary numbers with this decimal mark; otherwise None."""
    joined = "\n".join(cells)
    if not _NOT_PLAIN.search(joined) and ("," if mark == "." else ".") not in joined:
        with suppress(ValueError):
            numbers = np.array(joined.replace(",", ".").split("\n"), np.float64)
            return numbers if len(numbers) == len(cells) else None
    return None


def to_array(cells: Sequence[str], marks: Marks) -> np.ndarray:
    """Parse a column as float64 or bool, or as text if at most half its filled cells are. Gaps become NaN."""
    filled = [cell for cell in cells if not is_missing(cell)]
    if 2 * sum(map(is_value, filled)) <= len(filled) and (filled or "nan" not in map(str.lower, cells)):
        return np.array(cells, str)
    if filled and _list_items(filled[0]):
        return _lists(cells, len(_list_items(filled[0])))
    numbers = np.empty(len(cells))
    units: set[str] = set()
    for row, cell in enumerate(cells):
        if is_missing(cell) or cell.lower() in _BOOLEANS:
            numbers[row] = _BOOLEANS.get(cell.lower(), np.nan)
        else:
            numbers[row] = _number(cell, row, marks, units)
    return numbers.astype(bool) if all(cell.lower() in _BOOLEANS for cell in cells) else numbers


def _number(cell: str, row: int, marks: Marks, units: set[str]) -> float:
    if _INFINITE.fullmatch(cell):
        return float(cell)
    match = _matched(cell)
    if not match or not (digits := _split(match)):
        raise CellError(
            row, "is not a number, unlike most of its column. Correct it, or leave the cell empty"
        )
    whole, fraction = digits.whole, digits.fraction
    if digits.unsure:
        is_decimal = marks.is_decimal(digits.decimal)
        if is_decimal is None:
            other = _NAMES["," if digits.decimal == "." else "."]
            raise CellError(
                row,
                f"may be {match['sign']}{whole}.{fraction} or {match['sign']}{whole}{fraction}. "
                f"Say which with --format-options decimal={_NAMES[digits.decimal]} or decimal={other}",
            )
        if not is_decimal:
            whole, fraction = whole + fraction, ""
    if match["unit"]:
        units.add(match["unit"])
    if len(units) > 1:
        raise CellError(row, f"mixes the units {' and '.join(sorted(units))} in its column. Use one")
    exponent = int((match["exponent"] or "0")[:9]) - 2 * (match["unit"] == "%")
    return float(f"{match['sign']}{whole}.{fraction}0e{exponent}")


def _matched(cell: str) -> re.Match[str] | None:
    """Match a number, also inside the wrappers that spreadsheets and `print` put around one."""
    if match := _NUMBER.fullmatch(cell):
        return match
    cell = unicodedata.normalize("NFKC", cell).translate(_PLAIN_SIGNS)
    if wrapped := _WRAPPED.fullmatch(cell):
        cell = "".join(wrapped.groups(""))
    if negative := _NEGATIVE.fullmatch(cell):
        cell = "-" + "".join(negative.groups(""))
    return _NUMBER.fullmatch(cell)


def _split(match: re.Match[str]) -> _Digits | None:
    """Split a number at its decimal mark. None if it is not a number, such as a date or a version."""
    text = match["digits"]
    if text.isdigit():
        return _Digits(text, "", "", "", False)
    if grouped := _GROUPED.fullmatch(text):
        mark = grouped["mark"]
        if mark not in ".," or text.count(mark) > 1:
            return _Digits(text.replace(mark, ""), "", "", mark, False)
    place = max(text.rfind("."), text.rfind(","))
    whole, mark, fraction = text[:place], text[place], text[place + 1 :]
    if place < 0 or (fraction and not fraction.isdigit()):
        return None
    if not whole or whole.isdigit():
        return _Digits(whole, fraction, mark, "", bool(grouped) and not match["exponent"])
    if (grouped := _GROUPED.fullmatch(whole)) and grouped["mark"] != mark:
        return _Digits(whole.replace(grouped["mark"], ""), fraction, mark, grouped["mark"], False)
    return None


def _list_items(cell: str) -> list[float]:
    """The numbers in a cell such as `[0.1, 0.2]`, which is how pandas writes an array; else none."""
    if match := _LIST.fullmatch(cell):
        with suppress(ValueError):
            return [float(item) for item in "".join(match.groups("")).replace(",", " ").split()]
    return []


def _lists(cells: Sequence[str], width: int) -> np.ndarray:
    rows = [[np.nan] * width if is_missing(cell) else _list_items(cell) for cell in cells]
    for row, items in enumerate(rows):
        if len(items) != width:
            raise CellError(
                row, f"is not a list of {width} numbers, as the first of its column is. Correct it"
            )
    return np.array(rows, np.float64)
