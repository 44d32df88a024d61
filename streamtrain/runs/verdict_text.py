"""The verdict in words, for the terminal and the report."""

import math
import textwrap
from collections.abc import Sequence

from streamtrain.errors import listing, printable
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.display import LABEL_WIDTH, aligned, labelled, task_text
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.verdict import BASELINES, ColumnFigures, Verdict

CAVEAT = "Offline checks cannot prove success on a robot."
WIDTH = 77  # what `Display` leaves of 80 columns

_EPISODES = {"val": "validation", "train": "training", "unseen": "unseen"}
_LONGEST_NAME = 26
_LEAST_COLUMNS = 2  # that are shown before any warning is


def outcome(passed: bool | None) -> str:
    return {True: "passed", False: "FAILED", None: "no verdict"}[passed]


def headline(verdict: Verdict) -> str:
    episodes = f"{len(verdict.episodes)} {_EPISODES[verdict.split]} episode(s)"
    if verdict.passed is None:
        figures = f" The figures are those of {episodes}." if verdict.episodes else ""
        return f"none, since {' '.join(verdict.reasons)}{figures}"
    return (
        f"{outcome(verdict.passed)} on {episodes}. {CAVEAT if verdict.passed else ' '.join(verdict.reasons)}"
    )


def checkpoint_line(verdict: Verdict, run: RunFolder, most: int = 3) -> str:
    """Which weights were judged, and which other checkpoints the run keeps."""
    names: dict[int, list[str]] = {update: [] for update in Checkpoints(run).updates()}
    named = {f"best-{reason}": best["update"] for reason, best in run.record.get("best", {}).items()}
    for name, update in (named | run.record.get("milestones", {})).items():
        names.get(update, []).append(name)
    others = [
        f"{update} ({', '.join(own)})" if own else str(update)
        for update, own in sorted(names.items(), key=lambda pair: (not pair[1], -pair[0]))
        if update != verdict.update
    ]
    which = "the final weights" if verdict.checkpoint == "final" else f"checkpoint {verdict.checkpoint}"
    return f"{which}, update {verdict.update}" + (f"; also kept: {listing(others, most)}" if others else "")


def checks(verdict: Verdict, most_inputs: int = 4) -> dict[str, str]:
    """A line for each check, by label. It is empty if the check does not apply."""
    columns = verdict.columns
    agreement = f"{verdict.agreement:.2f} (chance 0, perfect 1"
    agreement += (
        f", linear regression {verdict.linear_agreement:.2f})" if _known(verdict.linear_agreement) else ")"
    )
    jumps = [
        _jump_line("first command", columns, "first_jump"),
        _jump_line("chunk borders", columns, "border_jump"),
    ]
    inputs = [
        f"{shortened(name)} {number(it.error_ratio, 2)}x{'' if it.matters else ' (unused)'}"
        for name, it in sorted(verdict.inputs.items(), key=lambda pair: pair[1].matters)
        if not math.isnan(it.error_ratio)
    ]
    outside = f"{verdict.outside_range:.1%} of the commands are outside the demonstrated range"
    tasks = [f'"{task_text(it.task, 40)}" {number(round(it.agreement, 2) + 0, 2)}' for it in verdict.tasks]
    use = {True: "It uses its instruction. ", False: "It IGNORES its instruction. ", None: ""}
    return {
        "agreement": agreement if _known(verdict.agreement) else "",
        "tasks": f"{use[verdict.uses_instruction]}Agreement, worst first: {listing(tasks, 2)}" * bool(tasks),
        "jumps": "\n".join(filter(None, jumps)),
        "range": outside if _known(verdict.outside_range) else "",
        "inputs": f"error when shuffled: {listing(inputs, most_inputs)}" if inputs else "",
    }


def worst_first(columns: Sequence[ColumnFigures]) -> list[ColumnFigures]:
    return sorted(columns, key=lambda it: (not it.judged, it.agreement if _known(it.agreement) else math.inf))


