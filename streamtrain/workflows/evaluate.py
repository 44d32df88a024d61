"""`evaluate`: the verdict, loss and metrics of a stored run, on its validation episodes or on others."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamtrain.data.dataset import Dataset
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.blend import source_labels, source_of
from streamtrain.planning.splits import Split
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings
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


def evaluate_run(
    run: RunFolder,
    dataset: Dataset,
    settings: Settings,
    split: str | None,
    checkpoint: str | None,
    display: Display,
) -> RunEvaluation:
    """With no `split`, use the run's validation episodes if the dataset has them unchanged, or else all."""
    with Pool(settings.workers, settings.load_timeout) as pool:
        stored = StoredRun(pool, run, dataset, settings, checkpoint)
        chosen = _choose(stored, split, display)
        model = stored.model

        from streamtrain.training.behavior_cloning import BehaviorCloningLoss
        from streamtrain.training.evaluation import evaluate_fully
        from streamtrain.training.step import MeasureStep

        sources = source_labels(dataset.loader)
        objective = BehaviorCloningLoss(model, stored.signature, settings.loss_weights, sources)
        sampler = chosen.sampler(settings, shuffle=False)
        feed = Feed(pool, stored.reader, sampler, chosen.error_policy, default_buffer_bytes(), False)
        evaluation = evaluate_fully(MeasureStep(model, objective, stored.reader.spec), feed)
        feed.release()
        keys, name = chosen.scan.keys, chosen.name
        if name == "all":  # an episode that was trained on would flatter the policy
            keys, name = (unseen, "unseen") if (unseen := stored.unseen(chosen)) else (keys, "train")
        return RunEvaluation(evaluation, chosen.name, stored.judgement(chosen, keys, name))


def _choose(stored: StoredRun, split: str | None, display: Display) -> Split:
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
        return stored.scanned(split, list(digests), display)
    if split is None and digests and not absent:
        validation = stored.scanned("val", list(digests), display)
        if validation.scan.digests == list(digests.values()):
            return validation
        warn("these episodes have the same keys as the run's but other values, so all are evaluated")
    return stored.scanned("all", keys, display)
