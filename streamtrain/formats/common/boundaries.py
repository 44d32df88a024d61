"""Where episodes end in arrays that hold many of them end to end.

An episode's end is exclusive: it is the number of the next episode's first row.
"""

import math
from collections.abc import Sequence

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.columns import Deferred, read_whole
from streamtrain.formats.filetypes.named_arrays import Stored

TIMEOUT_FLAGS = ("timeouts", "timeout", "truncated", "truncateds", "truncation", "truncations")
TERMINAL_FLAGS = ("terminals", "terminal", "terminated", "terminateds", "termination", "terminations")
END_FLAGS = (*TIMEOUT_FLAGS, *TERMINAL_FLAGS, "done", "dones", "is_last", "is_terminal")
_START_FLAGS = ("episode_starts", "episode_start", "is_first")
_EPISODE_NUMBERS = ("episode_index", "episode_idx", "episode_id", "episode_ids", "episode", "traj_id")
_END_TABLES = ("episode_ends", "meta/episode_ends")
_LENGTH_TABLES = ("episode_lengths", "traj_lengths")
_OBSERVATIONS = ("observations", "observation", "obs", "states", "state")

_BLOCK_BYTES = 2**22
_LARGEST_VECTOR_BYTES = 2**12


def named(stored: Stored, names: Sequence[str]) -> list[str]:
    """The arrays of the file whose names are in `names`, ignoring case."""
    return [name for name in stored if name.lower() in names]


def is_imitation(stored: Stored) -> bool:
    return {"indices", "acts"} <= stored.keys()


def tables(stored: Stored) -> list[str]:
    """The arrays that have a row per episode, even if there are as many episodes as steps."""
    own = ("indices", "terminal") if is_imitation(stored) else ()
    return named(stored, (*own, *_END_TABLES, *_LENGTH_TABLES, "episode_returns"))


def declared_ends(stored: Stored, rows: int, path: str) -> np.ndarray | None:
    """The episode ends from a table, from flags on first rows or from episode numbers; None without these."""
    if is_imitation(stored):
        return _checked(np.append(_table(stored, "indices", path), rows), "indices", rows, path)
    for name in named(stored, _END_TABLES + _LENGTH_TABLES):
        table = _table(stored, name, path)
        return _checked(table if name.lower() in _END_TABLES else np.cumsum(table), name, rows, path)
    for name in named(stored, _START_FLAGS):
        return ends_after(np.append(_per_row(stored, name, rows, path)[1:] != 0, True)[:rows])
    for name in named(stored, _EPISODE_NUMBERS):
        if stored[name].shape in ((rows,), (rows, 1)) and stored[name].dtype.kind in "iuf":
            numbers = _per_row(stored, name, rows, path)
            return ends_after(np.append(numbers[1:] != numbers[:-1], True)[:rows])
    return None


def flagged(stored: Stored, names: Sequence[str], rows: int, path: str) -> np.ndarray:
    """Bool [rows]: where any of these flags is set."""
    flags = [_per_row(stored, name, rows, path) != 0 for name in names]
    return np.any(flags, axis=0) if flags else np.broadcast_to(False, rows)


def jumps(stored: Stored, rows: int, images: bool = False) -> np.ndarray | None:
    """Bool [rows]: where the next observation is not the following row's. None if they cannot be compared.

    Both arrays are read in full, so only vectors are compared unless `images` is set.
    """
    pairs = [
        (column, later)
        for name, column in stored.items()
        if name.lower().partition("/")[0] in _OBSERVATIONS and (later := stored.get(f"next_{name}"))
        if _is_numeric(column) and _is_numeric(later) and column.shape == later.shape
        if column.shape[:1] == (rows,) and (images or _row_bytes(column) <= _LARGEST_VECTOR_BYTES)
    ]
    if not pairs:
        return None
    found = np.zeros(rows, bool)
    for column, later in pairs:
        step = max(_BLOCK_BYTES // max(_row_bytes(column), 1), 1)
        for start in range(0, rows - 1, step):
            stop = min(start + step, rows - 1)
            # One of the two may have been rounded to float32.
            same = np.isclose(
                later.read(start, stop), column.read(start + 1, stop + 1), 1e-6, 1e-9, equal_nan=True
            )
            found[start:stop] |= ~same.all(axis=tuple(range(1, same.ndim)))
    return found


def ends_after(last_rows: np.ndarray) -> np.ndarray:
    """The episode ends for flags on last rows. Rows after the last flag are a truncated episode."""
    ends = np.flatnonzero(last_rows[:-1]) + 1
    return np.append(ends, len(last_rows)) if len(last_rows) else ends


def limited(ends: np.ndarray, max_steps: int) -> np.ndarray:
    """Add an end wherever an episode reaches `max_steps`. The count restarts with each episode."""
    starts = np.append(0, ends[:-1])
    long = ends - starts > max_steps
    more = [np.arange(a + max_steps, b, max_steps) for a, b in zip(starts[long], ends[long], strict=True)]
    return np.sort(np.concatenate([ends, *more]))


def _per_row(stored: Stored, name: str, rows: int, path: str) -> np.ndarray:
    column = stored[name]
    if column.shape not in ((rows,), (rows, 1)) or column.dtype.kind not in "biuf":
        raise StreamtrainError(
            f"{path}: field {name!r} has the shape {list(column.shape)}, but to mark episodes it needs one "
            f"number for each of the {rows} rows. To cut by another, use --format-options end_flags=NAME."
        )
    return column.read().ravel()


def _table(stored: Stored, name: str, path: str) -> np.ndarray:
    table = read_whole(stored[name]).ravel() if stored[name].dtype.kind in "iuf" else None
    if table is None or not ((abs(table) < 2.0**62) & (table == np.trunc(table))).all():
        raise StreamtrainError(f"{path}: field {name!r} should hold whole numbers of rows")
    return table.astype(np.int64)


def _checked(ends: np.ndarray, name: str, rows: int, path: str) -> np.ndarray:
    if (np.diff(ends, prepend=0) < 0).any() or (ends > rows).any():
        raise StreamtrainError(f"{path}: field {name!r} does not cut the {rows} rows into episodes in order")
    return ends if len(ends) and ends[-1] == rows else np.append(ends, rows)


def _is_numeric(column: Column) -> bool:
    return not isinstance(column, Deferred) and column.dtype.kind in "biuf"


def _row_bytes(column: Column) -> int:
    return math.prod(column.shape[1:]) * column.dtype.itemsize
