"""The base class of training losses."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

REAL, TARGET = "(real steps)", "(target steps)"  # keys of a batch's bool [B, T] masks


class Term(NamedTuple):
    """A loss or metric, with one value per target step and none for padding."""

    values: Any  # [N]
    rows: Any  # [N], the row of the batch that each value belongs to
    counted: Any = None  # bool [N], if some values only fill the term up to a fixed size

    def sum_and_count(self) -> tuple[Any, Any]:
        values = tf.cast(self.values, tf.float64)
        if self.counted is None:
            return tf.reduce_sum(values), tf.size(values)
        return tf.reduce_sum(tf.where(self.counted, values, 0)), tf.reduce_sum(
            tf.cast(self.counted, tf.int32)
        )


class Objective:
    """The loss that training minimises, with its metrics. Behaviour cloning and each algorithm have one.

    Attributes:
        weights: each term's weight in the loss, by name, in order; 0 for a metric.
        trained: a layer that holds the model and any other network that the loss runs; None if there is none.
        own_variables: the variables outside the model that checkpoints must save.
        fixed_shape: the rows and the most target steps in a row of a training batch, if the terms' shapes
            then depend on no value, so that XLA can compile the update.
    """

    weights: dict[str, float]
    trained: keras.Layer | None = None
    own_variables: Sequence[keras.Variable] = ()
    fixed_shape: tuple[int, int] | None = None

    @property
    def reported(self) -> list[str]:
        """The names of all values that `means` may return."""
        return ["loss", *self.weights]

    def __call__(self, batch: Mapping[str, Any], training: bool) -> tuple[dict[str, Term], dict[str, Any]]:
        """Compute the terms for a batch, and any `[B, T, ...]` predictions to plot."""
        raise NotImplementedError

    def means(self, totals: np.ndarray) -> dict[str, float]:
        """The `loss` and the mean of each term that has any steps, from `[2, terms]` sums and counts."""
        means = {
            name: float(total / count)
            for name, total, count in zip(self.weights, *totals, strict=True)
            if count
        }
        loss = sum(self.weights[name] * mean for name, mean in means.items() if self.weights[name])
        return {"loss": float(loss), **means}
