"""`constant`: a field or a column that never changes in the whole dataset."""

from collections.abc import Mapping

import numpy as np

from streamtrain.data.health.problems import Problem
from streamtrain.data.statistics import CONSTANT_STD
from streamtrain.errors import listing


def judge(ranges: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> list[Problem]:
    whole, parts = [], []
    for name, ends in ranges.items():
        low, high = (np.asarray(end, np.float64) for end in ends)
        still = high - low <= CONSTANT_STD * min(1.0, max(np.abs(low).max(), np.abs(high).max()))
        if still.all():
            whole.append(name)
        elif still.any():
            columns = listing(f"{name}{index}" for index in np.argwhere(still).tolist())
            parts.append(Problem(None, "constant", name, f"these columns never change: {columns}"))
    if whole:
        parts.insert(
            0, Problem(None, "constant", None, f"these fields never change: {listing(whole, len(whole))}")
        )
    return parts
