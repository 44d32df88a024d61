"""Measures the idle start of a demonstration. A policy that imitates such waiting may never start moving."""

import numpy as np

from streamtrain.data.episode import Columns, length_of
from streamtrain.data.examples import ExampleReader, label_key
from streamtrain.data.fields import image_layout

_NOISE_SHARE = 0.01  # of a field's largest range in the episode
_LEAST_IDLE_STEPS = 5
_MOST_STEPS_READ = 10_000


def idle_steps(reader: ExampleReader, columns: Columns) -> int:
    """The number of leading steps in which the command is constant, and either is zero or moves nothing.

    A command that is constant but moves the robot, such as a steady velocity, is not idle.
    """
    steps = min(length_of(columns), _MOST_STEPS_READ)
    output = reader.outputs[0]
    if steps - output.shift <= 0 or image_layout(output.field, reader.source_spec[output.field]):
        return 0
    command = _rows(columns, label_key(output.name), steps - max(0, output.shift))
    idle = _leading_constant(command)
    switches = (np.diff(np.sort(command, axis=0), axis=0) != 0).sum(axis=0) <= 1  # two values, like a gripper
    at_rest = np.abs(command[0]) <= _NOISE_SHARE * np.ptp(command, axis=0).max()
    if output.kind.discrete or not at_rest.any() or not (at_rest | switches).all():
        vectors = [name for name in reader.inputs if not image_layout(name, reader.spec[name])]
        idle = (
            min([idle, *(_leading_constant(_rows(columns, name, steps)) for name in vectors)])
            if vectors
            else 0
        )
    return idle if idle >= _LEAST_IDLE_STEPS else 0


def idle_start(reader: ExampleReader, key: str) -> int:
    return idle_steps(reader, reader.open(key))


def _rows(columns: Columns, name: str, steps: int) -> np.ndarray:
    return columns[name].read(0, steps).reshape(steps, -1).astype(np.float64)


def _leading_constant(rows: np.ndarray) -> int:
    moved = (np.abs(rows - rows[0]) > _NOISE_SHARE * np.ptp(rows, axis=0).max()).any(axis=1)
    return int(np.argmax(moved)) if moved.any() else len(rows)
