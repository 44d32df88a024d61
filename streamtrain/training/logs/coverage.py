"""Which episodes a run has trained on, and episodes.csv."""

import math

import numpy as np

from streamtrain.data.loader import overrides
from streamtrain.errors import listing
from streamtrain.formats.blend import source_of
from streamtrain.planning.plan import Plan
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.progress import Progress
from streamtrain.storage.atomic import write_text
from streamtrain.storage.tables import csv_text
from streamtrain.stream.batch import Batch

EPISODE_COLUMNS = ("episode", "split", "steps", "digest", "steps_trained", "skipped")
Entry = tuple[list[int], list[int], int]  # the episode and the steps of each row, and the episodes begun


class Coverage:
    """Counts the steps of each episode that the model has really been given."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._places = {key: place for place, key in enumerate(plan.train.scan.keys)}
        self.trained = np.zeros(len(self._places), np.int64)

    def entry(self, batch: Batch) -> Entry:
        steps = batch.loss_mask.sum(axis=1)
        begun = int((batch.starts + batch.mask.sum(axis=1) == steps).sum())
        return [self._places[key] for key in batch.episode_keys], steps.tolist(), begun

    def add(self, entry: Entry, progress: Progress) -> None:
        places, steps, begun = entry
        np.add.at(self.trained, places, steps)
        progress.steps += sum(steps)
        progress.episodes += begun

    def summarize(self, progress: Progress) -> str:
        """Check that each episode was trained on once in every epoch, and return the result as a sentence."""
        train, settings = self._plan.train, self._plan.settings
        sampler = train.sampler(settings, shuffle=True)
        lengths, per_pass = sampler.steps_by_episode(), sampler.batches_per_epoch
        first, last = progress.first_epoch * progress.per_epoch / per_pass, progress.position / per_pass
        epochs = max(0, math.floor(last) - math.ceil(first))
        partial = math.ceil(last) - math.floor(first) - epochs
        verdict = ", as asked" * progress.is_over(settings)
        if settings.is_weighted:  # episodes have no fixed count
            shares = self._shares() if len(settings.mix) > 1 else "with the tasks balanced"
            right, verdict = np.ones(len(lengths), bool), f", {shares}"
        elif settings.window or not overrides(train.reader.loader, "augment"):
            right = (self.trained >= epochs * lengths) & (self.trained <= (epochs + partial) * lengths)
        else:  # `augment` may have changed the lengths
            right = self.trained >= epochs
        wrong = [
            key
            for key, place in self._places.items()
            if not right[place] and key not in train.error_policy.skipped
        ]
        if wrong:
            return f"NOT trained on as asked, so they changed in mid-run: {listing(wrong)} (see episodes.csv)"
        skipped = len({key for split in self._plan.splits for key in split.error_policy.skipped})
        return (
            f"trained on {np.count_nonzero(self.trained)} of {len(lengths)} episodes: "
            f"{self.trained.sum():,} steps in {epochs} full "
            f"{'pass(es)' if settings.epoch_updates else 'epoch(s)'}"
            f"{' and part of another' if partial else ''}{verdict}"
            + (f"; {skipped} skipped (see episodes.csv)" if skipped else "")
        )

    def _shares(self) -> str:
        steps = dict.fromkeys(self._plan.settings.mix, 0)
        for key, place in self._places.items():
            steps[source_of(key)] += int(self.trained[place])
        total = max(1, sum(steps.values()))
        return listing(f"{count / total:.0%} from {label}" for label, count in steps.items())

    def write(self, run: RunFolder) -> None:
        """Write episodes.csv: every selected episode, with its steps trained on or why it was skipped."""
        rows = []
        for split in self._plan.splits:
            scan, skipped = split.scan, split.error_policy.skipped
            usable = {key: place for place, key in enumerate(scan.keys)}
            for key in split.asked:
                row: dict[str, object] = {"episode": key, "split": split.name, "skipped": skipped.get(key)}
                if (place := usable.get(key)) is not None:
                    trained = self.trained[place] if split is self._plan.train else 0
                    row |= {
                        "steps": scan.lengths[place],
                        "digest": scan.digests[place],
                        "steps_trained": trained,
                    }
                rows.append(row)
        write_text(run / "episodes.csv", csv_text(EPISODE_COLUMNS, rows))
