"""What an update minimises."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

REAL, TARGET = "(real steps)", "(target steps)"  # bool [B, T] beside the fields of a batch


class Term(NamedTuple):
    """A loss or metric, with one value for each step that counts. Padding has none."""

    values: Any  # [N]
    rows: Any  # [N], the row of the batch that each value belongs to


class Objective:
    """What is minimised. Behaviour cloning is one; an algorithm supplies its own.

    Attributes:
        weights: each term's share in the loss, by name, in order; 0 for a metric.
        trained: a layer that holds the model and whatever else the loss runs, if anything.
        own_variables: those beyond the model's, for checkpoints.
    """

    weights: dict[str, float]
    trained: keras.Layer | None = None
    own_variables: Sequence[keras.Variable] = ()

    @property
    def reported(self) -> list[str]:
        """All that `means` may give."""
        return ["loss", *self.weights]

    def __call__(self, batch: Mapping[str, Any], training: bool) -> tuple[dict[str, Term], dict[str, Any]]:
        """The terms, and the `[B, T, ...]` predictions that are worth showing."""
        raise NotImplementedError

    def means(self, totals: np.ndarray) -> dict[str, float]:
        """`loss` and each term, from `[2, terms]` sums and counts. A term with no steps is left out."""
        means = {
            name: float(total / count)
            for name, total, count in zip(self.weights, *totals, strict=True)
            if count
        }
        loss = sum(self.weights[name] * mean for name, mean in means.items() if self.weights[name])
        return {"loss": float(loss), **means}
