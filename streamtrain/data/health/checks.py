"""Checks one episode field by field, and reports every problem rather than only the first."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import as_episode_error, check_against, each_column, reference_field
from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import MOST_COLUMNS, FieldSpec, Spec, image_layout
from streamtrain.data.health.checker import Checker, Observations
from streamtrain.data.health.problems import Problem
from streamtrain.data.metadata import metadata_in
from streamtrain.data.reader import Reader
from streamtrain.data.summary import blocks, check_finite, summarize
from streamtrain.data.text_columns import text_or_blank
from streamtrain.errors import EpisodeError, StreamtrainError
from streamtrain.storage.faults import retried

Range = tuple[np.ndarray, np.ndarray]  # minimum and maximum per element; for images, over all pixels


@dataclass
class Examination:
    length: int = 0
    digest: str = ""
    task: str = ""
    observations: Observations | None = None  # None if the episode is unusable
    ranges: dict[str, Range] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def examine(spec: Spec, instruction: str | None, checker: Checker, reader: Reader, key: str) -> Examination:
    """Read every value of every field in `spec`. A problem is fatal if `reader` needs that field."""
    result = Examination()

    def report(kind: str, name: str | None, message: str, **place: Any) -> None:
        unusable = name is None or name in reader.fields
        result.problems.append(Problem(key, kind, name, message, unusable, **place))

    found = dict(each_column(reader.loader, key, spec))
    columns = checker.watch({name: column for name, column in found.items() if isinstance(column, Column)})
    found |= columns
    lengths = {
        name: column.shape[0] for name, column in found.items() if isinstance(column, Column) and column.shape
    }
    if not any(isinstance(column, EpisodeError) for column in found.values()) and not any(lengths.values()):
        report("empty", None, "it is empty")
        return result
    result.length = lengths[reference_field(lengths)] if lengths else 0
    digest = hashlib.blake2b(digest_size=16)
    for name, expected in spec.items():
        column = found.get(name)
        if column is None:
            report("missing field", name, f"it has no field {name!r}")
        elif isinstance(column, EpisodeError):
            result.problems.append(problem_of(column, name, name in reader.fields))
        elif not expected.is_numeric or not column.shape:
            continue
        elif column.shape[0] != result.length:
            message = f"field {name!r} has {column.shape[0]} rows, but the episode has {result.length}"
            report("differing lengths", name, message)
        elif difference := _shape_problem(name, column, spec):
            report("differing shapes", name, difference)
        else:
            try:
                problem, digest = _read_into_digest(
                    name, column, result.ranges, digest, name in reader.fields
                )
            except Exception as error:
                failure = problem_of(as_episode_error(reader.loader, key, error), name, name in reader.fields)
                named = "" if repr(name) in failure.message else f"field {name!r}: "
                result.problems.append(replace(failure, message=named + failure.message))
            else:
                if problem:
                    message, step, place = problem
                    names = metadata_in({name: expected}).column_names(
                        name, min(expected.size, MOST_COLUMNS + 1)
                    )
                    column_name = names[place] if expected.size <= MOST_COLUMNS else None
                    report("not finite", name, message, column=column_name, step=step)
    if instruction and result.length:
        result.task = next(iter(text_or_blank(columns, instruction, result.length).distinct()), "")
        digest.update(ascii(result.task).encode())
    result.digest = digest.hexdigest()
    if _is_usable(reader, key, result.problems):
        result.problems = [replace(problem, unusable=False) for problem in result.problems]
        result.observations = checker.observe(key, columns)
    return result


def problem_of(error: EpisodeError, name: str | None, unusable: bool = True) -> Problem:
    return Problem(error.key, error._kind, name, error.reason.removeprefix(f"{error._kind}: "), unusable)


def _shape_problem(name: str, column: Column, spec: Spec) -> str | None:
    try:
        check_against({name: column}, spec)
    except StreamtrainError as error:
        return str(error)
    return None


@retried
def _read_into_digest(name: str, column: Column, ranges: Any, digest: Any, is_used: bool) -> tuple[Any, Any]:
    """Each attempt adds to a copy of the digest, since a failed one has added a part of the values."""
    digest = digest.copy()
    return _read_values(name, column, ranges, digest if is_used else None), digest


def _read_values(
    name: str, column: Column, ranges: dict[str, Range], digest: "hashlib.blake2b | None"
) -> tuple[str, int, int] | None:
    """Add a column to `ranges` and `digest`. Of its first NaN or infinity: a message, the step and index."""
    shape = FieldSpec(column.shape[1:], column.dtype)
    axis = None if image_layout(name, shape) else 0
    for steps, rows in blocks(column, shape, None):
        try:
            check_finite(name, steps, rows)
        except StreamtrainError as error:
            row, place = divmod(int(np.isfinite(rows).argmin()), shape.size)
            return str(error), int(steps[row]), place
        if digest is not None:
            digest.update(rows.data)
        merge_ranges(ranges, {name: (rows.min(axis=axis), rows.max(axis=axis))})
    return None


def merge_ranges(ranges: dict[str, Range], more: dict[str, Range]) -> None:
    for name, (low, high) in more.items():
        known = ranges.get(name, (low, high))
        ranges[name] = np.minimum(known[0], low), np.maximum(known[1], high)


def _is_usable(reader: Reader, key: str, problems: list[Problem]) -> bool:
    """If in doubt, read the episode as `fit` does, which may never touch the bad part or rows of a field."""
    fatal = {problem.kind for problem in problems if problem.unusable}
    if not isinstance(reader, ExampleReader) or fatal - {"differing shapes", "not finite"}:
        return not fatal
    try:
        if fatal:
            summarize(reader, key)
    except StreamtrainError:
        return False
    return True
