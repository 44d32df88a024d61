"""Measures the idle start of a demonstration. A policy that imitates such waiting may never start moving."""

from functools import cache, partial

import numpy as np

from streamtrain.data.column_roles import only_extremes
from streamtrain.data.episode import Columns, length_of
from streamtrain.data.examples import ExampleReader, label_key
from streamtrain.data.fields import Output, image_layout

_NOISE_SHARE = 0.01  # of a field's largest range in the episode
_OWN_SHARE = 0.1  # of the range of a column that follows a path, however small that is
_PATH_STEPS = 5  # the range of such a column, in its largest steps
_LEAST_IDLE_STEPS = 5
_MOST_STEPS_READ = 10_000


def idle_steps(reader: ExampleReader, columns: Columns) -> int:
    """The number of leading steps in which the commands are constant, and either are zero or move nothing.

    A command that is constant but moves the robot, such as a steady velocity, is not idle.
    """
    steps = min(length_of(columns), _MOST_STEPS_READ)
    still = cache(partial(_still, reader, columns, steps))

    def wait(output: Output) -> int | None:
        """An output's own idle steps; None if it says nothing, as when it is always zero."""
        if steps <= output.shift or image_layout(output.field, reader.source_spec[output.field]):
            return 0 if output is reader.outputs[0] else None
        command = _rows(columns, label_key(output.name), steps - max(0, output.shift))
        constant = _leading_constant(command)
        if constant < _LEAST_IDLE_STEPS:
            return 0
        if constant < len(command):
            is_zero = _is_zero(output, command) and _is_quieter(command, constant)
            return constant if is_zero else min(constant, still())
        return still() if output is reader.outputs[0] and not _is_zero(output, command) else None

    waits = (found for found in map(wait, reader.outputs) if found is not None)
    idle = next(waits, None)
    if idle is None:
        idle = still()
    elif idle and (others := min(waits, default=idle)) < idle and not idle <= still() < steps:
        idle = others  # it would be only jitter if the robot had yet to move
    return idle if idle >= _LEAST_IDLE_STEPS else 0


def idle_start(reader: ExampleReader, key: str) -> int:
    return idle_steps(reader, reader.open(key))


def _is_zero(output: Output, command: np.ndarray) -> bool:
    """Whether a command starts at zero, apart from columns with only two values, like a gripper's."""
    at_rest = np.abs(command[0]) <= _NOISE_SHARE * np.ptp(command, axis=0).max()
    if output.kind.discrete or not at_rest.any():
        return False
    return bool((at_rest | only_extremes(command)).all())


def _is_quieter(command: np.ndarray, steps: int) -> bool:
    """Whether the first commands are far smaller than the rest, and not only than a gripper's or a glitch."""
    sizes = np.abs(command[:, ~only_extremes(command)]).max(axis=1, initial=0)
    return bool(np.quantile(sizes[:steps], 0.75) <= _OWN_SHARE * np.quantile(sizes[steps:], 0.75))


def _still(reader: ExampleReader, columns: Columns, steps: int) -> int:
    """The number of leading steps in which no input changes, apart from images."""
    vectors = [name for name in reader.measured if not image_layout(name, reader.spec[name])]
    return min((_leading_constant(_rows(columns, name, steps)) for name in vectors), default=0)


def _rows(columns: Columns, name: str, steps: int) -> np.ndarray:
    return columns[name].read(0, steps).reshape(steps, -1).astype(np.float64)


def _leading_constant(rows: np.ndarray) -> int:
    ranges, distances = np.ptp(rows, axis=0), np.abs(rows - rows[0])
    moved = (distances > _NOISE_SHARE * ranges.max()).any(axis=1)
    if not moved[:_LEAST_IDLE_STEPS].any():
        is_path = ranges > _PATH_STEPS * np.abs(np.diff(rows, axis=0)).max(axis=0, initial=0)
        moved |= (distances > _OWN_SHARE * ranges)[:, is_path].any(axis=1)
    return int(np.argmax(moved)) if moved.any() else len(rows)
