"""A moving average of the weights, which is what gets evaluated and deployed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

# The decay after n updates is at most (1 + n) / (this + n), so the initial weights are soon forgotten.
_WARM_UP = 10


class MovingAverage:
    """An exponential moving average of the trainable weights. Without a `decay`, it does nothing."""

    def __init__(self, model: keras.Model, decay: float | None) -> None:
        self._decay = decay
        self._weights = model.trainable_weights if decay else []
        self.variables = [
            keras.Variable(weight.numpy(), trainable=False, name="average") for weight in self._weights
        ]

    def update(self, updates: Any) -> None:
        """Move the average towards the weights. This runs inside the compiled update."""
        if self._decay:
            count = tf.cast(updates, tf.float32)
            rate = 1 - tf.minimum(self._decay, (1 + count) / (_WARM_UP + count))
            for average, weight in zip(self.variables, self._weights, strict=True):
                average.value.assign_add((weight.value - average.value) * tf.cast(rate, weight.dtype))

    def swap(self) -> None:
        for average, weight in zip(self.variables, self._weights, strict=True):
            held = tf.identity(weight.value)
            weight.assign(average.value)
            average.assign(held)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
