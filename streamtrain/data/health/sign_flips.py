"""`sign flip`: a quaternion that changes from q to -q between two steps."""

from collections.abc import Iterator

import numpy as np

from streamtrain.data.column_roles import quaternion_starts
from streamtrain.data.health.layout import Block, Layout, Suspect, Suspects
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual

_STEPS_AROUND = 50
_LEAST_JUMP = 0.9  # a unit quaternion has a component of at least 0.5
_OPPOSITE = -0.95  # the dot product of two steps


def find(layout: Layout, block: Block) -> Iterator[Suspect]:
    jumping = ((block.largest > _LEAST_JUMP) & (block.magnitude < 1.02)).nonzero()[0].tolist()
    for part in {part.start: part for part in map(layout.neighbours, jumping)}.values():
        if part.stop - part.start < 4:
            continue
        values = block.values[part]
        steps = (block.moves[part].max(axis=0) > _LEAST_JUMP).nonzero()[0]
        before, after = values[:, steps], values[:, steps + 1]
        flips = (_sums_of_four(before * after) < _OPPOSITE) & (np.abs(_sums_of_four(after**2) - 1) < 0.02)
        for start in flips.any(axis=1).nonzero()[0].tolist():
            step = int(steps[flips[start].argmax()]) + 1
            rows = values[:, max(0, step - _STEPS_AROUND) : step + _STEPS_AROUND].T.copy()
            yield Suspect(
                layout.fields[part.start + start], part.start + start, block.start + step, 1, (), rows
            )


def _sums_of_four(values: np.ndarray) -> np.ndarray:
    return values[:-3] + values[1:-2] + values[2:-1] + values[3:]


def judge(layout: Layout, suspects: Suspects, usual: Usual) -> Iterator[Problem]:
    sequences: dict[int, list[np.ndarray]] = {}
    for _, suspect in suspects:
        if suspect.rows is not None and suspect.column is not None:
            sequences.setdefault(layout.neighbours(suspect.column).start, []).append(suspect.rows)
    starts = {
        first + start
        for first, parts in sequences.items()
        for start in quaternion_starts(parts, layout.names[layout.neighbours(first)])
    }
    for key, (field, column, step, *_) in suspects:
        if column is None or column not in starts:
            continue
        if layout.spec[field].size == 1:
            fields = ", ".join(layout.fields[column : column + 4])
            message = (
                f"the quaternion {fields} changes sign at step {step}. Join its fields with --define first"
            )
        else:
            start = layout.place(column)
            message = (
                f"the quaternion in columns {start}:{start + 4} of {field!r} changes sign at step {step}"
            )
        yield Problem(key, "sign flip", field, message, column=layout.names[column], step=step)
