import numpy as np
import pytest
import tensorflow as tf

from streamtrain.exporting import float64

RNG = np.random.default_rng(0)
EDGES = [0.0, 1.0, -1.0, 1 - 1e-9, -2 + 1e-9, 4 + 1e-9, 1.7e9 + 0.001, 2.0**31 - 0.25]
A = np.concatenate([EDGES, RNG.normal(size=500) * 10.0 ** RNG.integers(-9, 12, 500)])
B = RNG.permutation(A)


def pair(values):
    return float64.split(tf.constant(values))


def test_a_value_keeps_14_digits():
    np.testing.assert_allclose(float64.joined(pair(A)), A, rtol=1e-14)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
def test_arithmetic_matches_float64(name):
    found, expected = float64.joined(getattr(float64, name)(pair(A), pair(B))), getattr(np, name)(A, B)
    size = np.abs(expected) if name == "multiply" else np.maximum(np.abs(A), np.abs(B))
    assert (np.abs(found - expected) <= size * 1e-13).all()
