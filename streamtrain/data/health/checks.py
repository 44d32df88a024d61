"""Checks one episode field by field, and reports every problem rather than only the first."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import as_episode_error, check_against, each_column, reference_field
from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import FieldSpec, Spec, image_layout
from streamtrain.data.health.idleness import idle_steps
from streamtrain.data.health.problems import Problem
from streamtrain.data.reader import Reader
from streamtrain.data.summary import blocks, check_finite, summarize
from streamtrain.errors import EpisodeError, StreamtrainError

Range = tuple[np.ndarray, np.ndarray]  # minimum and maximum per element; for images, over all pixels


@dataclass
class Examination:
    length: int = 0
    digest: str = ""
    idle_steps: int = 0
    ranges: dict[str, Range] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def examine(spec: Spec, reader: Reader, key: str) -> Examination:
    """Read every value of every field in `spec`. A problem is fatal if `reader` needs that field."""
    result = Examination()

    def report(kind: str, name: str | None, message: str) -> None:
        result.problems.append(Problem(key, kind, name, message, name is None or name in reader.fields))

    found = dict(each_column(reader.loader, key, spec))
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
            report("unreadable", name, column.reason)
        elif not expected.is_numeric or not column.shape:
            continue
        elif column.shape[0] != result.length:
            message = f"field {name!r} has {column.shape[0]} rows, but the episode has {result.length}"
            report("differing lengths", name, message)
        elif difference := _shape_problem(name, column, spec):
            report("differing shapes", name, difference)
        else:
            try:
                problem = _read_values(name, column, result.ranges, digest if name in reader.fields else None)
            except Exception as error:
                report(
                    "unreadable",
                    name,
                    f"field {name!r}: {as_episode_error(reader.loader, key, error).reason}",
                )
            else:
                if problem:
                    report("not finite", name, problem)
    result.digest = digest.hexdigest()
    _check_as_training(reader, key, result)
    return result


def _shape_problem(name: str, column: Column, spec: Spec) -> str | None:
    try:
        check_against({name: column}, spec)
    except StreamtrainError as error:
        return str(error)
    return None


def _read_values(
    name: str, column: Column, ranges: dict[str, Range], digest: "hashlib.blake2b | None"
) -> str | None:
    """Add a column to `ranges` and `digest`. Returns a message about its first NaN or infinity, if any."""
    shape = FieldSpec(column.shape[1:], column.dtype)
    axis = None if image_layout(name, shape) else 0
    for steps, rows in blocks(column, shape, None):
        try:
            check_finite(name, steps, rows)
        except StreamtrainError as error:
            return str(error)
        if digest is not None:
            digest.update(rows.data)
        merge_ranges(ranges, {name: (rows.min(axis=axis), rows.max(axis=axis))})
    return None


def merge_ranges(ranges: dict[str, Range], more: dict[str, Range]) -> None:
    for name, (low, high) in more.items():
        known = ranges.get(name, (low, high))
        ranges[name] = np.minimum(known[0], low), np.maximum(known[1], high)


def _check_as_training(reader: Reader, key: str, result: Examination) -> None:
    """Read the episode as `fit` does, which may never touch the bad part or rows of a field."""
    fatal = {problem.kind for problem in result.problems if problem.unusable}
    if not isinstance(reader, ExampleReader) or fatal - {"differing shapes", "not finite"}:
        return
    try:
        if fatal:
            summarize(reader, key)
    except StreamtrainError:
        return
    result.problems = [replace(problem, unusable=False) for problem in result.problems]
    result.idle_steps = idle_steps(reader, reader.open(key))
