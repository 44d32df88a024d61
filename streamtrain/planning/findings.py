"""What the problems of the data mean for a run: which stop it, and which its settings deal with."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from streamtrain.data.coding import Coding
from streamtrain.data.health.grouping import grouped
from streamtrain.data.health.kinds import as_records
from streamtrain.data.health.layout import Layout
from streamtrain.data.health.problems import Problem
from streamtrain.errors import EpisodeError, StreamtrainError, printable, warn
from streamtrain.planning.fields import Fields
from streamtrain.runs.folder import PROBLEMS


def rejections(problems: Iterable[Problem], skip: bool) -> dict[str, EpisodeError]:
    """The error of each episode that a problem makes unusable. One of the whole dataset is raised."""
    errors: dict[str, EpisodeError] = {}
    for problem in (problem for problem in problems if problem.unusable):
        text = printable(f"{problem.kind}: {problem.message}")
        if problem.episode is not None:
            errors.setdefault(problem.episode, EpisodeError(problem.episode, text))
        elif not skip:
            raise StreamtrainError(f"{text}. --on-error skip leaves out the other.")
    return errors


def with_handled(
    problems: Iterable[Problem], layout: Layout, fields: Fields, trims_idle: bool
) -> list[Problem]:
    """Mark trimmed starts, and the wraps and sign flips of columns that are encoded wherever used."""
    handled: set[tuple[str, str | None, str | None]] = {("idle start", None, None)} if trims_idle else set()
    for column, (field, name) in enumerate(zip(layout.fields, layout.names, strict=True)):
        uses = list(_uses(fields, field, layout.place(column), layout.spec[field].size))
        if all(coding and place in coding.angle_columns for coding, place in uses):
            handled.add(("angle wrap", field, name))
        if all(coding and place in coding.quaternions for coding, place in uses):
            handled.add(("sign flip", field, name))
    return [replace(it, handled=True) if (it.kind, it.field, it.column) in handled else it for it in problems]


def _uses(fields: Fields, field: str, column: int, size: int) -> Iterator[tuple[Coding | None, int]]:
    """The coding of each input and output that holds this column, and the column's place in it."""
    if field in fields.inputs:
        yield fields.codings.get(field), column
    for output in fields.outputs:
        if output.field == field and column in (part := range(size)[slice(*output.part or (None,))]):
            yield output.coding, part.index(column)


def warn_of(problems: Iterable[Problem]) -> None:
    """Give one warning for each kind, worst first."""
    records = as_records(problems)
    for severity in ("unusable", "warning"):
        for text in grouped(records, severity, f"{PROBLEMS} in the run folder lists all"):
            warn(text)


def remarks(problems: Iterable[Problem]) -> str:
    return "\n".join(grouped(as_records(problems), "remark", f"{PROBLEMS} in the run folder lists all"))
