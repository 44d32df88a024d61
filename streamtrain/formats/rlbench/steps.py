"""RLBench's pickles: the low-dimensional steps of a demo, and the sentences that describe it."""

import re
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.columns import broken, constant
from streamtrain.formats.filetypes.pickle_records import stacked
from streamtrain.formats.filetypes.pickles import read_pickle
from streamtrain.storage.files import COLUMN_BYTES, File, known

COMMAND = "joint_position_action"

_OBSERVATIONS = (
    "Observation",
    "BimanualObservation",
    "UnimanualObservation",
    "UnimanualObservationData",
    "UnimodalObservation",  # the bimanual fork's earlier spelling
    "UnimodalObservationData",
)
_CLASSES = ("rlbench.demo.Demo", *(f"rlbench.backend.observation.{name}" for name in _OBSERVATIONS))
_OLD_NAMES = {
    "joint_angles": "joint_positions",
    "end_effector_open": "gripper_open",
    "end_effector_pose": "gripper_pose",
    "end_effector_angles": "gripper_joint_positions",
    "low_dim_state": "task_low_dim_state",
}
_STORED_COMMAND = re.compile(rf"(?:(?P<arm>left|right)_)?(?:executed_demo_)?{COMMAND}")
_LONGEST_DESCRIPTIONS = 2**18  # bytes


def read_steps(file: File) -> tuple[int, dict[str, Column]]:
    """The number of steps and their attributes. Cached, or each window would unpickle them all."""
    if cached := known.get((file, "steps")):
        return cached
    demo = read_pickle(file, _CLASSES)
    steps = demo.get("_observations") if isinstance(demo, dict) else demo
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise StreamtrainError(f"{file.path} does not hold an RLBench demo")
    if not steps:
        raise StreamtrainError(f"{file.path} is empty: it holds no steps")
    columns = _attributes(steps, "", file.path)
    columns |= _commands(steps, columns, file.path)
    if isinstance(demo, dict) and isinstance(demo.get("variation_number"), int | np.integer):
        columns["variation_number"] = constant(np.int64(demo["variation_number"]), len(steps))
    weight = sum(c.array.nbytes for c in columns.values() if isinstance(c, ArrayColumn))
    return known.put((file, "steps"), (len(steps), columns), weight + 2 * COLUMN_BYTES * len(columns))


def read_sentences(file: File) -> list[str]:
    """Read a task's descriptions. Empty for other content: some releases saved a whole observation there."""
    if file.size > _LONGEST_DESCRIPTIONS:
        return []
    if (sentences := known.get((file, "sentences"))) is None:
        stored = read_pickle(file, _CLASSES)
        items = stored if isinstance(stored, list | tuple) else [stored]
        sentences = [item for item in items if isinstance(item, str)]
        known.put((file, "sentences"), sentences, COLUMN_BYTES + sum(map(len, sentences)))
    return sentences


def read_number(file: File) -> np.int64:
    number = read_pickle(file)
    if not isinstance(number, int | np.integer):
        raise StreamtrainError(f"{file.path} does not hold a number")
    return np.int64(number)


def _attributes(steps: list[Any], prefix: str, path: str) -> dict[str, Column]:
    """The attributes that are numbers in every step. Those that were not recorded are None."""
    columns: dict[str, Column] = {}
    for stored in map(str, steps[0]):
        values = [step.get(stored) for step in steps]
        name = prefix + _OLD_NAMES.get(stored, stored)
        if all(isinstance(value, dict) for value in values):  # `misc`, and each arm of two
            columns |= _attributes(values, f"{name}/", path)
        elif not _STORED_COMMAND.fullmatch(stored) and all(value is not None for value in values):
            try:
                array = stacked(values, f"{path}: field {name!r}")
            except ValueError:
                columns[name] = broken(f"{path}: the steps of field {name!r} differ in shape")
                continue
            if array.dtype.kind in "biuf":
                # Python's own numbers may happen to be whole in one episode and not in the next.
                loose = isinstance(values[0], list) or name.endswith("gripper_open")
                columns[name] = ArrayColumn(array.astype(np.float64) if loose else array)
    return columns


def _commands(steps: list[Any], columns: dict[str, Column], path: str) -> dict[str, Column]:
    """The joint targets that led into each row, under the current name.

    Row 0 has none, nor has any other row in which the arm was not told to move. Those get the command
    to stay: the row's own joint positions, followed by the gripper's state where commands include it.
    """
    miscs: list[Any] = [step["misc"] if isinstance(step.get("misc"), dict) else {} for step in steps]
    commands: dict[str, Column] = {}
    for match in filter(None, map(_STORED_COMMAND.fullmatch, {str(k): 0 for misc in miscs for k in misc})):
        arm = match["arm"]
        name, owner = (f"misc/{arm}_{COMMAND}", f"{arm}/") if arm else (f"misc/{COMMAND}", "")
        given = {row: misc[match[0]] for row, misc in enumerate(miscs) if misc.get(match[0]) is not None}
        if not given:
            continue
        try:
            values = stacked(list(given.values()), f"{path}: field {name!r}").astype(np.float64)
            values = values.reshape(len(given), -1)
        except (ValueError, TypeError):
            commands[name] = broken(f"{path}: the steps of field {name!r} differ in shape")
            continue
        state = [columns.get(owner + part) for part in ("joint_positions", "gripper_open")]
        parts = [part.array.reshape(len(steps), -1) for part in state if isinstance(part, ArrayColumn)]
        if isinstance(state[0], ArrayColumn) and sum(part.shape[1] for part in parts) >= values.shape[1]:
            filled = np.hstack(parts)[:, : values.shape[1]].astype(np.float64)
        else:  # without joint positions, repeat the latest command
            filled = values[np.maximum(np.searchsorted(list(given), range(len(steps)), "right") - 1, 0)]
        filled[list(given)] = values
        commands[name] = ArrayColumn(filled)
    return commands
