"""Measures the demonstrated range of each input and output, and how the commands move."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from streamtrain.data import column_roles
from streamtrain.data.examples import GOAL_PREFIX, label_key
from streamtrain.data.fields import MOST_COLUMNS
from streamtrain.data.sample import Sample
from streamtrain.data.statistics import Moments
from streamtrain.data.task import Label, Task
from streamtrain.runtime.limits import ActionSpace
from streamtrain.runtime.signature import InputPort, Motion, OutputPort, Signature, column_unit

Port = TypeVar("Port", InputPort, OutputPort)

_MOST_ROWS_FOR_ROLES = 20_000
_CORRELATED = 0.8
_LAGS = (1, 3)  # steps over which a velocity command shows in the state
_AT_ZERO = 0.05  # of a column's largest magnitude
_VELOCITY = re.compile(
    r"(?<![a-z])(q?vel(ocit[a-z]+)?s?|[vw][xyz]|speeds?|deltas?|twist|linear|angular|throttle)(?![a-z])"
    r"|/ ?s(ec)?$",
    re.IGNORECASE,
)
_TWIST = re.compile(r"(twist|cmd_vel)\S*/(linear|angular) [xyz]$")
_FORCE = re.compile(r"torque|effort|force", re.IGNORECASE)
_GRIPPER = re.compile(r"grip|finger", re.IGNORECASE)


def with_demonstrated(signature: Signature, task: Task, sample: Sample | None) -> Signature:
    """The signature with every port's range, and with the `Motion` of continuous outputs in the sample."""
    inputs = tuple(
        port if port.text else _with_range(port, task.statistics.get(port.name), sample, port.name)
        for port in signature.inputs
    )
    states = [it for it in inputs if sample and it.name in sample and not it.name.startswith(GOAL_PREFIX)]
    outputs = []
    for port in signature.outputs:
        label, key = task.labels[port.name], label_key(port.name)
        moments: Moments | None = label.step_moments
        if label.output.relative:  # its moments are of the differences
            moments = Moments.of(sample.stored(key)) if sample and key in sample else None
        port = _with_range(port, moments, sample, key) if moments else port
        if sample and key in sample and not label.output.kind.discrete:
            port = replace(port, motion=_motion(port, label, states, sample))
        outputs.append(port)
    return replace(signature, inputs=inputs, outputs=tuple(outputs))


def _with_range(port: Port, moments: Moments | None, sample: Sample | None, key: str) -> Port:
    if moments is None:  # a uint8 image
        return replace(port, low=(0.0,), high=(255.0,))
    if sample and key in sample:
        moments = moments.without_glitches(sample.stored(key), sample.rows(key))
    low, high = np.ravel(moments.low), np.ravel(moments.high)
    if len(low) != np.prod(port.shape) or len(low) > MOST_COLUMNS:
        low, high = low.min(keepdims=True), high.max(keepdims=True)
    return replace(port, low=tuple(low.tolist()), high=tuple(high.tolist()))


def _motion(port: OutputPort, label: Label, states: Sequence[InputPort], sample: Sample) -> Motion:
    key, coding = label_key(port.name), label.output.coding
    places = [(it.name, column) for it in states for column in range(sample.rows(it.name).shape[1])]
    empty = np.zeros((len(sample.rows(key)), 0))
    state = np.hstack([empty, *(sample.rows(it.name) for it in states)])
    actions, observed = (_some_episodes(sample.split(it)) for it in (sample.rows(key), state))
    names, state_names = (
        _descriptions(port, label.output.field),
        [n for it in states for n in _descriptions(it, it.name)],
    )
    periods, quaternions = column_roles.angle_periods(actions), column_roles.quaternion_starts(actions, names)
    followed = column_roles.followed_columns(actions, observed, names, state_names) if places else {}
    two_valued = set(column_roles.two_valued(sample.sequences(key)))
    if coding:
        periods, quaternions = coding.periods, list(coding.quaternions)
        followed |= {
            column: places.index((name, at)) for column, name, at in coding.origins if (name, at) in places
        }
    zeros = (0.0,) * port.size
    follows = tuple((column, *places[at]) for column, at in sorted(followed.items()))
    hold = _holds(actions, observed, followed, two_valued, names, state_names)
    motion = Motion(
        zeros, zeros, follows, hold, tuple(periods.tolist()), tuple(quaternions), tuple(sorted(two_valued))
    )
    # A glitch has been replaced by its column's median, which is a jump too.
    rows, later = sample.rows(key), sample.later(1)
    is_real = rows == sample.stored(key)
    origins, origin_is_real = rows.copy(), is_real.copy()
    for column, name, at in follows:
        origins[:, column] = sample.rows(name)[:, at]
        origin_is_real[:, column] &= origins[:, column] == sample.stored(name)[:, at]
    space = ActionSpace(replace(port, motion=motion))
    step, gap = (
        tuple(np.where(counted, space.length(space.difference(other, rows)), 0).max(axis=0).tolist())
        for other, counted in ((rows[later], is_real & is_real[later]), (origins, origin_is_real))
    )
    return replace(motion, step=step, gap=gap)


