"""Recognises images, and resizes them by averaging over areas. Each export's runner.py holds this module.

The weights are whole numbers that add up to `TOTAL`, and integer images are rounded after each axis. So every
sum of 8-bit or 16-bit pixels is exact in float32, whichever library or device computes it.
"""

import re
from functools import lru_cache

import numpy as np

TOTAL = 256

_SMALLEST_IMAGE = 16  # pixels per side; anything smaller is a grid of numbers
_MOST_CHANNELS = 15
_IMAGE_WORDS = re.compile(r"depth|mask|image|img|rgb|pixel|cam|frame", re.IGNORECASE)


def layout_of(name: str, shape: tuple[int, ...], dtype: np.dtype | str) -> str | None:
    """`HWC`, `CHW` or `HW` if a numeric field holds images, else None."""
    large = [side >= _SMALLEST_IMAGE for side in shape]
    if len(large) == 3 and large[0] and large[1] and shape[2] <= _MOST_CHANNELS:
        return "HWC"
    if len(large) == 3 and large[1] and large[2] and shape[0] <= _MOST_CHANNELS:
        return "CHW"
    if large == [True, True] and (dtype == "uint8" or _IMAGE_WORDS.search(name)):
        return "HW"
    return None


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


@lru_cache
def taps(source: int, target: int, nearest: bool) -> tuple[np.ndarray, np.ndarray]:
    """For one axis, the `[taps, target]` source pixels that make up each new pixel, and their weights."""
    new = np.arange(target)
    if nearest:
        return ((2 * new + 1) * source // (2 * target))[None], np.full((1, target), TOTAL)
    first = new * source // target
    count = int((-(-(new + 1) * source // target) - first).max())
    edges = first + np.arange(count + 1)[:, None]
    covered = np.clip(edges * target - new * source, 0, source)  # of the new pixel, up to each edge
    weights = np.diff((2 * TOTAL * covered + source) // (2 * source), axis=0)
    return np.minimum(edges[:-1], source - 1), weights


def resized(frame: np.ndarray, layout: str, size: tuple[int, int], nearest: bool) -> np.ndarray:
    """The frame with this height and width. `nearest` is for masks, whose ids must not be averaged."""
    if layout == "CHW":
        return np.stack([resized(plane, "HW", size, nearest) for plane in frame])
    height, width = size
    # Each axis is brought to the front, so that a tap copies whole rows.
    rows = _resized_rows(frame.reshape(len(frame), -1), height, nearest)
    columns = _resized_rows(np.ascontiguousarray(rows.T).reshape(frame.shape[1], -1), width, nearest)
    return columns.reshape(-1, height).T.reshape(height, width, *frame.shape[2:])


def _resized_rows(rows: np.ndarray, count: int, nearest: bool) -> np.ndarray:
    if len(rows) == count:
        return rows
    places, weights = taps(len(rows), count, nearest)
    if nearest:
        return rows[places[0]]
    kind = np.uint16 if rows.dtype == np.uint8 else np.float32
    total = np.einsum("tr,trc->rc", weights.astype(kind), rows[places].astype(kind))
    return total / TOTAL if rows.dtype.kind == "f" else ((total + TOTAL // 2) // TOTAL).astype(rows.dtype)
