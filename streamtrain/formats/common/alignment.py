"""Turning the arrays stored for an episode into fields with one row per step."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from streamtrain.data.columns import Column, Rows
from streamtrain.data.defaults import action_fields, role
from streamtrain.data.fields import FieldSpec
from streamtrain.formats.common.columns import Deferred, Repeated, TimeLast, as_text
from streamtrain.formats.filetypes.images import as_frames

TIME_LAST_ADVICE = (
    "The arrays seem to have time on their last axis. If so, give --format-options time_axis=-1."
)

_PER_EPISODE_NAME = re.compile(
    r"intrinsic|extrinsic|calib|distortion|camera_matrix"
    r"|(^|[/_])(goal|init|initial|meta|metadata|config)($|[/_])",
    re.IGNORECASE,
)
_OBSERVED = re.compile(r"(obs|observations?)[/._]", re.IGNORECASE)
_MATRIX_SHAPES = ((3, 3), (3, 4), (4, 4))
_LONGEST_VECTOR = 16  # the most values that a vector can have to count as per-episode by shape alone
_SHORTEST_IMAGE_BYTES = 64


class Rule(Enum):
    AS_STORED = auto()  # also for a wrong number of rows, which is reported if the field is asked for
    WITHOUT_LAST = auto()
    WITHOUT_FIRST = auto()
    PER_EPISODE = auto()
    LEFT_OUT = auto()  # neither numbers, text nor frames


@dataclass(frozen=True)
class Plan:
    """How many steps an episode has, and how each stored array maps to them."""

    length: int
    rules: dict[str, Rule]

    def named(self, rule: Rule) -> list[str]:
        return [name for name in self.rules if self.rules[name] is rule]


def plan_rows(stored: Mapping[str, Column], dummy_first_action: bool = False) -> Plan:
    """Choose a rule for each array from names and shapes alone. A `Deferred` column is not evaluated."""
    located = {name: column for name, column in stored.items() if not isinstance(column, Deferred)}
    usable = {name: column for name, column in located.items() if _is_usable(column.dtype)}
    rows = _step_rows(usable)
    rules = {name: Rule.LEFT_OUT if name in located else Rule.AS_STORED for name in stored}
    for name, column in usable.items():
        if _is_per_episode(name, column, rows):
            rules[name] = Rule.PER_EPISODE
        elif dummy_first_action and column.shape[0] == rows > 0:
            rules[name] = Rule.WITHOUT_FIRST if follows_action(name) else Rule.WITHOUT_LAST
        elif column.shape[0] == rows + 1 and not dummy_first_action and not follows_action(name):
            rules[name] = Rule.WITHOUT_LAST
        else:
            rules[name] = Rule.AS_STORED
    return Plan(max(rows - dummy_first_action, 0), rules)


def apply_plan(
    plan: Plan, stored: Mapping[str, Column], path: str, swap_jpeg: bool = False
) -> dict[str, Column]:
    """The episode's fields, with frames and text decoded on demand."""

    def finished(name: str) -> Column:
        column, rule = decoded(stored[name], f"{path}: field {name!r}", swap_jpeg), plan.rules[name]
        if rule is Rule.AS_STORED:
            return column
        if rule is Rule.PER_EPISODE:
            return Repeated(column, plan.length)
        first = int(rule is Rule.WITHOUT_FIRST)
        return Rows(column, first, first + plan.length)

    fields: dict[str, Column] = {}
    for name, rule in plan.rules.items():
        column = stored[name]
        if rule is Rule.AS_STORED and (isinstance(column, Deferred) or not _may_be_encoded(column)):
            fields[name] = column
        elif rule is not Rule.LEFT_OUT:
            fields[name] = Deferred(finished, name)
    return fields


def with_time_first(stored: Mapping[str, Column]) -> dict[str, Column]:
    """Move the time axis of `(..., T)` arrays to the front. Images that have it there already are kept."""
    arrays = {name: it for name, it in stored.items() if not isinstance(it, Deferred) and it.shape}
    lengths = Counter(it.shape[-1] for it in arrays.values() if len(it.shape) <= 2)
    actions = [arrays[name].shape[-1] for name in actions_among(arrays)]
    rows = actions[0] if actions else max(lengths, key=lambda it: (lengths[it], it), default=0)

    def has_time_last(shape: tuple[int, ...]) -> bool:
        first, last = (side in (rows, rows + 1) for side in (shape[0], shape[-1]))
        return len(shape) > 1 and last and not (first and len(shape) > 2)

    moved = {name: TimeLast(it) for name, it in arrays.items() if has_time_last(it.shape)}
    return {**stored, **moved}


