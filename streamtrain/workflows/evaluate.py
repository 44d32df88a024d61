"""`evaluate`: the verdict, loss and metrics of a stored run, on its validation episodes or on others."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from streamtrain.data.dataset import Dataset
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.blend import source_labels, source_of
from streamtrain.planning.splits import Split
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings
from streamtrain.settings.own_objects import is_object, name_and_source
from streamtrain.stream.feed import Feed, default_buffer_bytes
from streamtrain.stream.pool import Pool
from streamtrain.verdict.judge import Judgement
from streamtrain.workflows.stored_run import StoredRun

if TYPE_CHECKING:
    from streamtrain.training.evaluation import Evaluation


@dataclass(frozen=True)
class RunEvaluation:
    evaluation: "Evaluation"
    split: str  # `val`, `train` or `all`
    judgement: Judgement


@dataclass(frozen=True)
class Subset:
    """`--select` and `--max-episodes`, as given for the evaluation rather than stored by the run."""

    select: tuple[str, ...] = ()
    max_episodes: int | None = None

    def of(self, dataset: Dataset, keys: Collection[str], split: str) -> list[str]:
        if self.select:
            selected = dataset.select(self.select).episode_keys
            if others := sorted(set(selected) - set(keys)):
                raise StreamtrainError(
                    f"--select: {listing(others, 5)} is not among the run's {split} episodes"
                )
            keys = selected
        if self.max_episodes and self.max_episodes < len(keys):
            return dataset.select(keys).sample(self.max_episodes).episode_keys
        return list(keys)


def evaluate_run(
    run: RunFolder,
    dataset: Dataset,
    settings: Settings,
    split: str | None,
    checkpoint: str | None,
    display: Display,
    subset: Subset | None = None,
) -> RunEvaluation:
    """With no `split`, use the run's validation episodes if the dataset has them unchanged, or else all."""
    with Pool(settings.workers, settings.load_timeout) as pool:
        stored = StoredRun(pool, run, dataset, settings, checkpoint)
        chosen = _choose(stored, split, display, subset or Subset())
        model = stored.model

        from streamtrain.training.behavior_cloning import BehaviorCloningLoss
        from streamtrain.training.evaluation import evaluate_fully
        from streamtrain.training.own_parts import own_terms
        from streamtrain.training.step import MeasureStep

        sources = source_labels(dataset.loader)
        own = own_terms(_with_available_terms(settings), {}, model, stored.signature)
        objective = BehaviorCloningLoss(model, stored.signature, settings.loss_weights, sources, own=own)
        sampler = chosen.sampler(settings, shuffle=False)
        feed = Feed(pool, stored.reader, sampler, chosen.error_policy, default_buffer_bytes(), False)
        evaluation = evaluate_fully(
            MeasureStep(model, objective, stored.reader.spec), feed, display, chosen.tasks
        )
        feed.release()
        keys, name = chosen.scan.keys, chosen.name
        if name == "all":  # an episode that was trained on would flatter the policy
            keys, name = (unseen, "unseen") if (unseen := stored.unseen(chosen)) else (keys, "train")
        return RunEvaluation(evaluation, chosen.name, stored.judgement(chosen, keys, name))


def _with_available_terms(settings: Settings) -> Settings:
    """Leave out the user's losses and metrics that were Python objects, or whose files are gone."""

    def is_available(entry: str) -> bool:
        source = name_and_source(entry)[1]
        file = source.rpartition(":")[0]
        return not is_object(source) and (not file.endswith(".py") or os.path.exists(file))

    if missing := [entry for entry in (*settings.loss, *settings.metrics) if not is_available(entry)]:
        warn(f"the run's {listing(missing)} cannot be loaded, so the heads' own losses and metrics are given")
    loss, metrics = (tuple(filter(is_available, entries)) for entries in (settings.loss, settings.metrics))
    return replace(settings, loss=loss, metrics=metrics)


def _choose(stored: StoredRun, split: str | None, display: Display, subset: Subset) -> Split:
    def scanned(name: str, keys: Collection[str]) -> Split:
        return stored.scanned(name, subset.of(stored.dataset, keys, name), display)

    keys = stored.dataset.episode_keys
    present = set(map(source_of, keys)) if source_labels(stored.dataset.loader) else None
    digests = {
        key: row["digest"]
        for key, row in stored.episodes(split or "val").items()
        if not present or source_of(key) in present
    }
    absent = digests.keys() - set(keys)
    if split in ("train", "val"):
        if absent or not digests:
            why = f"this dataset lacks {listing(sorted(absent), 5)}" if absent else "the run had none"
            raise StreamtrainError(f"cannot evaluate on the run's {split} episodes: {why}. Use --split all.")
        return scanned(split, digests)
    if split is None and digests and not absent and not subset.select:
        validation = scanned("val", digests)
        if validation.scan.digests == [digests[key] for key in validation.asked]:
            return validation
        warn("these episodes have the same keys as the run's but other values, so all are evaluated")
    return scanned("all", keys)
