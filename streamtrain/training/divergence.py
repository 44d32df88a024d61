"""Notices weights that have diverged, before they are saved."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from streamtrain.errors import StreamtrainError, listing
from streamtrain.stream.batch import Batch, excerpt
from streamtrain.training.ema import MovingAverage
from streamtrain.training.step import MeasureStep, Update

_ROWS, _STEPS = 2, 8  # of a batch, on which the weights are tried
_EXPLODED = 1000


class DivergenceError(StreamtrainError):
    """The loss or the weights are no longer finite. `after_updates`: so the learning rate may be at fault."""

    def __init__(self, message: str, after_updates: bool) -> None:
        super().__init__(message)
        self.after_updates = after_updates


def check_update(result: Update, number: int, keys: Sequence[str]) -> None:
    if not (math.isfinite(result.loss) and math.isfinite(result.gradient_norm)):
        remedy = ", or lower --learning-rate" if number > 1 else ", and any loss or model of your own"
        raise DivergenceError(
            f"the loss is not finite at update {number} (loss {result.loss:g}, gradient "
            f"norm {result.gradient_norm:g}), on these episodes: {listing(dict.fromkeys(keys), 64)}. "
            f"Check them and augment() for extreme values{remedy}.",
            number > 1,
        )


def has_exploded(loss: float, first_loss: float) -> bool:
    """Whether weights are so far gone that a lower learning rate would not bring them back."""
    return abs(loss) > _EXPLODED * max(1, abs(first_loss))


class WeightCheck:
    """An update's loss is that of the weights before it, so the newest weights need a check of their own."""

    def __init__(self, model: keras.Model, measure: MeasureStep, average: MovingAverage) -> None:
        self._model, self._measure, self._average = model, measure, average
        self.batch: Batch | None = None

    def keep_part_of(self, batch: Batch) -> None:
        self.batch = excerpt(batch, _ROWS, _STEPS)

    def __call__(self, update: int) -> float:
        """Raise if the weights have diverged. Otherwise return their loss, or NaN before the first update."""
        if self.batch is None:
            return math.nan
        losses = [self._loss(self.batch)]
        if self._average.variables:
            with self._average.applied():
                losses.append(self._loss(self.batch))
        if not all(map(math.isfinite, losses)):
            raise DivergenceError(
                f"the weights have diverged by update {update}: the model gives values that are not finite, "
                "so they are not saved. Lower --learning-rate.",
                after_updates=True,
            )
        return losses[0]

    def _loss(self, batch: Batch) -> float:
        """NaN if a weight or a prediction is not finite."""
        if not all(np.isfinite(weight.numpy()).all() for weight in self._model.trainable_weights):
            return math.nan
        totals, predictions = self._measure(batch)
        loss = self._measure.objective.means(totals.sum(axis=0))["loss"]
        values = (it.numpy()[batch.mask] for it in predictions.values())
        return loss if all(np.isfinite(it).all() for it in values) else math.nan