def seems_time_last(stored: Mapping[str, Column]) -> bool:
    """Whether the action, or else every table of numbers, is much wider than it is long."""
    arrays = {name: it for name, it in stored.items() if not isinstance(it, Deferred)}
    shapes = [arrays[name].shape for name in actions_among(arrays) or arrays if len(arrays[name].shape) == 2]
    return bool(shapes) and all(width >= max(2 * rows, _LONGEST_VECTOR) for rows, width in shapes)


def actions_among(stored: Mapping[str, Column]) -> tuple[str, ...]:
    named = {name: column for name, column in stored.items() if role(name) == "action"}
    located = {name: column for name, column in named.items() if not isinstance(column, Deferred)}
    return action_fields({name: FieldSpec(c.shape[1:], c.dtype) for name, c in located.items() if c.shape})


def follows_action(name: str) -> bool:
    """Whether a field is the action or its result, of which there is none for the final observation."""
    if _OBSERVED.match(name):
        return False
    return role(name) in ("action", "reward", "flag", "future") or name in ("is_last", "logprob")


def holds_bytes(column: Column) -> bool:
    """Whether each row is a run of bytes that could be an encoded frame."""
    if isinstance(column, Deferred):
        return False
    if len(column.shape) == 2:
        return column.shape[1] >= _SHORTEST_IMAGE_BYTES and column.dtype == np.uint8
    return isinstance(_vlen(column.dtype), np.dtype)


def _step_rows(columns: Mapping[str, Column]) -> int:
    """The number of steps: the action's row count or, without an action, the most common row count."""
    for name in actions_among(columns):
        return columns[name].shape[0]
    arrays = {name: column for name, column in columns.items() if column.shape}
    counts = Counter(c.shape[0] for name, c in arrays.items() if not _PER_EPISODE_NAME.search(name))
    rows = max(counts, key=lambda rows: (rows > 1, counts[rows], rows), default=0)
    return rows - 1 if rows > 2 and rows - 1 in counts else rows


def _is_per_episode(name: str, column: Column, rows: int) -> bool:
    shape, kind = column.shape, role(name)
    if not shape:
        return True
    if shape[0] in (rows, rows + 1):
        # Three steps must not turn a 3x3 calibration matrix into three vectors.
        return shape in _MATRIX_SHAPES and "goal" not in name and bool(_PER_EPISODE_NAME.search(name))
    if _is_text(column.dtype):
        return True
    if _PER_EPISODE_NAME.search(name):
        # With nearly a row per step, it is more likely a per-step field that has lost some rows.
        return shape[0] == 1 or shape in _MATRIX_SHAPES or len(shape) == 1 or abs(shape[0] - rows) > rows / 4
    if kind in ("action", "observation", "future"):
        return False
    short_vector = kind == "other" and len(shape) == 1 and shape[0] <= min(_LONGEST_VECTOR, rows / 2)
    return shape[0] == 1 or shape in _MATRIX_SHAPES or short_vector


def _vlen(dtype: np.dtype) -> object:
    """The item type that h5py records for an object array: `str`, `bytes`, or arrays of a dtype."""
    return dtype.metadata.get("vlen") if dtype.metadata else None


def _is_usable(dtype: np.dtype) -> bool:
    return _is_text(dtype) or dtype.kind in "biuf" or _vlen(dtype) == np.uint8


def _is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "SU" or isinstance(_vlen(dtype), type)


def _may_be_encoded(column: Column) -> bool:
    return column.dtype.kind in "SO" or holds_bytes(column)


def decoded(column: Column, label: str, swap_jpeg: bool = False) -> Column:
    """Decode JPEG or PNG rows to images, and byte strings to text. Other columns are returned unchanged."""
    if not _may_be_encoded(column) or not _is_usable(column.dtype):
        return column
    one_per_row = len(column.shape) == (2 if column.dtype == np.uint8 else 1) and column.shape[0] > 0
    frames = as_frames(column, label, swap_jpeg) if one_per_row else None
    return frames or (column if column.dtype == np.uint8 else as_text(column))
