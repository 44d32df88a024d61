"""`outlier`: a value that jumps far away and comes back, or that is absurdly large, such as an error code."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from streamtrain.data.column_roles import ANGLE_PERIODS
from streamtrain.data.health.layout import GRIPPER, Block, Layout, Suspect, Suspects
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual

_JUMP = 6  # times the moves around it, and the largest move of most episodes
_JUMP_ALONE = 20  # where there is no other episode to compare with
_MOST_STEPS_AWAY = 20
_LEAST_STEPS = 5
_LEAST_ABSURD, _ABSURD = 999, 100  # a size that no gripper or flag has, and times the field's magnitude
_MOST_SUSPECTS = 8  # in a block


def find(layout: Layout, block: Block) -> Iterator[Suspect]:
    count = block.moves.shape[1]
    abrupt = (block.largest > min(_JUMP, count / 4) * block.mean_move) | (block.largest >= _LEAST_ABSURD / 2)
    if count < _LEAST_STEPS - 1 or not len(columns := abrupt.nonzero()[0]):
        return
    moves = np.sort(block.moves[columns], axis=1)
    largest, ordinary = moves[:, -1], moves[:, -1 - max(2, count // 10)]
    could_be_absurd = (largest >= _LEAST_ABSURD / 2) & (largest > _ABSURD * moves[:, count // 4])
    places = ((largest > _JUMP * ordinary) | could_be_absurd).nonzero()[0].tolist()
    for place in sorted(places, key=lambda it: -largest[it])[:_MOST_SUSPECTS]:
        column, jump = int(columns[place]), float(largest[place])
        values = block.values[column]
        step, beside, returns = _excursion(values, (block.moves[column] > jump / 2).nonzero()[0])
        value, before = float(values[step]), float(values[beside])
        if (returns or could_be_absurd[place]) and not _is_rotation(value, before, float(ordinary[place])):
            figures = value, before, float(ordinary[place]), float(returns)
            yield Suspect(layout.fields[column], column, block.start + step, jump, figures)


def _excursion(values: np.ndarray, jumps: np.ndarray) -> tuple[int, int, bool]:
    """The first odd step, an ordinary step beside it, and whether the values are odd only briefly."""
    first = int(jumps[0])
    if len(jumps) > 1 and jumps[1] - first <= _MOST_STEPS_AWAY:
        away, back = values[first + 1] - values[first], values[jumps[1] + 1] - values[first]
        if abs(back) < abs(away) / 2:
            return first + 1, first, True
    if first == 0:
        return 0, 1, True
    if first == len(values) - 2 or abs(values[first + 1]) > abs(values[first]):
        return first + 1, first, first == len(values) - 2
    return 0, first + 1, False


def _is_rotation(value: float, before: float, ordinary: float) -> bool:
    """Whether a jump is that of an angle which wraps, or of a quaternion which changes its sign."""
    jump = abs(value - before)
    wraps = any(
        abs(jump - turn) <= min(3 * ordinary + turn / 100, turn / 6) for turn in ANGLE_PERIODS.values()
    )
    return wraps or (jump <= 2.02 and abs(value + before) <= min(3 * ordinary, jump / 4) + jump / 100)


def judge(layout: Layout, suspects: Suspects, usual: Usual) -> Iterator[Problem]:
    found: dict[tuple[str, str, int], list[Suspect]] = {}
    episodes = Counter(suspect.column for _, suspect in suspects)
    for key, suspect in suspects:
        if _is_outlier(layout, suspect, usual, episodes[suspect.column] > max(3, len(usual.profiled) / 10)):
            found.setdefault((key, suspect.field, suspect.step), []).append(suspect)
    for (key, field, step), (first, *others) in found.items():
        assert first.column is not None
        value, before, _, _ = first.figures
        message = (
            f"{layout.describe(first.column)} is {value:.6g} at step {step}, beside values near {before:.3g}"
        )
        message += f"; {len(others)} more column(s) jump with it" * bool(others)
        yield Problem(key, "outlier", field, message, column=layout.names[first.column], step=step)


def _is_outlier(layout: Layout, suspect: Suspect, usual: Usual, is_common: bool) -> bool:
    column, jump, (value, before, ordinary, returns) = suspect.column, suspect.size, suspect.figures
    assert column is not None
    part = layout.vectors[suspect.field]
    if abs(value) >= max(_LEAST_ABSURD, _ABSURD * usual.magnitude[part].max()):
        return True
    alone = len(usual.profiled) == 1
    least = _JUMP_ALONE * ordinary if alone else _JUMP * max(ordinary, usual.largest_move[column])
    if not returns or jump <= least:
        return False
    if suspect.step == 0 and jump <= min(usual.spread[part].max(), _JUMP_ALONE * usual.spread[column]):
        return False  # the robot may settle after a reset
    if usual.spread[column] > 4 * ordinary > 0:  # the column follows a path
        return bool(jump > usual.spread[column] / 2)
    # It rests or only jitters, like a gripper before it snaps shut, or a force before a contact.
    # Only the other columns give a scale.
    is_gripper = GRIPPER.search(layout.describe(column)) or {value, before} <= {-1, 0, 1}
    return not (is_gripper or is_common) and bool(0 < _JUMP * usual.spread[part].max() < jump)