def _some_episodes(sequences: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    stride = -(-sum(map(len, sequences)) // _MOST_ROWS_FOR_ROLES)
    return [rows[:_MOST_ROWS_FOR_ROLES] for rows in sequences[::stride]]


def _descriptions(port: InputPort | OutputPort, field: str) -> list[str]:
    """For each column, all that names it."""
    size = int(np.prod(port.shape))
    return [
        f"{field} {name} {column_unit(port, column)}".strip()
        for column, name in enumerate(port.names or [""] * size)
    ]


def _holds(
    actions: column_roles.Sequences,
    states: column_roles.Sequences,
    followed: dict[int, int],
    two_valued: set[int],
    names: Sequence[str],
    state_names: Sequence[str],
) -> tuple[str | None, ...]:
    """What keeps each column still. A wrong answer would move the robot, so any doubt gives None."""
    rows, state = np.concatenate(actions), np.concatenate(states)
    drives = _driving_columns(actions, states)
    tracks = _correlations(rows, state).max(axis=1, initial=0) > _CORRELATED
    ends = np.abs([part[at] for part in actions for at in (0, -1)])
    is_constant = np.ptp(rows, axis=0) == 0
    # A velocity is zero while the robot rests. So is a position whose home is zero.
    rests_at_zero = (np.quantile(ends, 0.75, axis=0) <= _AT_ZERO * np.abs(rows).max(axis=0)) & ~is_constant
    are_positions = (bool(followed) or tracks.any()) and not drives.any()
    holds: list[str | None] = []
    hold: str | None
    for column, name in enumerate(names):
        is_named, follows = bool(_VELOCITY.search(name)), column in followed
        if _TWIST.search(name) or (follows and _VELOCITY.search(state_names[followed[column]])):
            hold = "zero"
        elif _GRIPPER.search(name) and (column in two_valued or not is_named):
            hold = None if drives[column] else "last"
        elif _FORCE.search(name):
            hold = None
        elif follows or column in two_valued:  # on a circle, one coordinate also drives the other
            doubts = is_named, drives[column], follows and rests_at_zero[column]
            hold = "zero" if is_named and drives[column] else None if any(doubts) else "last"
        elif is_named or drives[column]:
            hold = "zero"
        elif is_constant[column]:  # unless it is beside positions, it may be a fixed speed
            hold = "last" if are_positions or not rows[0, column] else None
        else:
            hold = "last" if tracks[column] and not rests_at_zero[column] else None
        holds.append(hold)
    return tuple(holds)


def _driving_columns(actions: column_roles.Sequences, states: column_roles.Sequences) -> np.ndarray:
    """Whether each action column is proportional to a state column's change, more so than any other is."""
    scores = np.zeros((actions[0].shape[1], states[0].shape[1]))
    periods = column_roles.angle_periods(states) if scores.size else 0
    for lag in _LAGS if scores.size else ():
        commands = np.concatenate([part[:-lag] for part in actions])
        changes = column_roles.wrapped(np.concatenate([part[lag:] - part[:-lag] for part in states]), periods)
        if len(commands):
            through_zero = _correlations(commands, changes, centred=False)
            scores = np.maximum(scores, np.minimum(through_zero, _correlations(commands, changes)))
    return ((scores > _CORRELATED) & (scores == scores.max(axis=0))).any(axis=1)


def _correlations(first: np.ndarray, second: np.ndarray, centred: bool = True) -> np.ndarray:
    """The absolute correlation of each column of `first` with each of `second`; 0 for a constant one."""
    units = []
    for rows in (first, second):
        rows = rows / np.maximum(np.abs(rows).max(axis=0), 1e-300)
        rows = rows - centred * rows.mean(axis=0)
        units.append(rows / np.maximum(np.linalg.norm(rows, axis=0), 1e-9))
    return np.abs(units[0].T @ units[1])
