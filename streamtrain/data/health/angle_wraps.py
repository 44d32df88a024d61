"""`angle wrap`: an angle that jumps from one end of its range to the other."""

from collections.abc import Iterator

import numpy as np

from streamtrain.data.column_roles import ANGLE_PERIODS, angle_periods
from streamtrain.data.health.layout import Block, Layout, Suspect, Suspects
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual

_STEPS_AROUND = 200


def find(layout: Layout, block: Block) -> Iterator[Suspect]:
    for period in ANGLE_PERIODS.values():
        for column in ((block.largest > period * 5 / 6) & (block.magnitude <= 1.01 * period)).nonzero()[0]:
            wraps = np.abs(block.moves[column] - period) < period / 6
            if wraps[first := int(wraps.argmax())]:
                values = block.values[column]
                rows = values[max(0, first - _STEPS_AROUND) : first + _STEPS_AROUND, None].copy()
                figures = period, float(values[first]), float(values[first + 1])
                yield Suspect(layout.fields[column], int(column), block.start + first + 1, 1, figures, rows)


def judge(layout: Layout, suspects: Suspects, usual: Usual) -> Iterator[Problem]:
    sequences: dict[int | None, list[np.ndarray]] = {}
    for _, suspect in suspects:
        if suspect.rows is not None:
            sequences.setdefault(suspect.column, []).append(suspect.rows)
    periods = {column: angle_periods(parts)[0] for column, parts in sequences.items()}
    for key, (field, column, step, _, (period, before, after), _) in suspects:
        if column is not None and periods[column] == period and usual.magnitude[column] <= 1.01 * period:
            message = f"{layout.describe(column)} jumps from {before:.3g} to {after:.3g} at step {step}"
            yield Problem(key, "angle wrap", field, message, column=layout.names[column], step=step)
