"""From a built model to a finished run folder."""

from collections.abc import Sequence

import keras

from streamtrain.data.loader import overrides
from streamtrain.errors import StreamtrainError
from streamtrain.models.diagram import draw_model
from streamtrain.models.storage import save_model
from streamtrain.models.twin import Twin
from streamtrain.runs.config import config_text
from streamtrain.runs.display import Display
from streamtrain.runs.files import publish_text, publishing
from streamtrain.runs.folder import RunFolder, versions
from streamtrain.runs.report import write_report
from streamtrain.stream.feed import Feed
from streamtrain.stream.pool import Pool
from streamtrain.stream.watch import RamWatch
from streamtrain.training.building import Built
from streamtrain.training.cloning import Cloning
from streamtrain.training.evaluation import evaluate_fully
from streamtrain.training.loop import Loop
from streamtrain.training.plan import Plan, Split

_BUFFER_SHARE = 0.25  # of the memory budget, for batches loaded ahead


class Fitting:
    def __init__(
        self, plan: Plan, built: Built, pool: Pool, run: RunFolder, watch: RamWatch, display: Display
    ) -> None:
        self._plan = plan
        self._built = built
        self._pool = pool
        self._run = run
        self._watch = watch
        self._display = display
        self._feed = self._feed_of(plan.train, training=True)
        self._held_out_feed = (
            self._feed_of(plan.held_out, training=False) if plan.held_out.survey.keys else None
        )
        objective = Cloning(built.model, built.signature, plan.settings.loss_weights)
        self._loop = Loop(
            plan, built.model, objective, (self._feed, self._held_out_feed), run, watch, display
        )

    def describe(self) -> str:
        settings, sampler = self._plan.settings, self._feed.sampler
        length = f"{settings.updates} updates" if settings.updates else f"{settings.epochs} epochs"
        rows = f"windows of {settings.window} steps" if settings.window else "whole episodes"
        return (
            f"{length}, {sampler.batches_per_epoch} update(s) an epoch, "
            f"batches of {settings.batch_size} {rows}; "
            f"{settings.optimizer} {settings.learning_rate:g} {settings.schedule}; "
            f"{self._pool.workers} loader(s)"
        )

    def run(self, callbacks: Sequence[keras.callbacks.Callback]) -> Twin | None:
        self._begin()
        try:
            self._loop.train(callbacks)
            return self._finish()
        except BaseException as error:
            self._record_failure(error)
            raise
        finally:
            vars(self._built.model).pop("optimizer", None)

    def _feed_of(self, split: Split, training: bool) -> Feed:
        sampler = split.sampler(self._plan.settings, shuffle=training)
        return Feed(
            self._pool, split.reader, sampler, split.faults, int(self._watch.budget * _BUFFER_SHARE), training
        )

    def _begin(self) -> None:
        run, settings = self._run, self._plan.settings.to_values()
        run.update(
            status="running",
            settings=settings,
            fields=self._plan.fields_record(),
            signature=self._built.signature.to_json(),
            classes={name: label.classes for name, label in self._plan.task.labels.items() if label.classes},
            no_loss=self._plan.train.reader.no_loss,
            dataset=self._plan.dataset_record(),
            counters={"update": 0, "epoch": 0, "episodes": 0, "steps": 0},
            versions=versions(),
        )
        publish_text(run / "config.yaml", config_text(settings))
        self._loop.ledger.write(run)
        draw_model(self._built.model, run / "model.png")

    def _finish(self) -> Twin | None:
        """The model is saved first: whatever fails later, the training is not lost."""
        plan, run, loop = self._plan, self._run, self._loop
        with publishing(run / "model.keras") as draft:
            save_model(self._built.model, draft)
        twin = self._built.twin(plan) if self._built.has_twin else None
        if twin is not None:
            with publishing(run / "twin.keras") as draft:
                save_model(twin, draft)
        epochs, rest = divmod(loop.progress.position, self._feed.sampler.batches_per_epoch)
        exact_lengths = bool(plan.settings.window) or not overrides(plan.train.reader.loader, "augment")
        account = loop.ledger.reconcile(epochs, rest > 0, exact_lengths)
        self._feed.release()
        evaluation = evaluate_fully(
            loop.measure, self._held_out_feed or self._feed_of(plan.train, training=False)
        )
        evaluation.write(run.path, "val" if self._held_out_feed else "train")
        loop.ledger.write(run)
        run.update(
            status="finished", account=account, twin="checked" if twin else None, peak_ram=self._watch.peak
        )
        write_report(run)
        self._display.say(account)
        return twin

    def _record_failure(self, error: BaseException) -> None:
        try:
            self._loop.ledger.write(self._run)
            self._run.update(status="failed", error=str(error) or type(error).__name__)
        except StreamtrainError:
            pass  # the disk may be what failed, and the first error says so
