"""How LIBERO's files differ from robomimic's: upside-down frames, and observations one row late."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from streamtrain.data.columns import Column, Mapped, Rows
from streamtrain.data.fields import FieldSpec, image_layout
from streamtrain.formats.common.alignment import follows_action
from streamtrain.formats.filetypes.hdf5 import attribute
from streamtrain.storage.files import COLUMN_BYTES, File, known

INPUTS = ("obs/agentview_rgb", "obs/eye_in_hand_rgb", "obs/joint_states", "obs/gripper_states")

_FRAMES = re.compile(r"rgb|image|depth|segmentation")


class Header(NamedTuple):
    """What the attributes of a file's `data` group say."""

    by_libero: bool
    upside_down: bool
    instruction: str | None


def header(file: File) -> Header:
    if cached := known.get((file, "libero")):
        return cached
    convention, problem = (attribute(file, "data", n) for n in ("macros_image_convention", "problem_info"))
    instruction = None
    with suppress(TypeError, ValueError, KeyError):
        words = json.loads(problem)["language_instruction"]
        instruction = "".join(words).strip('"')  # some files hold it quoted, or as a list of strings
    found = Header(convention is not None or problem is not None, convention == "opengl", instruction)
    return known.put((file, "libero"), found, 2 * COLUMN_BYTES)


def has_libero_fields(names: Collection[str]) -> bool:
    return sum(name in names for name in (*INPUTS, "obs/ee_states", "robot_states")) > 1 or INPUTS[0] in names


def upright(name: str, column: Column) -> Column:
    """Flip frames vertically. Any other field is returned unchanged."""
    layout = image_layout(name, FieldSpec(column.shape[1:], column.dtype))
    if not layout and not (len(column.shape) >= 3 and _FRAMES.search(name)):
        return column
    return Mapped(column, lambda frames: np.flip(frames, 2 if layout == "CHW" else 1))


def shifted(name: str, column: Column) -> Column:
    """Drop one row, so that the observation recorded after action t goes with action t+1.

    `states` moves with the actions: it is copied from the raw recording, where it precedes its action.
    """
    if not column.shape or not column.shape[0]:
        return column
    first = int(follows_action(name) or name == "states")
    return Rows(column, first, first + column.shape[0] - 1)
