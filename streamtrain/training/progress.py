"""How far a run has come, and the account of which episodes it has trained on."""

from dataclasses import dataclass, field

import numpy as np

from streamtrain.errors import listing
from streamtrain.runs.files import csv_text, publish_text
from streamtrain.runs.folder import RunFolder
from streamtrain.stream.batch import Batch, target_steps
from streamtrain.training.plan import Plan

EPISODE_COLUMNS = ("episode", "split", "steps", "digest", "steps_trained", "skipped")


@dataclass
class Progress:
    """Plain values, so that a checkpoint can hold them as JSON."""

    position: int = 0  # batches consumed; ahead of `update` only if whole batches were skipped
    update: int = 0
    episodes: int = 0  # begun, over all epochs
    steps: int = 0
    # Sums since the last row of the history, and since the start of the epoch.
    row_sums: list[float] = field(default_factory=list)
    epoch_sums: list[float] = field(default_factory=list)
    best: dict[str, dict[str, float]] = field(default_factory=dict)  # by reason: `update` and `value`


class Ledger:
    """Counts the steps of each episode that the model has really been given."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._places = {key: place for place, key in enumerate(plan.train.survey.keys)}
        self.trained = np.zeros(len(self._places), np.int64)

    def add(self, batch: Batch, progress: Progress) -> None:
        steps = target_steps(batch).sum(axis=1)
        np.add.at(self.trained, [self._places[key] for key in batch.episode_keys], steps)
        progress.steps += int(steps.sum())
        progress.episodes += int((batch.starts + batch.mask.sum(axis=1) == steps).sum())

    def reconcile(self, epochs: int, partial: bool, exact_lengths: bool) -> str:
        """Check that every episode came once an epoch, and say so.

        Args:
            partial: a further epoch was begun.
            exact_lengths: false if `augment` may have changed them.
        """
        train = self._plan.train
        lengths = np.array(train.survey.lengths)
        if exact_lengths:
            right = (self.trained >= epochs * lengths) & (self.trained <= (epochs + partial) * lengths)
        else:
            right = self.trained >= epochs
        wrong = [
            key for key, place in self._places.items() if not right[place] and key not in train.faults.skipped
        ]
        if wrong:
            return (
                "NOT trained on as asked, so they changed during the run: "
                f"{listing(wrong)} (see episodes.csv)"
            )
        skipped = len({key for split in self._plan.splits for key in split.faults.skipped})
        return (
            f"trained on {np.count_nonzero(self.trained)} of {len(lengths)} episodes: "
            f"{self.trained.sum():,} steps in "
            f"{epochs} full epoch(s){' and part of another' if partial else ''}, as asked"
            + (f"; {skipped} skipped (see episodes.csv)" if skipped else "")
        )

    def write(self, run: RunFolder) -> None:
        """episodes.csv: every episode that was asked for, and what became of it."""
        rows = []
        for split in self._plan.splits:
            survey, skipped = split.survey, split.faults.skipped
            usable = {key: place for place, key in enumerate(survey.keys)}
            for key in split.asked:
                row: dict[str, object] = {"episode": key, "split": split.name, "skipped": skipped.get(key)}
                if (place := usable.get(key)) is not None:
                    trained = self.trained[place] if split is self._plan.train else 0
                    row |= {
                        "steps": survey.lengths[place],
                        "digest": survey.digests[place],
                        "steps_trained": trained,
                    }
                rows.append(row)
        publish_text(run / "episodes.csv", csv_text(EPISODE_COLUMNS, rows))
