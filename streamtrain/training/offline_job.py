"""The job of `fit`: behaviour cloning, in passes over recorded episodes."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import keras
import numpy as np

from streamtrain.data.fields import fields_record
from streamtrain.data.health.kinds import as_records
from streamtrain.data.loader import is_repeatable
from streamtrain.data.shrinking import Shrinker
from streamtrain.errors import EpisodeError, warn
from streamtrain.formats.blend import column_order_of
from streamtrain.formats.embeddings import ENCODER
from streamtrain.models.compat import all_layers
from streamtrain.models.layers.transformer import TransformerBlock
from streamtrain.models.twin.model import Twin
from streamtrain.models.twin.policy import TwinPolicy
from streamtrain.planning.language import copy_encoder
from streamtrain.planning.memory_budget import divide_budget
from streamtrain.planning.plan import Plan
from streamtrain.planning.sources import own_loader_name
from streamtrain.planning.splits import Split
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.display import Display, Report
from streamtrain.runs.folder import PROBLEMS, RunFolder
from streamtrain.runs.progress import Progress
from streamtrain.runs.record import RunRecord
from streamtrain.storage.atomic import atomic_file, write_text
from streamtrain.storage.faults import retried
from streamtrain.stream.batch import Batch, blank_batch
from streamtrain.stream.cache.episodes import Cache, make_cache
from streamtrain.stream.cache.steps import StepTable, make_table
from streamtrain.stream.changes import ChangeDetector
from streamtrain.stream.feed import Feed
from streamtrain.stream.memory_guard import MemoryGuard
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from streamtrain.training.behavior_cloning import BehaviorCloningLoss
from streamtrain.training.building import BuiltModel
from streamtrain.training.distributed import devices
from streamtrain.training.distributed.group import WorkerGroup
from streamtrain.training.evaluation import candidate_of, evaluate, evaluate_fully
from streamtrain.training.job import TrainingJob
from streamtrain.training.logs.coverage import Coverage, Entry
from streamtrain.training.logs.monitor import Monitor
from streamtrain.training.signals import SignalledError
from streamtrain.training.state import ArrayLists
from streamtrain.training.step import MeasureStep, copied_to
from streamtrain.units import format_bytes
from streamtrain.verdict.demos import Recordings
from streamtrain.verdict.judge import NO_TWIN, Judgement, guarded, judge

_TRAINING_SHARE = 0.7  # of the prefetch buffer; validation batches get the rest
_ENDLESS = 2**62


class OfflineJob(TrainingJob):
    command = "fit"
    row_every = 100
    unread_seconds = 0.5

    def __init__(
        self,
        plan: Plan,
        built: BuiltModel,
        pool: Pool,
        guard: MemoryGuard,
        start: Checkpoint | None,
        group: WorkerGroup,
    ) -> None:
        super().__init__(settings := plan.settings, group, devices.strategy_of(group, settings))
        _warn_of_untrained_memory(built.model, plan)
        self._plan = plan
        self._built = built
        self._pool = pool
        self._guard = guard
        samplers = [self._worker_sampler(split) for split in plan.splits if split.scan.keys]
        in_ram = built.is_default and not devices.gpu_count()
        self._budget = divide_budget(settings, plan.splits, samplers, guard.watch, pool.workers, in_ram)
        self._feed = self._worker_feed(plan.train)
        self._coverage = Coverage(plan)
        self._entries: list[Entry] = []  # of the latest batch
        self._reported_skips = {split.name: set(split.error_policy.skipped) for split in plan.splits}
        self.validates = bool(plan.validation.scan.keys)
        self._validation = self._worker_feed(plan.validation) if self.validates else None
        own, replicas = built.own, self.strategy.num_replicas_in_sync
        compiles = built.is_default and replicas == 1 and not (own.losses or own.metrics or own.optimizer)
        if replicas > 1 and (whole := [name for name, it in own.losses.items() if not it.has_rows]):
            warn(
                f"the loss of {whole[0]} gives one number for a whole batch. Unless that is a mean over its "
                "rows, the result depends on the number of devices."
            )
        self.own_optimizer = own.optimizer
        self.objective = BehaviorCloningLoss(
            built.model,
            built.signature,
            settings.loss_weights,
            plan.sources,
            plan.fixed_shape() if compiles else None,
            own,
        )
        self.spec = plan.train.reader.spec
        self.chunk = plan.recurrent_chunk()
        self.progress = Progress(plan.layout(), plan.updates_per_epoch)
        if start:
            self._restore(start)
        sampler = self._feed.sampler
        steps = sampler.steps_by_episode().sum() * self.progress.per_epoch / sampler.batches_per_epoch
        self.epochs = self.progress.total_epochs(settings, round(steps))

    def describe(self) -> dict[str, str]:
        settings = self.settings
        length = next(
            f"{count} {name}" for name in ("updates", "steps", "epochs") if (count := getattr(settings, name))
        )
        cached = "; decoded episodes are cached" if self._feed.cache or self._feed.table else ""
        rows = f"windows of {settings.window} steps" if settings.window else "whole episodes"
        return {
            "training": f"{length}, {self._plan.updates_per_epoch} update(s) an epoch, "
            f"batches of {settings.batch_size} {rows}; "
            f"{settings.optimizer} {settings.learning_rate:g} {settings.schedule}; "
            f"{self._pool.workers} loader(s)",
            "RAM": f"budget {format_bytes(self._guard.watch.budget)}{cached}",
        }

    def record(self, run: RunFolder) -> RunRecord:
        plan, embeddings = self._plan, self._plan.embeddings
        classes = {name: label.classes for name, label in plan.task.labels.items() if label.classes}
        record: RunRecord = {
            "classes": run.record["classes"] if self.progress.position else classes,
            "sources": plan.sources,
            "fields": fields_record(plan.train.reader.source_spec),
            "columns": column_order_of(plan.train.reader.loader),
            "own_loader": own_loader_name(plan.train.reader.loader),
            "no_loss": plan.train.reader.no_loss,
            "dataset": plan.dataset_record(),
        }
        if embeddings:
            for name in ("encoder", "encoder_digest", "cameras"):
                record[name] = embeddings.record[name]
        return record

    @retried
    def begin(self, run: RunFolder) -> None:
        self._coverage.write(run)
        write_text(run / PROBLEMS, json.dumps(as_records(self._plan.problems), indent=2) + "\n")
        if embeddings := self._plan.embeddings:
            with atomic_file(Checkpoints(run).encoder) as temporary:
                shutil.copyfile(embeddings.path / ENCODER, temporary)
        copy_encoder(self._plan.task.encoders, run.path)

    def batches(self, monitor: Monitor) -> Iterator[Batch | None]:
        last = self.settings.epochs * self.progress.per_epoch if self.settings.epochs else _ENDLESS
        own = map(itemgetter(1), self._feed.batches(self.progress.position, last))
        return monitor.timing(map(self._across_workers, own))

    def note_update(self) -> None:
        for entry in self._entries:
            self._coverage.add(entry, self.progress)

    def validate(self, measure: MeasureStep, report: Report = lambda done, total: None) -> dict[str, float]:
        assert self._validation is not None
        own = evaluate(measure, self._validation, report)
        parts = self._gathered(own and own.sums.tolist(), self._plan.validation)
        return self.objective.means(np.sum(parts, axis=0)) if parts else {}

    def position(self) -> str:
        counters = self.progress.counters()
        return f"epoch {counters['epoch']}/{self.epochs}  episodes {counters['episodes']}"

    def capture(self) -> tuple[dict[str, Any], ArrayLists]:
        skipped = {split.name: split.error_policy.skipped for split in self._plan.splits}
        return {"skipped": skipped}, {"ledger": [self._coverage.trained]}

    def stopped(self, run: RunFolder) -> None:
        self._coverage.write(run)

    def finish(
        self, run: RunFolder, measure: MeasureStep, policy: TwinPolicy | None, display: Display
    ) -> str:
        self._feed.release()
        account = self._coverage.summarize(self.progress)
        split = self._plan.validation if self.validates else self._plan.train
        earlier = self._validation or self._feed
        earlier.release()
        # The chief evaluates every row itself, in batches no larger than one worker's, to stay in budget.
        sampler = split.sampler(replace(self.settings, batch_size=earlier.sampler.max_rows), shuffle=False)
        feed = self._feed_of(split, sampler, earlier.cache, earlier.table, training=False)
        evaluation = evaluate_fully(measure, feed, display, split.tasks)
        feed.release()
        with display.bar(1.0) as show:
            show(0, lambda: "replaying episodes for the verdict")
            judgement = guarded(partial(self._judge, policy, split), (SignalledError,)) if policy else NO_TWIN
        evaluation.write(run.path, split.name, judgement)
        self._coverage.write(run)
        return account

    def _judge(self, policy: TwinPolicy, split: Split) -> Judgement:
        plan = self._plan
        if plan.embeddings:  # that policy takes images, and the episodes hold their features
            policy = TwinPolicy(Twin(self._built.model, self._built.signature), spec=self.spec)
        elif any(self.spec[port.name].shape != port.shape for port in policy.signature.inputs):
            policy = TwinPolicy(policy._twin, spec=self.spec)
        episodes, training = (
            Recordings.of_split(self._pool, it, plan.task.embedded) for it in (split, plan.train)
        )
        return judge(
            candidate_of(policy, self.settings, self.progress.update), episodes, training, split.name
        )

    def _across_workers(self, batch: Batch | None) -> Batch | None:
        """If any worker has rows, all must make the update, so a worker with none gets a blank batch."""
        self._entries = self._gathered(batch and self._coverage.entry(batch), self._plan.train)
        return blank_batch(self.spec) if batch is None and self._entries else batch

    def _gathered(self, value: Any, split: Split) -> list[Any]:
        """Gather the non-empty `value` of every worker, and share which episodes each has skipped."""
        if self.group.size == 1:
            return [value] if value else []
        reported = self._reported_skips[split.name]
        news = {key: reason for key, reason in split.error_policy.skipped.items() if key not in reported}
        everyone = self.group.all_gather([value, news])
        for key, reason in (pair for _, theirs in everyone for pair in theirs.items()):
            reported.add(key)
            split.error_policy.report(EpisodeError(key, reason))
        return [theirs for theirs, _ in everyone if theirs]

    def _restore(self, start: Checkpoint) -> None:
        fresh, self.progress = self.progress, Progress(**start.state["progress"])
        if self.progress.layout != fresh.layout:
            self.progress.restart_epoch(fresh.layout, fresh.per_epoch)
            return
        self._coverage.trained = start.arrays["ledger"][0].copy()
        for split in self._plan.splits:
            split.error_policy.skipped.update(start.state["skipped"][split.name])

    def _worker_sampler(self, split: Split) -> Sampler:
        return split.sampler(self.settings, split is self._plan.train, self.group.rank, self.group.size)

    def _worker_feed(self, split: Split) -> Feed:
        """This worker's rows of each batch."""
        sampler, training = self._worker_sampler(split), split is self._plan.train
        table = self._table_of(split, sampler, training)
        return self._feed_of(split, sampler, self._cache_of(split), table, training)

    def _feed_of(
        self, split: Split, sampler: Sampler, cache: Cache | None, table: StepTable | None, training: bool
    ) -> Feed:
        share = _TRAINING_SHARE if training else 1 - _TRAINING_SHARE
        buffer = int(self._budget.buffer * share)
        changes = ChangeDetector(self._pool, split.reader.with_shrinker(Shrinker({})), split.scan)
        gpu = devices.only_gpu(self.strategy)
        stage = partial(copied_to, gpu) if gpu and training else None
        policy = split.error_policy
        return self._guard.add(
            Feed(self._pool, split.reader, sampler, policy, buffer, training, cache, changes, table, stage)
        )

    def _share_of(self, split: Split) -> float:
        return sum(split.scan.lengths) / sum(sum(other.scan.lengths) for other in self._plan.splits)

    def _table_of(self, split: Split, sampler: Sampler, training: bool) -> StepTable | None:
        """The split's table, which takes the place of its cache in memory while it lasts."""
        size, reader = self.settings.cache, split.reader
        if (
            self.settings.cache_dir
            or (training and reader.is_random)
            or not (size or is_repeatable(reader.loader))
        ):
            return None
        room = self._budget.cache if size is None else min(size, self._budget.cache)
        return make_table(self._pool, reader, sampler, split.scan.lengths, int(room * self._share_of(split)))

    def _cache_of(self, split: Split) -> Cache | None:
        """The split's cache, which gets a part of the space in proportion to its steps."""
        settings, share = self.settings, self._share_of(split)
        size = settings.cache
        if size and not settings.cache_dir:
            size = min(size, self._budget.cache)
        elif size is None and settings.epochs == 1 and not (settings.stride or settings.epoch_updates):
            size = 0
        default_size = int(self._budget.cache * share)
        return make_cache(
            split.reader, split.scan.keys, size and int(size * share), default_size, settings.cache_dir
        )


def _warn_of_untrained_memory(model: keras.Model, plan: Plan) -> None:
    longest = min(plan.settings.window or float("inf"), max(plan.train.scan.lengths))
    remembers = any(isinstance(layer, keras.layers.RNN) for layer in all_layers(model))
    context = max((it.context for it in all_layers(model) if isinstance(it, TransformerBlock)), default=0)
    if (seen := longest + plan.settings.burn_in) < min(context, max(plan.train.scan.lengths)):
        warn(
            f"the transformer attends to {context} steps, but is trained on at most {seen} in a row. "
            "Raise --window or --burn-in, or lower --context."
        )
    if remembers and longest + plan.settings.burn_in == 1:
        warn(
            "a recurrent model is trained on windows of one step, so its memory would never be trained. "
            "Raise --window, or use --memory none."
        )
