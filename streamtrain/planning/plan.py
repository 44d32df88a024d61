"""The plan of a run, made before the model: the scanned episodes, their statistics and the final settings."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamtrain.data.dataset import Dataset
from streamtrain.data.episode import length_of
from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.health.problems import Problem
from streamtrain.data.summary import Summary
from streamtrain.data.task import Task, define_task, with_sample
from streamtrain.errors import EpisodeError, StreamtrainError, printable, warn
from streamtrain.formats.blend import source_labels, source_of
from streamtrain.formats.embeddings import EmbeddingsLoader, embeddings_behind
from streamtrain.planning.exclusions import left_out_note
from streamtrain.planning.fields import Fields, left_out_text
from streamtrain.planning.findings import remarks
from streamtrain.planning.memory_budget import working_bytes
from streamtrain.planning.sampling import read_sample
from streamtrain.planning.scanning import scan_splits
from streamtrain.planning.sources import format_of
from streamtrain.planning.splits import Episodes, Split
from streamtrain.planning.texts import Tasks
from streamtrain.runs.display import Display, aligned
from streamtrain.runs.record import DatasetRecord, SplitSize
from streamtrain.settings.definitions import DEFAULT_EPOCHS, Settings
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import check_windows
from streamtrain.stream.scan import map_episodes

_LARGEST_WHOLE_BATCH_BYTES = 2 << 30  # with activations; above this, images are trained on in windows
_DEFAULT_WINDOW = 32
_LEAST_STEPS_TO_COMPILE, _LEAST_STEPS_TO_COMPILE_ALL = 20_000, 5000
_CHUNKS, _DEFAULT_CHUNK = range(8, 26), 10
_SAMPLE_STEPS, _SAMPLE_BYTES = 48, 16 << 20


@dataclass(frozen=True)
class Plan:
    settings: Settings
    task: Task
    train: Split
    validation: Split
    sample: dict[str, np.ndarray] | None  # real inputs to check a twin on, if they could be read
    problems: Sequence[Problem] = ()  # those that do not stop the run

    @property
    def splits(self) -> tuple[Split, Split]:
        return self.train, self.validation

    @property
    def sources(self) -> list[str]:
        return source_labels(self.train.reader.loader)

    @property
    def updates_per_epoch(self) -> int:
        return (
            self.settings.epoch_updates or self.train.sampler(self.settings, shuffle=True).batches_per_epoch
        )

    @property
    def embeddings(self) -> EmbeddingsLoader | None:
        """The loader of the embeddings, if any input is an encoder's features."""
        return embeddings_behind(self.train.reader.loader) if self.task.embedded else None

    def shrinking(self, names: Collection[str]) -> "Plan":
        """A copy whose loaders shrink the frames of these fields, as far as the scan has prepared that."""
        return replace(self, train=self.train.shrinking(names), validation=self.validation.shrinking(names))

    def recurrent_chunk(self) -> int:
        """The number of recurrent steps that XLA compiles at a time; 0 if that costs more than it saves.

        Compiled code rounds differently, so the choice must not depend on the run's length or machine.
        """
        longest = self.train.sampler(self.settings, shuffle=False).longest or 0
        if sum(self.train.scan.lengths) < _LEAST_STEPS_TO_COMPILE or longest < _CHUNKS.start:
            return 0
        return (
            min(_CHUNKS, key=lambda chunk: (-longest % chunk, -chunk))
            if self.settings.window
            else _DEFAULT_CHUNK
        )

    def fixed_shape(self) -> tuple[int, int] | None:
        """The rows and the window of a batch, if XLA should compile the default network's whole update.

        XLA is slower than TensorFlow's own kernels for convolutions and recurrent layers, and compiling takes
        seconds. As for `recurrent_chunk`, the choice does not depend on the run's length.
        """
        settings, reader = self.settings, self.train.reader
        is_dense = settings.memory == "none" and not any(
            image_layout(*it) for it in reader.source_spec.items()
        )
        is_large = sum(self.train.scan.lengths) >= _LEAST_STEPS_TO_COMPILE_ALL
        if not (settings.compile and settings.window and is_dense and is_large):
            return None
        sampler = self.train.sampler(settings, shuffle=True)
        return sampler.max_rows, min(settings.window, sampler.longest or 1)

    def layout(self) -> str:
        """A digest of all that decides which steps batch k holds."""
        scan, settings = self.train.scan, self.settings
        order: list[object] = [settings.batch_size, settings.window, settings.seed, settings.by_length]
        order += [settings.stride, settings.pad, settings.mix, settings.epoch_updates]
        order += [self.train.tasks.get(key) for key in scan.keys if settings.balance_tasks]
        return digest([scan.keys, scan.lengths, *order])

    def dataset_record(self) -> DatasetRecord:
        contents = [(split.scan.keys, split.scan.digests) for split in self.splits]
        train, val = (
            SplitSize(episodes=len(split.scan.keys), steps=sum(split.scan.lengths)) for split in self.splits
        )
        return {"fingerprint": digest(contents), "train": train, "val": val}


