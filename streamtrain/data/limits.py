"""Limits on the memory and time that reading a file may take. A damaged header can claim any size."""

import math
import os
from collections.abc import Sequence

import numpy as np

from streamtrain.errors import StreamtrainError
from streamtrain.units import format_bytes, parse_bytes

_VARIABLE = "STREAMTRAIN_MAX_BYTES"
_DEFAULT_LIMIT = 8 << 30
MAX_STEPS = 100_000_000  # in one episode
MAX_PIXELS = 2**26  # per frame, twice 8K, for decoders that allocate on their own
MAX_ARRAYS = 2000  # in a pickled episode or a Zarr store, and the links to follow again in an HDF5 group
MAX_DEPTH = 32  # of nested groups, lists and dicts

# A file may hold this much whatever its size. Beyond that, its size must make the claim believable.
_FREE_ROWS, _FREE_EPISODES, _FREE_ITEMS, _FREE_BYTES = 5_000_000, 100_000, 1_000_000, 256 << 20
_ITEMS_PER_BYTE = 20
_MOST_COMPRESSION = 2000  # twice what gzip can reach


def _limit() -> int:
    try:
        return parse_bytes(os.environ[_VARIABLE]) if os.environ.get(_VARIABLE) else _DEFAULT_LIMIT
    except ValueError as error:
        raise StreamtrainError(f"{_VARIABLE} must be {error}") from None


def check_size(what: str, size: int) -> None:
    """Reject a size that a file claims, before allocating it. `what` names the file or field."""
    if size < 0:
        raise StreamtrainError(f"{what} claims a negative size, so it is damaged")
    if size > 1 << 20 and size > (limit := _limit()):
        raise StreamtrainError(
            f"{what} would take {format_bytes(size)}, above the limit of {format_bytes(limit)} for one read. "
            f"If the file is intact, use --window, or raise the limit with {_VARIABLE}."
        )


def check_claim(what: str, shape: Sequence[int], itemsize: int, file_bytes: int) -> None:
    """Reject an array that is far larger than its file. An empty axis counts as one value."""
    _check_against_file(what, shape[0] if shape else 1, "rows", max(_FREE_ROWS, file_bytes), file_bytes)
    size = itemsize * math.prod(max(side, 1) for side in shape)
    _check_against_file(what, size, "bytes", max(_FREE_BYTES, _MOST_COMPRESSION * file_bytes), file_bytes)


def check_episode_count(what: str, count: int, file_bytes: int) -> None:
    _check_against_file(what, count, "episodes", max(_FREE_EPISODES, file_bytes), file_bytes)


def check_array_count(what: str, count: int) -> None:
    if count > MAX_ARRAYS:
        raise StreamtrainError(f"{what} has more arrays and groups than the limit of {MAX_ARRAYS:,}")


def check_depth(what: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise StreamtrainError(f"{what} is nested more deeply than the limit of {MAX_DEPTH} levels")


def check_expansion(what: str, value: object, file_bytes: int) -> None:
    """Reject nested lists and dicts that refer to the same parts so often that a walk would never end."""
    totals: dict[int, tuple[int, int]] = {}

    def total(part: object, depth: int) -> tuple[int, int]:
        """The number of items in a part, and the bytes of its arrays."""
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            return 1, part.nbytes
        if not isinstance(part, dict | list | tuple | np.ndarray):
            return 1, 0
        if id(part) not in totals:
            check_depth(what, depth)
            inner = (
                part.values()
                if isinstance(part, dict)
                else part.flat
                if isinstance(part, np.ndarray)
                else part
            )
            found = [total(item, depth + 1) for item in inner]
            totals[id(part)] = 1 + sum(items for items, _ in found), sum(size for _, size in found)
        return totals[id(part)]

    items, size = total(value, 0)
    most = max(_FREE_ITEMS, _ITEMS_PER_BYTE * file_bytes)
    _check_against_file(what, items, "items through shared references", most, file_bytes)
    check_claim(what, (), size, file_bytes)


def _check_against_file(what: str, count: int, unit: str, most: int, file_bytes: int) -> None:
    if count > most and _limit() <= _DEFAULT_LIMIT:
        raise StreamtrainError(
            f"{what} claims {count:,} {unit}, above the limit of {most:,} for {format_bytes(file_bytes)} of "
            f"stored data. If the file is intact, lift the limit by setting {_VARIABLE} above "
            f"{format_bytes(_DEFAULT_LIMIT)}."
        )
