"""Finds the episodes that are marked as failed: by a stored value, by a field, or by the name of a file."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import IntEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.health.problems import Problem

_PREFIX = r"(?:.*[/.])?(?:(?:is|was|has|episode|demo|task)[_ ]?)*"
_SUCCESS = re.compile(_PREFIX + r"(?:success(?:ful|es|_once|_flag)?|succeeded)", re.IGNORECASE)
_FAILURE = re.compile(_PREFIX + r"fail(?:ed|ures?)?", re.IGNORECASE)
_VERDICT = re.compile(_PREFIX + r"(?:outcome|result|status|label)", re.IGNORECASE)
_VERDICTS = {
    **dict.fromkeys(("success", "successful", "succeeded"), True),
    **dict.fromkeys(("fail", "failed", "failure", "unsuccessful"), False),
}
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_FAILED = r"(?:fail(?:ed|s|ures?)?|unsuccessful)"
_ENDS_FAILED = re.compile(
    rf"(?:.*(?<!no)(?<!not)(?<!non)(?<!without)[_\-. ])?{_FAILED}[_\-. ]?\d*", re.IGNORECASE
)
_STARTS_FAILED = re.compile(r"failed[_\-. ](?:demo|ep|traj|run|rollout|attempt|trial).*", re.IGNORECASE)
_BLOCK_ROWS = 1 << 16


class Evidence(IntEnum):
    """What marks an episode. Where marks disagree, the later kind wins."""

    NAME_START = auto()  # `failed_demos/` may also be a folder in which only some have failed
    FLAG = auto()  # a field that turns true during the episode
    CONSTANT = auto()  # a field with the same value on every row
    STORED = auto()  # an attribute or a sidecar file
    NAME_END = auto()  # someone has sorted the episodes, perhaps after watching them


class Mark(NamedTuple):
    evidence: Evidence
    succeeded: bool
    name: str  # of the field, the attribute or the file


@lru_cache(maxsize=1024)
def is_outcome(name: str) -> bool:
    """Whether a field or an attribute of this name may say how an episode ended."""
    return any(pattern.fullmatch(name) for pattern in (_SUCCESS, _FAILURE, _VERDICT))


def outcome(name: str, value: Any) -> bool | None:
    """Whether a single named value says that the episode succeeded. None if it says neither."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if not isinstance(value, str | bytes | int | float) or not is_outcome(name):
        return None
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip().lower()
    if text in _TRUTHS and not _VERDICT.fullmatch(name):
        return _TRUTHS[text] == bool(_SUCCESS.fullmatch(name))
    return _VERDICTS.get(text)


def stored_mark(values: Mapping[str, Any], where: str) -> Mark | None:
    """The mark among an episode's attributes, or the entries of a sidecar file."""
    for name, value in values.items():
        if (succeeded := outcome(str(name), value)) is not None:
            return Mark(Evidence.STORED, succeeded, f"{name!r} in {where}")
    return None


def field_mark(entries: Mapping[str, Any]) -> Mark | None:
    """The mark among an episode's fields. A success at any step counts, and a failure only at the last."""
    for name in sorted(filter(is_outcome, entries), key=lambda name: not _SUCCESS.fullmatch(name)):
        with suppress(Exception):  # a field that cannot be read is reported by other checks
            value = entries[name]
            column = value if isinstance(value, Column) and value.shape else _rows_of(value)
            if mark := _mark_of_column(name, column):
                return mark
    return None


def _rows_of(value: Any) -> Column:
    return ArrayColumn(np.atleast_1d(value.array if isinstance(value, ArrayColumn) else value))


def _mark_of_column(name: str, column: Column) -> Mark | None:
    length = column.shape[0]
    if not length or np.prod(column.shape[1:]) != 1:
        return None
    seen: set[bool | None] = set()
    for start in range(0, length, _BLOCK_ROWS):
        rows = column.read(start, min(start + _BLOCK_ROWS, length)).ravel()
        rows = rows[rows == rows]  # a spreadsheet may have the value in one row only
        values = np.unique(rows)
        if column.dtype.kind in "iuf" and not set(values[:3].tolist()) <= {0, 1}:
            return None  # a score or a count
        seen |= {outcome(name, value) for value in values}
    seen.discard(None)
    succeeded = True in seen if _SUCCESS.fullmatch(name) else outcome(name, rows[-1:])
    if not seen or succeeded is None:
        return None
    if not _SUCCESS.fullmatch(name):  # nobody leaves "failed" as a default
        return Mark(Evidence.STORED if not succeeded else Evidence.FLAG, succeeded, f"the field {name!r}")
    return Mark(Evidence.FLAG if len(seen) > 1 else Evidence.CONSTANT, succeeded, f"the field {name!r}")


def name_mark(names: Iterable[str]) -> Mark | None:
    """The mark among the names of the folders and the file that hold an episode."""
    marks = []
    for name in names:
        if "fail" in name.lower() or "unsuccessful" in name.lower():
            stem = os.path.splitext(name)[0]
            if _ENDS_FAILED.fullmatch(name) or _ENDS_FAILED.fullmatch(stem):
                marks.append(Mark(Evidence.NAME_END, False, f"the name {name!r}"))
            elif _STARTS_FAILED.fullmatch(stem):
                marks.append(Mark(Evidence.NAME_START, False, f"the name {name!r}"))
    return strongest(*marks)


def strongest(*marks: Mark | None) -> Mark | None:
    """The mark with the best evidence. A field that turns true at some step outweighs one that never does."""
    found = list(filter(None, marks))
    rising = [mark for mark in found if mark.evidence is Evidence.FLAG and mark.succeeded]
    return max((it for it in found if not (rising and it.evidence is Evidence.CONSTANT)), default=None)


def trusted(marks: Mapping[str, Mark]) -> dict[str, Mark]:
    """The marks without those of a success field that is never true, and so was probably not filled in."""
    filled = {mark.name for mark in marks.values() if mark.succeeded}
    return {key: mark for key, mark in marks.items() if mark.name in filled or not _is_of_field(mark)}


def _is_of_field(mark: Mark) -> bool:
    return mark.evidence in (Evidence.FLAG, Evidence.CONSTANT)


def failed(marks: Mapping[str, Mark], total: int) -> list[Problem]:
    """A problem for each episode that is marked as failed. `total` counts those without a mark too."""
    bad = {key: mark for key, mark in marks.items() if not mark.succeeded}
    count = f"{len(bad):,} of the {total:,} episodes failed"
    return [
        Problem(key, "failed", None, f"it is marked as failed by {mark.name} ({count})")
        for key, mark in bad.items()
    ]
