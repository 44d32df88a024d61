"""float64 arithmetic from float32 operations, for LiteRT, which can only convert and reshape float64.

A field such as a time since 1970 is normalised in float64, and an export has to do as the model did. A value
is held as the sum of two float32 numbers, which is good for about 14 digits.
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
    """From a tensor of any dtype."""
    high = tf.cast(values, tf.float32)
    if values.dtype == tf.float64:  # neighbouring floats are neighbouring integers
        places = tf.cast(_bits(values) - _bits(tf.cast(high, tf.float64)), tf.float32)
        return Pair(high, _fixed(places * _LAST_PLACE) * _power_below(high, places < 0))
    if values.dtype.is_integer:
        return Pair(high, tf.cast(tf.cast(values, tf.int64) - tf.cast(high, tf.int64), tf.float32))
    return Pair(high, tf.zeros_like(high))


def joined(pair: Pair) -> Any:
    power = _power_below(pair.high, pair.low * pair.high < 0)
    places = _fixed(pair.low / tf.where(tf.equal(power, 0), 1.0, power)) / _LAST_PLACE
    return tf.bitcast(_bits(tf.cast(pair.high, tf.float64)) + tf.cast(places, tf.int64), tf.float64)


def add(a: Pair, b: Pair) -> Pair:
    rough = _exact_sum(a.high, b.high)
    return _exact_sum(rough.high, _fixed(rough.low + a.low + b.low))


def subtract(a: Pair, b: Pair) -> Pair:
    return add(a, Pair(-b.high, -b.low))


def multiply(a: Pair, b: Pair) -> Pair:
    """Dekker's product: halves of 12 bits multiply exactly, which gives what the rounding lost."""
    product = _fixed(a.high * b.high)
    lost = -product
    for first, second in itertools.product(_halves(a.high), _halves(b.high)):
        lost = _fixed(lost + _fixed(first * second))
    return _exact_sum(product, _fixed(lost + _fixed(a.high * b.low + a.low * b.high)))


def _halves(values: Any) -> tuple[Any, Any]:
    top = _cut(values, 12)
    return top, _fixed(values - top)


def _exact_sum(a: Any, b: Any) -> Pair:
    """Knuth's two-sum: the rounded sum, and what the rounding lost."""
    total = _fixed(a + b)
    of_b = _fixed(total - a)
    return Pair(total, _fixed(a - _fixed(total - of_b)) + _fixed(b - of_b))


def _fixed(values: Any) -> Any:
    """The same values, but no converter can regroup the arithmetic on either side, and so undo all this."""
    return tf.maximum(values, float(np.finfo(np.float32).min))


def _bits(doubles: Any) -> Any:
    return tf.bitcast(doubles, tf.int64)


def _cut(values: Any, last_bits: int, less: Any = 0) -> Any:
    bits = tf.bitcast(values, tf.int32) - less
    return tf.bitcast(bits - bits % (1 << last_bits), tf.float32)


def _power_below(values: Any, inward: Any) -> Any:
    """The power of two at or under each size, with its sign. Where `inward`, strictly under it."""
    return _cut(values, _FRACTION_BITS, tf.cast(inward, tf.int32))
