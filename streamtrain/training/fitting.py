"""From a built model to a finished run folder."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import keras

from streamtrain.envs.rollout import Ground
from streamtrain.errors import StreamtrainError
from streamtrain.formats.embeddings import ENCODER, embeddings_behind
from streamtrain.models.diagram import draw_model
from streamtrain.models.storage import save_model
from streamtrain.models.twin import Twin
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.config import config_text
from streamtrain.runs.display import Display
from streamtrain.runs.files import publish_text, publishing
from streamtrain.runs.folder import RunFolder, versions
from streamtrain.runs.report import write_report
from streamtrain.stream.cache import Cache, make_cache
from streamtrain.stream.feed import Feed
from streamtrain.stream.pool import Pool
from streamtrain.stream.pressure import Relief
from streamtrain.training.budget import share_out
from streamtrain.training.building import Built, outline
from streamtrain.training.cloning import Cloning
from streamtrain.training.evaluation import evaluate_fully
from streamtrain.training.loop import Loop
from streamtrain.training.plan import Plan, Split
from streamtrain.training.signals import SignalledError, Signals, exception_for
from streamtrain.training.sources import own_loader_name
from streamtrain.training.trials import Trials
from streamtrain.units import format_bytes

_TRAINING_SHARE = 0.7  # of the buffer, where held-out batches need the rest


class Fitting:
    def __init__(
        self,
        plan: Plan,
        built: Built,
        pool: Pool,
        relief: Relief,
        run: RunFolder,
        display: Display,
        start: Checkpoint | None,
        grounds: Sequence[Ground],
    ) -> None:
        trials = Trials(grounds, built, plan.settings, run, display) if grounds else None
        self._envs = [ground.name for ground in grounds]
        self._plan = plan
        self._built = built
        self._pool = pool
        self._relief = relief
        self._run = run
        self._display = display
        self._start = start
        self._shares = share_out(plan, relief.watch, pool.workers, built.is_default)
        self._feed = self._feed_of(plan.train, training=True)
        self._held_out_feed = (
            self._feed_of(plan.held_out, training=False) if plan.held_out.survey.keys else None
        )
        objective = Cloning(built.model, built.signature, plan.settings.loss_weights, plan.sources)
        feeds = self._feed, self._held_out_feed
        self._loop = Loop(plan, built.model, objective, feeds, run, relief.watch, display, start, trials)

    def describe(self) -> dict[str, str]:
        settings = self._plan.settings
        length = next(
            f"{count} {name}" for name in ("updates", "steps", "epochs") if (count := getattr(settings, name))
        )
        cached = "; decoded episodes are cached" if self._feed.cache else ""
        rows = f"windows of {settings.window} steps" if settings.window else "whole episodes"
        return {
            "model": self._built.describe(settings),
            "training": f"{length}, {self._plan.updates_per_epoch} update(s) an epoch, "
            f"batches of {settings.batch_size} {rows}; "
            f"{settings.optimizer} {settings.learning_rate:g} {settings.schedule}; "
            f"{self._pool.workers} loader(s)",
            "RAM": f"budget {format_bytes(self._relief.watch.budget)}{cached}",
            "run": f"{self._run.path}{f', resumed at update {self._start.update}' if self._start else ''}",
        }

    def run(self, callbacks: Sequence[keras.callbacks.Callback], deadline: float) -> Twin | None:
        signals = Signals()
        try:
            with signals.held(), self._pool.checking(signals.check):
                self._begin()
                self._loop.train(callbacks, deadline)
                return self._finish()
        except SignalledError as stop:
            self._record_stop("interrupted", stop)
            raise exception_for(stop.number) from None
        except BaseException as error:
            self._record_stop("failed" if isinstance(error, Exception) else "interrupted", error)
            raise
        finally:
            vars(self._built.model).pop("optimizer", None)

    def _feed_of(self, split: Split, training: bool) -> Feed:
        sampler = split.sampler(self._plan.settings, shuffle=training)
        share = _TRAINING_SHARE if training else 1 - _TRAINING_SHARE
        buffer = int(self._shares.buffer * share)
        feed = Feed(self._pool, split.reader, sampler, split.faults, buffer, training, self._cache_of(split))
        return self._relief.add(feed)

    def _cache_of(self, split: Split) -> Cache | None:
        """Each split has a part of the room in proportion to its steps."""
        settings = self._plan.settings
        share = sum(split.survey.lengths) / sum(sum(other.survey.lengths) for other in self._plan.splits)
        size = settings.cache
        if size and not settings.cache_dir:
            size = min(size, self._shares.cache)
        elif size is None and settings.epochs == 1 and not (settings.stride or settings.epoch_updates):
            size = 0
        usual = int(self._shares.cache * share)
        return make_cache(
            split.reader, split.survey.keys, size and int(size * share), usual, settings.cache_dir
        )

    def _begin(self) -> None:
        plan, run, checkpoints = self._plan, self._run, Checkpoints(self._run)
        settings = plan.settings.to_values()
        if self._start:
            checkpoints.set_aside_after(self._start.update)
        else:
            run.record["classes"] = {
                name: label.classes for name, label in plan.task.labels.items() if label.classes
            }
        embeddings = embeddings_behind(plan.train.reader.loader) if plan.task.embedded else None
        if embeddings:
            run.record |= {name: embeddings.record[name] for name in ("encoder", "encoder_digest", "cameras")}
        run.update(
            id=run.record.get("id") or uuid.uuid4().hex,
            status="running",
            error=None,
            settings=settings,
            signature=self._built.signature.to_json(),
            sources=plan.sources,
            envs=self._envs,
            fields=plan.fields_record(),
            own_loader=own_loader_name(plan.train.reader.loader),
            no_loss=plan.train.reader.no_loss,
            dataset=plan.dataset_record(),
            counters=self._loop.progress.counters(),
            best=self._loop.progress.best,
            versions=versions(),
        )
        publish_text(run / "config.yaml", config_text(settings))
        self._loop.keeper.ledger.write(run)
        if not self._start:
            _publish_model(self._built.model, checkpoints.network)
            publish_text(checkpoints.outline, json.dumps(outline(self._built.model)))
            draw_model(self._built.model, run / "model.png")
        if embeddings:
            with publishing(checkpoints.encoder) as draft:
                shutil.copyfile(embeddings.path / ENCODER, draft)
        if self._built.own_twin is not None:
            _publish_model(self._built.own_twin, checkpoints.own_twin)

    def _finish(self) -> Twin | None:
        """The model is saved first: whatever fails later, the training is not lost."""
        plan, run, progress, ledger = self._plan, self._run, self._loop.progress, self._loop.keeper.ledger
        self._feed.release()
        _publish_model(self._built.model, run / "model.keras")
        twin = self._built.twin(plan) if self._built.has_twin else None
        if twin is not None:
            _publish_model(twin, run / "twin.keras")
        account = ledger.reconcile(progress)
        evaluation = evaluate_fully(
            self._loop.measure, self._held_out_feed or self._feed_of(plan.train, training=False)
        )
        evaluation.write(run.path, "val" if self._held_out_feed else "train")
        ledger.write(run)
        over = progress.is_over(plan.settings)
        run.record |= {
            "status": "finished" if over else "out of time",
            "account": account,
            "twin": "checked" if twin else None,
            "peak_ram": self._relief.watch.peak,
            "replaced_loaders": self._pool.replacements,
        }
        write_report(run)
        run.update()  # last: a run that calls itself finished has all of its files
        self._loop.keeper.mirror.update()
        self._display.say(account if over else f"{account}\nstopped by --max-time. {self._how_to_resume()}")
        return twin

    def _how_to_resume(self) -> str:
        return f"Go on with: streamtrain fit --resume --run-dir {self._run.path}"

    def _record_stop(self, status: str, error: BaseException) -> None:
        with contextlib.suppress(
            StreamtrainError
        ):  # the disk may be what failed, and the first error says so
            self._loop.keeper.ledger.write(self._run)
            self._run.update(
                status=status, error=str(error) or type(error).__name__, peak_ram=self._relief.watch.peak
            )
        if updates := Checkpoints(self._run).updates():
            self._display.say(
                f"{status}; the last checkpoint is at update {updates[-1]}. {self._how_to_resume()}"
            )


def _publish_model(model: keras.Model, path: Path) -> None:
    with publishing(path) as draft:
        save_model(model, draft)
