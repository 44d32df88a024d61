"""float64 arithmetic from float32 operations, for LiteRT, which can only convert and reshape float64.

The model normalises a field such as a Unix timestamp in float64, and an export must do the same. Each value
is held as the sum of two float32 numbers, which gives about 14 digits.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

_LAST_PLACE = 2.0**-52  # of a float64 between 1 and 2
_FRACTION_BITS = 23  # of a float32


class Pair(NamedTuple):
    high: Any  # the nearest float32
    low: Any  # the rest


def constant(values: np.ndarray) -> Pair:
    high = values.astype(np.float32)
    rest = np.subtract(values, high, out=np.zeros(values.shape), where=np.isfinite(high))
    return Pair(tf.constant(high), tf.constant(rest.astype(np.float32)))


def split(values: Any) -> Pair:
    """Split a tensor of any dtype into a pair."""
    high = tf.cast(values, tf.float32)
    if values.dtype == tf.float64:  # the bits of neighbouring floats are consecutive integers
        places = tf.cast(_bits(values) - _bits(tf.cast(high, tf.float64)), tf.float32)
        return Pair(high, _barrier(places * _LAST_PLACE) * _power_below(high, places < 0))
    if values.dtype.is_integer:
        return Pair(high, tf.cast(tf.cast(values, tf.int64) - tf.cast(high, tf.int64), tf.float32))
    return Pair(high, tf.zeros_like(high))


def joined(pair: Pair) -> Any:
    power = _power_below(pair.high, pair.low * pair.high < 0)
    places = _barrier(pair.low / tf.where(tf.equal(power, 0), 1.0, power)) / _LAST_PLACE
    return tf.bitcast(_bits(tf.cast(pair.high, tf.float64)) + tf.cast(places, tf.int64), tf.float64)


def add(a: Pair, b: Pair) -> Pair:
    rough = _exact_sum(a.high, b.high)
    return _exact_sum(rough.high, _barrier(rough.low + a.low + b.low))


def subtract(a: Pair, b: Pair) -> Pair:
    return add(a, Pair(-b.high, -b.low))


def multiply(a: Pair, b: Pair) -> Pair:
    """Dekker's product: halves of 12 bits multiply exactly, which gives what the rounding lost."""
    product = _barrier(a.high * b.high)
    lost = -product
    for first, second in itertools.product(_halves(a.high), _halves(b.high)):
        lost = _barrier(lost + _barrier(first * second))
    return _exact_sum(product, _barrier(lost + _barrier(a.high * b.low + a.low * b.high)))


def _halves(values: Any) -> tuple[Any, Any]:
    top = _cut(values, 12)
    return top, _barrier(values - top)


def _exact_sum(a: Any, b: Any) -> Pair:
    """Knuth's two-sum: the rounded sum, and what the rounding lost."""
    total = _barrier(a + b)
    of_b = _barrier(total - a)
    return Pair(total, _barrier(a - _barrier(total - of_b)) + _barrier(b - of_b))


def _barrier(values: Any) -> Any:
    """Return the values unchanged, but stop a converter from regrouping the arithmetic around them."""
    return tf.maximum(values, float(np.finfo(np.float32).min))


def _bits(doubles: Any) -> Any:
    return tf.bitcast(doubles, tf.int64)


def _cut(values: Any, last_bits: int, less: Any = 0) -> Any:
    """Clear the last bits of each float32, after subtracting `less` from its bits."""
    bits = tf.bitcast(values, tf.int32) - less
    return tf.bitcast(bits - bits % (1 << last_bits), tf.float32)


def _power_below(values: Any, inward: Any) -> Any:
    """The largest power of two up to each magnitude (below it, where `inward`), with the value's sign."""
    return _cut(values, _FRACTION_BITS, tf.cast(inward, tf.int32))
