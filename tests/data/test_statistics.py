import statistics
from functools import reduce

import numpy as np
import pytest

from streamtrain.data.statistics import Moments

rng = np.random.default_rng(0)
COLUMNS = {
    "uint8": rng.integers(200, 256, 1000).astype(np.uint8),
    "int64": rng.integers(-(2**62), 2**62, 1000),
    "bool": rng.random(1000) < 0.3,
    "float16": rng.uniform(3e4, 6e4, 1000).astype(np.float16),
    "offset float32": (1e6 + rng.normal(size=1000)).astype(np.float32),
    "offset float64": 1e9 + 1e-2 * rng.normal(size=1000),
    "huge": 1e200 * rng.normal(size=1000),
    "tiny": 1e-200 * rng.normal(size=1000),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_merged_moments_match_exact_arithmetic(name):
    column = COLUMNS[name]
    merged = reduce(Moments.merged, map(Moments.of, np.split(column[:, None], [1, 10, 400])))
    values = [float(value) for value in column]
    spread = statistics.pstdev(values)
    assert merged.count == 1000
    assert merged.mean[0] == pytest.approx(statistics.mean(values), rel=1e-15, abs=1e-12 * spread)
    assert merged.std[0] == pytest.approx(spread, rel=1e-6, abs=0)
    assert (merged.low[0], merged.high[0]) == (min(values), max(values))
    assert not merged.constant[0]


def test_nearly_constant_columns_are_detected():
    rows = np.stack([np.full(50, 0.7), 1e-9 * rng.normal(size=50), 1e-3 * rng.normal(size=50)], axis=1)
    assert Moments.of(rows).constant.tolist() == [True, True, False]
