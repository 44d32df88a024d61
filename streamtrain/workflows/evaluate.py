"""`evaluate`: the loss and metrics of a stored run, on its validation episodes or on others."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streamtrain.data.dataset import Dataset
from streamtrain.data.examples import ExampleReader, label_key
from streamtrain.data.fields import FieldSpec, check_numeric
from streamtrain.data.task import check_label
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.blend import OWN_FIELDS, source_labels, source_of
from streamtrain.formats.embeddings import embeddings_behind
from streamtrain.planning.fields import Fields
from streamtrain.planning.plan import idle_starts
from streamtrain.planning.splits import Split
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.signature import Signature
from streamtrain.settings.definitions import Settings
from streamtrain.storage.tables import read_csv
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed, default_buffer_bytes
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import scan
from streamtrain.training.loading import code_of

if TYPE_CHECKING:
    from streamtrain.training.evaluation import Evaluation


@dataclass(frozen=True)
class RunEvaluation:
    evaluation: "Evaluation"
    split: str  # `val`, `train` or `all`


def evaluate_run(
    run: RunFolder,
    dataset: Dataset,
    settings: Settings,
    split: str | None,
    checkpoint: str | None,
    display: Display,
) -> RunEvaluation:
    """With no `split`, use the run's validation episodes if the dataset has them unchanged, or else all."""
    weights = Checkpoints(run).chosen(checkpoint)  # a wrong name is rejected before TensorFlow is imported
    spec = {
        name: FieldSpec(tuple(field["shape"]), np.dtype(field["dtype"]))
        for name, field in run.record["fields"].items()
        if name in dataset.spec or name in settings.inputs or name not in OWN_FIELDS
    }
    check_numeric(spec, dataset.spec)
    embeddings, digest = embeddings_behind(dataset.loader), run.record.get("encoder_digest")
    if digest and not (embeddings and embeddings.record["encoder_digest"] == digest):
        raise StreamtrainError(
            f"the run was trained on an encoder's features, and these episodes do not hold them. "
            f"Make them with: streamtrain embed --encoder {run.record['encoder']}"
        )
    fields = Fields.of_run(settings, spec, run.record["no_loss"] if run.record["no_loss"] in spec else None)
    reader = fields.reader(dataset.loader, spec)
    with Pool(settings.workers, settings.load_timeout) as pool:
        if settings.trim_idle:
            reader.idle = idle_starts(pool, fields.plain().reader(dataset.loader, spec), dataset.episode_keys)
        chosen = _choose(pool, run, reader, dataset.episode_keys, split, settings, display)

        import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
        from streamtrain.training.behavior_cloning import BehaviorCloningLoss
        from streamtrain.training.evaluation import evaluate_fully
        from streamtrain.training.saved_models import stored_model
        from streamtrain.training.step import MeasureStep

        model = stored_model(run, weights, **code_of(settings.model))
        signature = Signature.from_json(run.record["signature"])
        objective = BehaviorCloningLoss(
            model, signature, settings.loss_weights, source_labels(dataset.loader)
        )
        feed = Feed(
            pool,
            reader,
            chosen.sampler(settings, shuffle=False),
            chosen.error_policy,
            default_buffer_bytes(),
            False,
        )
        return RunEvaluation(evaluate_fully(MeasureStep(model, objective, reader.spec), feed), chosen.name)


def _choose(
    pool: Pool,
    run: RunFolder,
    reader: ExampleReader,
    keys: list[str],
    split: str | None,
    settings: Settings,
    display: Display,
) -> Split:
    def scanned(name: str, asked: list[str]) -> Split:
        error_policy = ErrorPolicy(settings.on_error == "skip")
        with display.counting("checking episodes", len(asked)) as advance:
            found = Split(name, reader, error_policy, asked, scan(pool, reader, asked, error_policy, advance))
        _check_labels(run, found)
        return found

    present = set(map(source_of, keys)) if source_labels(reader.loader) else None
    rows = [
        row
        for row in read_csv(run / "episodes.csv")
        if row["split"] == (split or "val")
        and not row["skipped"]
        and (not present or source_of(row["episode"]) in present)
    ]
    digests = {row["episode"]: row["digest"] for row in rows}
    absent = digests.keys() - set(keys)
    if split in ("train", "val"):
        if absent or not digests:
            why = f"this dataset lacks {listing(sorted(absent), 5)}" if absent else "the run had none"
            raise StreamtrainError(f"cannot evaluate on the run's {split} episodes: {why}. Use --split all.")
        return scanned(split, list(digests))
    if split is None and digests and not absent:
        validation = scanned("val", list(digests))
        if validation.scan.digests == list(digests.values()):
            return validation
        warn("these episodes have the same keys as the run's but other values, so all are evaluated")
    return scanned("all", keys)


def _check_labels(run: RunFolder, split: Split) -> None:
    for output in split.reader.outputs:
        moments = split.scan.statistics.get(label_key(output.name))
        known = run.record["classes"].get(output.name, 0)
        if moments and (needed := check_label(output, moments)) > known:
            raise StreamtrainError(
                f"output {output} has {known} classes, but these episodes use class {needed - 1}"
            )
