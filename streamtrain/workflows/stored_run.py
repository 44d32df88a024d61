"""A stored run together with a dataset: reads episodes as the run did, and judges its policy on them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.dataset import Dataset
from streamtrain.data.examples import ExampleReader, label_key
from streamtrain.data.fields import FieldSpec, check_numeric
from streamtrain.data.summary import Summary, summarize
from streamtrain.data.task import check_label
from streamtrain.errors import StreamtrainError, shell_word
from streamtrain.formats.blend import OWN_FIELDS
from streamtrain.formats.embeddings import cameras_in, embeddings_behind, method_of
from streamtrain.planning.fields import Fields
from streamtrain.planning.language import check_text_inputs, stored_encoders
from streamtrain.planning.scanning import idle_starts
from streamtrain.planning.sources import labelled_paths, open_run_episodes
from streamtrain.planning.splits import Split
from streamtrain.planning.texts import Texts
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.signature import Signature
from streamtrain.settings.definitions import Settings
from streamtrain.storage.tables import read_csv
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import map_episodes, scan
from streamtrain.training.loading import code_of
from streamtrain.verdict.demos import Recordings
from streamtrain.verdict.judge import NO_TWIN, Judgement, guarded, judge, no_verdict
from streamtrain.verdict.reference import fitted_lengths


class StoredRun:
    """Imports TensorFlow only once the model is needed, so that bad input is rejected at once.

    Attributes:
        reader: reads the dataset's episodes as the run read its own.
    """

    def __init__(
        self, pool: Pool, run: RunFolder, dataset: Dataset, settings: Settings, checkpoint: str | None
    ) -> None:
        self.run = run
        self.dataset = dataset
        self.settings = settings
        self.signature = Signature.from_json(run.record["signature"])
        self._pool = pool
        self._checkpoint = checkpoint
        self._weights = Checkpoints(run).chosen(checkpoint)
        self._embedded = tuple(run.record.get("cameras", ()))
        self.reader = self._reader_of(dataset)

    def episodes(self, split: str) -> dict[str, dict[str, str]]:
        """The run's usable `train` or `val` episodes: their rows of episodes.csv, by key."""
        rows = read_csv(self.run / "episodes.csv")
        return {row["episode"]: row for row in rows if row["split"] == split and not row["skipped"]}

    def scanned(self, name: str, keys: list[str], display: Display) -> Split:
        error_policy = ErrorPolicy(self.settings.on_error == "skip")
        with display.counting("checking episodes", len(keys)) as advance:
            found = scan(self._pool, self.reader, keys, error_policy, advance)
        for output in self.reader.outputs:
            moments = found.statistics.get(label_key(output.name))
            known = self.run.record["classes"].get(output.name, 0)
            if moments and (needed := check_label(output, moments)) > known:
                raise StreamtrainError(
                    f"output {output} has {known} classes, but these episodes use class {needed - 1}"
                )
        tasks = Texts(self.dataset, self.settings, display).tasks(self.dataset.select(found.keys), self._pool)
        return Split(name, self.reader, error_policy, keys, found, tasks=tasks)

    def unseen(self, split: Split) -> list[str]:
        """The keys of the episodes whose values the run did not train on, whatever they were called."""
        trained = {row["digest"] for row in self.episodes("train").values()}
        return [key for key, it in zip(split.scan.keys, split.scan.digests, strict=True) if it not in trained]

    @cached_property
    def model(self) -> Any:
        import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
        from streamtrain.training.saved_models import stored_model

        return stored_model(self.run, self._weights, **code_of(self.settings.model))

    def judgement(self, split: Split, keys: Sequence[str], name: str) -> Judgement:
        """The verdict on some of a split's episodes. `name` says what they are, as in `Verdict.split`."""
        if self.run.command != "fit":
            return no_verdict(f"{self.run.command} trains in an environment. Measure it with `rollout`.")
        return (
            NO_TWIN if self.run.settings.twin == "none" else guarded(partial(self._judge, split, keys, name))
        )

    def _judge(self, split: Split, keys: Sequence[str], name: str) -> Judgement:
        import streamtrain.models  # noqa: F401
        from streamtrain.models.twin.model import Twin
        from streamtrain.models.twin.policy import TwinPolicy
        from streamtrain.training.evaluation import candidate_of
        from streamtrain.training.saved_models import stored_twin

        if self._embedded:  # the stored twin takes images, and the episodes hold their features
            twin = Twin(self.model, self.signature)
        else:
            loaded = (self.model, self.signature) if self._weights else None
            twin = stored_twin(self.run, self._weights, loaded=loaded, **code_of(self.settings.model))
        update = self._weights.update if self._weights else self.run.record["counters"]["update"]
        weights = self._checkpoint or ("last" if self._weights else "final")
        episodes = Recordings.of_split(self._pool, split, self._embedded)
        episodes.lengths = {key: episodes.lengths[key] for key in keys if key in episodes.lengths}
        return judge(
            candidate_of(TwinPolicy(twin), self.settings, update, weights), episodes, self._training(), name
        )

    def _training(self) -> Recordings | None:
        """Training episodes for the baselines: from this dataset, or else from the run's own."""
        if found := self._training_in(self.dataset, self.reader):
            return found
        try:
            dataset, _ = open_run_episodes(self.run, {"workers": self.settings.workers})
            return self._training_in(dataset, self._reader_of(dataset))
        except StreamtrainError:  # the data has moved, which the verdict notes
            return None

    def _training_in(self, dataset: Dataset, reader: ExampleReader) -> Recordings | None:
        rows, present = self.episodes("train"), set(dataset.episode_keys)
        lengths = {key: int(row["steps"]) for key, row in rows.items() if key in present}
        training = Recordings(self._pool, reader.with_stored_labels(), lengths, self._embedded)
        chosen = fitted_lengths(training)
        training.lengths = {
            key: chosen[key]
            for key, summary in map_episodes(self._pool, reader, list(chosen), summarize)
            if isinstance(summary, Summary) and summary.digest == rows[key]["digest"]
        }
        return training if training.lengths else None

    def _reader_of(self, dataset: Dataset) -> ExampleReader:
        record, settings = self.run.record, self.settings
        spec = {
            name: FieldSpec(tuple(field["shape"]), np.dtype(field["dtype"]))
            for name, field in record["fields"].items()
            if name in dataset.spec or name in settings.inputs or name not in OWN_FIELDS
        }
        encoders = stored_encoders(self.run)
        check_numeric([name for name in spec if not spec[name].is_text], dataset.spec)
        check_text_inputs(self.signature, [name for name in spec if spec[name].is_text], dataset.spec)
        embeddings, digest = embeddings_behind(dataset.loader), record.get("encoder_digest")
        used = {name: it for name, it in cameras_in(record.get("cameras", {})).items() if name in spec}
        own_digest, own_cameras = method_of(embeddings.record) if embeddings else (None, {})
        if digest and not (own_digest == digest and used.items() <= own_cameras.items()):
            size = max((max(camera.size) for camera in used.values()), default=settings.image_size)
            flags = f"--image-size {size}" + " --no-antialias" * any(not it.antialias for it in used.values())
            source = next(iter(labelled_paths(settings).values()), "PATH")
            flags += f" --inputs {' '.join(map(shell_word, settings.inputs))}"
            out = f"{Path(source).stem}-features"
            raise StreamtrainError(
                f"the run was trained on an encoder's features, and these episodes do not hold them. "
                f"Make them with: streamtrain embed --encoder {shell_word(record['encoder'])} {flags} "
                f"--episodes-dir {shell_word(source)} --out {shell_word(out)}"
            )
        fields = Fields.of_run(settings, spec, record["no_loss"] if record["no_loss"] in spec else None)
        fields = replace(fields, encoders=encoders)
        reader = fields.reader(dataset.loader, spec)
        if settings.trim_idle:
            plain = fields.plain().reader(dataset.loader, spec)
            reader.idle = idle_starts(self._pool, plain, dataset.episode_keys)
        return reader
