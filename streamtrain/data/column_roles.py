"""Recognises what the columns of a vector are, from their values: angles, quaternions, grippers, targets.

`sequences` are the values of one vector in several episodes, as one `[T, columns]` array each.
"""

import re
from collections.abc import Sequence

import numpy as np

from streamtrain.data.coding import Coding
from streamtrain.data.statistics import FEW_GLITCHES, without_outliers

Sequences = Sequence[np.ndarray]

ANGLE_PERIODS = {"radians": 2 * np.pi, "degrees": 360.0}

_RARE = 0.005  # the share of steps that may break a rule, such as glitches
_NORM_TOLERANCE = 0.01
_ROWS_COMPARED = 3000
# An action column follows a state column if their RMS gap is at most this share of the action's deviation.
_CLOSE, _CLOSE_IF_NAMED_ALIKE = 0.35, 0.7
_QUATERNION_NAME = re.compile(r"quat|(^|[\W_])q_?[wxyz]$", re.IGNORECASE)
_ROLE_WORDS = {"action", "actions", "target", "cmd", "command", "goal", "obs", "observation", "state"}


def angle_periods(sequences: Sequences) -> np.ndarray:
    """For each column, 2 pi or 360 if it is an angle that wraps, else 0.

    Such a column stays within one turn, and its large jumps are from one end of that turn to the other.
    """
    rows, steps = _rows(sequences), _rows([np.diff(part, axis=0) for part in map(_floats, sequences)])
    starts, periods = _rows([part[:-1] for part in sequences]), np.zeros(rows.shape[1])
    for period in ANGLE_PERIODS.values():
        inside = [(np.abs(rows - centre) <= 0.505 * period).sum(axis=0) for centre in (0, period / 2)]
        centres = np.where(inside[0] >= inside[1], 0, period / 2)
        wraps = np.abs(np.abs(steps) - period) < period / 6
        for ends in (starts, starts + steps):  # a glitch of about one turn leaves the range
            wraps &= np.abs(ends - centres) <= 0.505 * period
        for column in np.flatnonzero(wraps.any(axis=0)):
            values = rows[:, column] - centres[column]
            if _is_angle(values, wrapped(steps[:, column], period), wraps[:, column], period):
                periods[column] = period
    periods[list(two_valued(sequences))] = 0
    periods[(rows == np.rint(rows)).all(axis=0) & (periods < 360)] = 0  # a counter from 0 to 6
    return periods


def _is_angle(values: np.ndarray, steps: np.ndarray, wraps: np.ndarray, period: float) -> bool:
    """`values` are centred on 0, `steps` go the short way round, and `wraps` marks those of about a turn."""
    to_end = period / 2 - np.abs(values)
    near_ends = to_end[np.abs(to_end) <= (stride := np.median(np.abs(steps[wraps])))]
    return bool(
        (to_end < -0.005 * period).mean() <= _RARE
        and (np.abs(steps) > period / 4).sum() <= max(wraps.sum() / 4, _RARE * len(steps))
        and min((values > 0).sum(), (values < 0).sum()) > FEW_GLITCHES
        # An angle passes through the ends of its range. A command that switches between two levels does not.
        and (len(near_ends) < 50 or (near_ends <= stride / 4).mean() > 0.12)
    )


def wrapped(differences: np.ndarray, periods: np.ndarray | float) -> np.ndarray:
    """Differences of angles, taken the short way round. Columns whose period is 0 are unchanged."""
    return differences - periods * np.rint(differences / np.where(periods, periods, np.inf))


def quaternion_starts(sequences: Sequences, names: Sequence[str] = ()) -> list[int]:
    """The first column of each quaternion: four columns of length 1, for which q and -q mean the same.

    A sine and a cosine beside two zeros also have length 1, but their sign matters. So a group counts only
    if all four columns vary, or it flips its sign from one step to the next, or its name says so.
    """
    rows = _rows(sequences)
    errors = {}
    for start in range(rows.shape[1] - 3):
        group = rows[:, start : start + 4]
        error = np.abs(np.linalg.norm(group, axis=1) - 1)
        if (error > _NORM_TOLERANCE).mean() > _RARE or two_valued([group[:, np.ptp(group, axis=0) > 1.99]]):
            continue
        if (group == np.rint(group)).all(axis=1).mean() > 1 - _RARE:  # such as one-hot classes
            continue
        squares = np.square(group[error <= _NORM_TOLERANCE])
        misses = squares.sum(axis=1, keepdims=True) - 1
        if (np.abs(misses - squares).mean(axis=0) < 0.9 * np.abs(misses).mean()).any():
            continue  # fewer columns have length 1, such as a gripper of -1 or 1 beside three small numbers
        parts = (_floats(part)[:, start : start + 4] for part in sequences)
        flips = any(((part[1:] * part[:-1]).sum(axis=1) < -0.95).any() for part in parts)
        named = bool(names) and all(_QUATERNION_NAME.search(name) for name in names[start : start + 4])
        if named or flips or (group.std(axis=0) > 1e-4).all():
            errors[start] = (not named, float(np.minimum(error, _NORM_TOLERANCE).mean()))
    starts: list[int] = []
    for start in sorted(errors, key=errors.__getitem__):
        if all(abs(start - other) >= 4 for other in starts):
            starts.append(start)
    return sorted(starts)


