"""`time gap`: dropped steps, or time that stands still or runs backwards."""

from collections.abc import Iterator

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.health.problems import Problem

_BLOCK_STEPS = 1 << 16
_GAP = 0.75  # of the usual interval, beyond it. One dropped step adds 1
_JITTERS = 6  # times the median deviation from the usual interval
_IRREGULAR = 0.25  # a log whose median deviation is a larger share of the interval has no rate


def check(key: str, field: str, column: Column, length: int) -> Iterator[Problem]:
    first, count = None, 0
    blocks = -(-length // _BLOCK_STEPS)
    for number in range(blocks if length > 3 else 0):
        start, stop = number * length // blocks, min(length, (number + 1) * length // blocks + 1)
        times = column.read(start, stop).ravel()
        times = times.astype(np.float64 if times.dtype.kind == "f" else np.int64)
        intervals = times[1:] - times[:-1]
        ordered = np.sort(intervals)
        usual = float(ordered[(len(ordered) - 1) // 2])
        if not usual >= 0 or not np.isfinite(ordered[-1]):  # a countdown, or no times at all
            continue
        if ordered[0] > 0 and ordered[-1] <= (1 + _GAP) * usual:
            continue
        odd = intervals < 0
        jitter = float(np.median(np.abs(intervals - usual)))
        # Times that are rounded to about the interval, as float32 rounds large ones, hide any gap.
        rounding = np.spacing(np.abs(times).max().astype(column.dtype)) if column.dtype.kind == "f" else 0
        if jitter < _IRREGULAR * usual and rounding < _IRREGULAR * usual:
            odd |= (intervals == 0) | (intervals > usual + max(_GAP * usual, _JITTERS * jitter))
        if first is None and odd.any():
            first = start + int(odd.argmax()) + 1, float(intervals[odd.argmax()]), usual
        count += int(odd.sum())
    if first:
        step, interval, usual = first
        what = f"advances by {interval:.4g} instead of {usual:.4g}" if interval else "stands still"
        what = f"runs backwards by {-interval:.4g}" if interval < 0 else what
        more = f", and is uneven at {count - 1} more step(s)" * (count > 1)
        yield Problem(
            key, "time gap", field, f"{field!r} {what} at step {step}{more}", column=field, step=step
        )