def make_plan(
    pool: Pool,
    spec: Spec,
    episodes: Episodes,
    fields: Fields,
    settings: Settings,
    display: Display,
    known: Mapping[str, Summary],
    whole: Dataset | None = None,
    shrinks: bool = False,
    tasks: tuple[Tasks, Tasks] = ({}, {}),
) -> Plan:
    """Scan the episodes in the pool, as `scan_splits` does, and make the task.

    Args:
        tasks: of the training and the validation episodes.
    """
    train, validation, problems = scan_splits(
        pool, spec, episodes, fields, settings, display, known, whole, shrinks
    )
    train = replace(train, tasks={**tasks[1], **tasks[0]})  # the scan may move an episode to the other side
    validation = replace(validation, tasks={**tasks[0], **tasks[1]})
    if not train.scan.keys:
        raise StreamtrainError("every training episode is unusable")
    if not validation.scan.keys and settings.val_fraction != 0:
        warn("there are no validation episodes, so there is no validation loss")
    if settings.patience and settings.patience_on == "loss" and not validation.scan.keys:
        raise StreamtrainError("--patience watches the validation loss, but there are no validation episodes")
    embeddings = embeddings_behind(train.reader.loader)
    embedded = embeddings.record["cameras"] if embeddings else ()
    if used := [
        name
        for name in embedded
        if any(name in re.split(r"[,\[]", text) for text in settings.define.values())
    ]:
        raise StreamtrainError(
            f"--define cannot use the embedded {used[0]}. Give it to `streamtrain embed` instead."
        )
    task = define_task(train.reader, train.scan.statistics, validation.scan.statistics, embedded)
    task = replace(task, codings=fields.codings)
    has_commands = any(not output.kind.discrete for output in fields.outputs)
    if has_commands or settings.whiten or "robust" in settings.normalize.values():
        sampled = read_sample(pool, train.reader.with_stored_labels(), train.scan.keys)
        task = with_sample(task, sampled, settings.normalize)
    ((_, sample),) = map_episodes(pool, train.reader, train.scan.keys[:1], _first_steps)
    return Plan(
        _with_choices(settings, fields, train),
        task,
        train,
        validation,
        None if isinstance(sample, EpisodeError) else sample,
        problems,
    )


def describe(
    plan: Plan, dataset: Dataset, episodes: Episodes, fields: Fields, left_out: Mapping[str, str]
) -> dict[str, str]:
    """The rows of the printed summary that say which episodes and fields are used."""
    source = " ".join(plan.settings.episodes_dir) or getattr(dataset.loader, "path", "")
    train, validation = (split.scan for split in plan.splits)
    inputs = aligned((printable(name), _kind(plan.task, name)) for name in plan.task.inputs)
    outputs = aligned(
        (
            printable(str(label.output)),
            f"{label.classes} classes" if label.classes else repr(label.field),
            f"relative to {label.output.relative}" if label.output.relative else "",
        )
        for label in plan.task.labels.values()
    )
    idle = [steps for split in plan.splits for steps in split.reader.idle.values()]
    return {
        "data": f"{source} ({format_of(dataset)}, {len(dataset)} episodes)".strip(),
        "episodes": f"{len(train.keys)} to train on ({sum(train.lengths):,} steps), "
        f"{len(validation.keys)} for validation ({sum(validation.lengths):,} steps); {episodes.how}",
        "excluded": left_out_note(left_out),
        "sources": _sources(plan),
        "tasks": _tasks(plan),
        "trimmed": f"{sum(idle):,} idle steps, from {len(idle)} episodes" * plan.settings.trim_idle,
        "inputs": inputs,
        "outputs": outputs,
        "left out": left_out_text(fields.left_out(dataset)),
        "note": "\n".join(fields.notes),
        "remarks": remarks(plan.problems),
    }


def _kind(task: Task, name: str) -> str:
    if name not in task.encoders:
        return repr(task.inputs[name])
    coding = task.encoders[name].coding
    return f"text, {f'through {coding.encoder}' if coding.encoder else f'{len(coding.words):,} words'}"


def _tasks(plan: Plan) -> str:
    train, validation = ({it.tasks[key] for key in it.scan.keys if key in it.tasks} for it in plan.splits)
    if len(train | validation) < 2:
        return ""
    unseen = f", {len(validation - train):,} of them new" * bool(validation - train)
    return f"{len(train):,} to train on, {len(validation):,} for validation{unseen}"


def _sources(plan: Plan) -> str:
    steps = Counter[str]()
    for key, length in zip(plan.train.scan.keys, plan.train.scan.lengths, strict=True):
        steps[source_of(key)] += length
    weights = plan.settings.mix or steps
    return aligned(
        (label, f"{steps[label]:,} steps", f"{weights[label] / sum(weights.values()):.0%} of the training")
        for label in plan.sources
    )


def _first_steps(reader: ExampleReader, key: str) -> dict[str, np.ndarray]:
    columns = reader.open(key)
    steps = min(length_of(columns), _SAMPLE_STEPS, max(2, _SAMPLE_BYTES // reader.step_bytes))
    return {name: columns[name].read(0, steps) for name in reader.inputs}


def digest(values: object) -> str:
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=16).hexdigest()


def _with_choices(settings: Settings, fields: Fields, train: Split) -> Settings:
    """Fill in the settings that depend on the data, so that the run repeats even if these rules change."""
    settings = replace(
        settings,
        inputs=fields.inputs,
        outputs=tuple(map(str, fields.outputs)),
        history=fields.history,
        epochs=None if settings.updates or settings.steps else settings.epochs or DEFAULT_EPOCHS,
    )
    cameras = any(image_layout(name, train.reader.spec[name]) for name in train.reader.inputs)
    usual_size = 4 if cameras else 16
    window = settings.window or 0
    if cameras and settings.window is None:  # whatever the batch size, or a smaller one could take more RAM
        steps = min(usual_size, len(train.scan.keys)) * max(train.scan.lengths)
        if (
            steps * (train.reader.step_bytes + working_bytes(train.reader, settings))
            > _LARGEST_WHOLE_BATCH_BYTES
        ):
            window = _DEFAULT_WINDOW
    check_windows(window, settings.stride, settings.burn_in, settings.pad)
    return replace(settings, batch_size=settings.batch_size or usual_size, window=window)