def two_valued(sequences: Sequences) -> dict[int, tuple[float, float]]:
    """The columns that hold exactly two values, such as a gripper's open and closed, with those values."""
    rows = _rows(sequences)
    if not len(rows):
        return {}
    low, high = rows.min(axis=0), rows.max(axis=0)
    found = only_extremes(rows) & (low < high)
    return {int(column): (float(low[column]), float(high[column])) for column in np.flatnonzero(found)}


def only_extremes(rows: np.ndarray) -> np.ndarray:
    """For each column, whether it holds only its lowest and its highest value. A constant one does."""
    return ((rows == rows.min(axis=0)) | (rows == rows.max(axis=0))).all(axis=0)


def followed_columns(
    actions: Sequences, states: Sequences, action_names: Sequence[str] = (), state_names: Sequence[str] = ()
) -> dict[int, int]:
    """For each action column that is a target for a state column, such as a joint's position, that column.

    Values decide. A state column with the same name as the action's is preferred, and may lag further. A
    quaternion follows a quaternion as a whole, whatever their signs. Two-valued columns follow nothing.
    """
    stored_action, stored_state = (
        it[:: -(-len(it) // _ROWS_COMPARED)] for it in map(_rows, (actions, states))
    )
    action, state = without_outliers(stored_action), without_outliers(stored_state)
    periods, state_periods = angle_periods(actions), angle_periods(states)
    quaternions, state_quaternions = quaternion_starts(actions), quaternion_starts(states)
    skipped = {*two_valued(actions), *(start + offset for start in quaternions for offset in range(4))}
    candidates = []
    for column in sorted(set(range(action.shape[1])) - skipped):
        values = action[:, column, None]
        within_a_turn = np.ptp(values) <= state_periods
        period = np.maximum(periods[column], state_periods * within_a_turn)
        gaps = _rms(wrapped(values - state, period))
        deviation = _rms(wrapped(values - _centre(values, periods[column]), periods[column]))[0]
        for other in np.flatnonzero(gaps < _CLOSE_IF_NAMED_ALIKE * deviation).tolist():
            alike = bool(action_names and state_names) and _alike(action_names[column], state_names[other])
            if alike or gaps[other] < _CLOSE * deviation:
                candidates.append((not alike, gaps[other] / deviation, column, other, 1))
    for start in quaternions:
        products = outer_products(stored_action[:, start : start + 4])
        deviation = np.linalg.norm(products.std(axis=0))
        for other in state_quaternions:
            gap = np.linalg.norm(_rms(products - outer_products(stored_state[:, other : other + 4])))
            if gap < _CLOSE * deviation:
                candidates.append((False, gap / deviation, start, other, 4))
    followed: dict[int, int] = {}
    for _, _, column, other, width in sorted(candidates):
        if column not in followed and other not in followed.values():
            followed |= {column + offset: other + offset for offset in range(width)}
    return dict(sorted(followed.items()))


def outer_products(quaternions: np.ndarray) -> np.ndarray:
    """The 10 products of two components of `[..., 4]` quaternions, which are the same for q and -q."""
    return Coding(4, quaternions=(0,)).encode(quaternions)


def _alike(first: str, second: str) -> bool:
    """Whether two names are the same but for words such as `action`. A bare index is not a name."""
    words = [set(re.findall(r"[a-z]+|\d+", name.lower())) - _ROLE_WORDS for name in (first, second)]
    return words[0] == words[1] and any(word.isalpha() for word in words[0])


def _centre(values: np.ndarray, period: float) -> float:
    if period:
        return float(np.angle(np.exp(2j * np.pi * values / period).mean()) * period / (2 * np.pi))
    return float(values.mean())


def _rms(differences: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.sqrt(np.square(differences).mean(axis=0))


def _floats(part: np.ndarray) -> np.ndarray:
    return np.asarray(part, np.float64)


def _rows(sequences: Sequences) -> np.ndarray:
    return np.concatenate(sequences, dtype=np.float64)