def worst_jump(columns: Sequence[ColumnFigures], figure: str) -> ColumnFigures | None:
    """The column whose `first_jump` or `border_jump` exceeds the demos' by most, in spreads."""
    known = [it for it in columns if _known(getattr(it, figure)) and it.spread > 0]
    return max(
        known, key=lambda it: (getattr(it, figure) - getattr(it, f"demo_{figure}")) / it.spread, default=None
    )


def summary(verdict: Verdict, run: RunFolder, height: int | None = None) -> str:
    """The verdict for a terminal. To fit `height` lines, it leaves details to the report."""
    columns, warnings = worst_first(verdict.columns), verdict.warnings
    lines = checks(verdict)

    def text(shown_columns: int, shown_warnings: int, left_out: Sequence[str] = ()) -> str:
        more = len(warnings) - shown_warnings
        rows = {
            "verdict": _filled(headline(verdict)),
            "next": _filled(verdict.advice),
            "judged": _filled(checkpoint_line(verdict, run)) if columns else "",
            "errors": _error_table(columns, shown_columns),
            **{label: _filled(line) for label, line in lines.items()},
            "warning": _filled(
                "\n".join([*warnings[:shown_warnings], *[f"{more} more in the report"][:more]])
            ),
            "note": _filled("\n".join(verdict.notes)),
        }
        return labelled({label: row for label, row in rows.items() if label not in left_out})

    least = min(_LEAST_COLUMNS, len(columns))
    details = ("inputs", "range", "jumps", "note", "judged", "errors", "tasks")
    choices = [
        *(
            (count, len(warnings), ())
            for count in range(min(len(columns), height or len(columns)), least, -1)
        ),
        *((least, count, ()) for count in range(len(warnings), min(1, len(warnings)) - 1, -1)),
        *((least, min(1, len(warnings)), details[:count]) for count in range(1, len(details) + 1)),
    ]
    texts = (text(*choice) for choice in choices)
    return next((it for it in texts if height is None or it.count("\n") < height), text(0, 0, details))


def number(value: float, digits: int = 3) -> str:
    if not _known(value):
        return "-"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e6 else f"{value:.{digits}g}"


def amount(value: float, column: ColumnFigures) -> str:
    """An error of a column, without its unit."""
    return f"{value:.1%}" if column.discrete and _known(value) else number(value)


def with_unit(value: float, column: ColumnFigures) -> str:
    return f"{amount(value, column)} {shortened(column.unit, 8)}".rstrip()


def shortened(name: str, longest: int = _LONGEST_NAME) -> str:
    name = printable(name)
    return name if len(name) <= longest else f"...{name[3 - longest :]}"


def _error_table(columns: Sequence[ColumnFigures], shown: int) -> str:
    if not columns:
        return ""
    heading = "column" if shown == len(columns) else f"worst {shown} of {len(columns)}"
    figures = [
        ["policy", *BASELINES],
        *(
            [with_unit(it.error, it), *(amount(getattr(it, name), it) for name in BASELINES)]
            for it in columns[:shown]
        ),
    ]
    room = WIDTH - LABEL_WIDTH - max(map(len, aligned(figures).splitlines())) - 2
    names = [heading, *(shortened(it.name, room) for it in columns[:shown])]
    return aligned([name, *row] for name, row in zip(names, figures, strict=True))


def _jump_line(what: str, columns: Sequence[ColumnFigures], figure: str) -> str:
    if (worst := worst_jump(columns, figure)) is None:
        return ""
    policy, demos = getattr(worst, figure), getattr(worst, f"demo_{figure}")
    return f"{what}: {with_unit(policy, worst)} in {shortened(worst.name)} (demos {number(demos)})"


def _filled(text: str) -> str:
    lines = (
        textwrap.wrap(printable(line), WIDTH - LABEL_WIDTH, break_on_hyphens=False)
        for line in text.split("\n")
    )
    return "\n".join(part for line in lines for part in line)


def _known(value: float) -> bool:
    return math.isfinite(value)
