"""The training loop: updates, validation, history, callbacks and checkpoints.

Everything that it does is decided by `Progress`, which every checkpoint holds. So a run that is stopped
and resumed makes the same updates, history rows and callback calls as an uninterrupted one.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import keras

from streamtrain.errors import StreamtrainError
from streamtrain.runs.checkpoints import Checkpoint
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.stream.batch import Batch
from streamtrain.training import state
from streamtrain.training.checkpointer import Checkpointer
from streamtrain.training.distributed.worker_loop import LOAD, UPDATE, VALIDATE
from streamtrain.training.divergence import WeightCheck, check_update, has_exploded
from streamtrain.training.job import TrainingJob
from streamtrain.training.learner import Learner
from streamtrain.training.logs import history
from streamtrain.training.logs.monitor import Monitor
from streamtrain.training.optimization import rate_factor
from streamtrain.training.periodic_rollouts import PeriodicRollouts
from streamtrain.training.signals import SignalledError
from streamtrain.training.step import Update


class Loop:
    def __init__(
        self,
        job: TrainingJob,
        model: keras.Model,
        run: RunFolder,
        monitor: Monitor,
        display: Display,
        start: Checkpoint | None,
        rollouts: PeriodicRollouts | None,
    ) -> None:
        self._rollouts = rollouts
        self._job = job
        self._settings = job.settings
        self._model = model
        self._objective = job.objective
        self._group = job.group
        self._learner = learner = Learner(job, model, start)
        self._optimizer, self._average, self.measure = learner.optimizer, learner.average, learner.measure
        self._weight_check = WeightCheck(model, learner.measure, learner.average)
        self._show: Callable[[float, Callable[[], str]], None] = lambda done, status: None
        self.checkpointer = Checkpointer(job, learner, run)
        self.progress = job.progress
        self._run = run
        self._start = start
        self._monitor = monitor
        self._display = display
        self._loss = self._first_loss = math.nan
        # If a run diverges again after its rate was lowered, that checkpoint is beyond help.
        self.checkpoint_is_sound = not start or start.state["learning_rate"] <= job.settings.learning_rate
        self._logs: dict[str, float] = {}
        self._unread: list[tuple[Update, int, list[str]]] = []  # with each update's number and episodes
        self._read_at = -math.inf

    def train(self, callbacks: Sequence[keras.callbacks.Callback], deadline: float) -> None:
        """Train until the run is complete, or until `time.monotonic()` reaches `deadline`."""
        start, progress = self._start, self.progress
        rows = start.state["history_rows"] if start else 0
        self._history = history.History(self._run, self._job, rows)
        for callback in callbacks:
            state.resolve_monitor_mode(callback)
        self._model.stop_training = False
        vars(self._model)["optimizer"] = self._optimizer  # where callbacks look for it
        self._callbacks = keras.callbacks.CallbackList(
            list(callbacks),
            model=self._model,
            epochs=self._job.epochs,
            steps=progress.per_epoch,
            verbose=0,
        )
        self._callbacks.on_train_begin()
        self._callback_states = state.CallbackStates(callbacks)
        if start:
            self._callback_states.restore(start.state["callbacks"], start.arrays)
            state.restore_generators(start.state["generators"])
            self._start = None
        with self._display.bar(1.0) as show:
            self._show = show
            batches = self._job.batches(self._monitor)
            if self._evaluate_if_due():
                self._save()
            while not progress.is_over(self._settings) and time.monotonic() < deadline:
                self._advance(batches)
                self._monitor.note(progress.done(self._settings), progress.steps)
                show(progress.done(self._settings), self._status)
                if self._evaluate_if_due() or self.checkpointer.is_due():
                    self._save()
            self._save()
            self._end_training()

    def _evaluate_if_due(self) -> bool:
        """Run rollouts and validate, if either is due. True if the current weights set a new best."""
        best = self.progress.best
        if self._rollouts and self._rollouts.are_due(self.progress, self._job.epochs):
            self._read_results()
            with self._saving_if_stopped():
                self._roll_out(self._rollouts)
        self._close_epoch_if_due()
        return self.progress.best is not best

    def _roll_out(self, rollouts: PeriodicRollouts) -> None:
        self._weight_check(self.progress.update)
        with self._monitor.spending("rollouts"), self._average.applied():
            rows = rollouts.run(self.progress, partial(self._report, "rollout"))
        self._history.write_rollouts(rows)

    def _save(self) -> None:
        self._read_results()
        with self._monitor.spending("checkpoints"):
            loss = self._weight_check(self.progress.update)
            self.checkpoint_is_sound = not has_exploded(loss, self._first_loss)
            self._run.record["seconds"] = self._monitor.seconds()
            self.checkpointer.save(self._history, self._callback_states)

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        """Save a checkpoint if the block is stopped. Stops are raised in waits, never in an update."""
        try:
            yield
        except (StreamtrainError, SignalledError):
            if self._job.is_savable:
                self._save()
            raise

    def _advance(self, batches: Iterator[Batch | None]) -> None:
        progress = self.progress
        with self._saving_if_stopped():
            self._group.broadcast([LOAD])
            batch = next(batches)
        place = progress.place
        if place == 0:
            self._callbacks.on_epoch_begin(progress.epochs)
        elif self._job.row_every and place % self._job.row_every == 0:
            self._read_results()
            if progress.row_sums:
                self._write_row({})
        if batch is not None:
            self._update(batch, place)
        progress.position += 1
        self._end_if_a_callback_stopped()

    def _end_if_a_callback_stopped(self) -> None:
        if self._model.stop_training:
            self.progress.end(self._settings)

    def _update(self, batch: Batch, place: int) -> None:
        progress = self.progress
        self._callbacks.on_train_batch_begin(place)
        if progress.skipping:
            progress.skipping = False
            return
        factor = rate_factor(self._settings, progress.update, progress.done(self._settings))
        if self._job.own_optimizer:
            factor *= self._job.own_optimizer.rate_factor(progress.update)
        if place == 0 or self._weight_check.batch is None:
            self._weight_check.keep_part_of(batch)
        if self._group.size > 1:
            rate = self._learner.learning_rate if self._callbacks.callbacks else None
            self._group.broadcast([UPDATE, rate, factor])
        with self._monitor.spending("updates"), self._group.watching():
            result = self._learner.step(batch, factor)
        self._unread.append((result, progress.update + 1, batch.episode_keys))
        if self._callbacks.callbacks or time.monotonic() - self._read_at >= self._job.unread_seconds:
            self._read_results()
        progress.update += 1
        progress.rate_factor = factor
        self._job.note_update()
        if self._callbacks.callbacks:
            self._callbacks.on_train_batch_end(place, self._objective.means(result.totals))

    def _read_results(self) -> None:
        """Wait for the updates so far, check them and add them up. Nothing is shown or saved before this."""
        progress, unread, self._unread = self.progress, self._unread, []
        with self._monitor.spending("updates"), self._group.watching():
            losses = [result.loss for result, _, _ in unread]
        for loss, (result, number, keys) in zip(losses, unread, strict=True):
            check_update(result, number, keys)
            progress.row_sums = history.added(progress.row_sums, result)
            progress.epoch_sums = history.added(progress.epoch_sums, result)
            self._loss = loss
            self._first_loss = loss if math.isnan(self._first_loss) else self._first_loss
        self._read_at = time.monotonic()

    def _means(self, sums: list[float]) -> dict[str, float]:
        rate = self._learner.learning_rate * self.progress.rate_factor
        return {**history.means(self._objective, sums), "learning_rate": rate}

    def _write_row(self, results: dict[str, float]) -> None:
        progress = self.progress
        usage = self._monitor.row(progress.update, progress.steps)
        self._history.write(progress.counters(), self._means(progress.row_sums) | results, usage)
        progress.row_sums = []

    def _close_epoch_if_due(self) -> None:
        progress = self.progress
        if progress.epoch_is_complete:
            self._read_results()
            with self._saving_if_stopped():
                validation = self._validate()
            self._close_epoch(validation)
            progress.close_epoch()
            self._end_if_a_callback_stopped()

    def _end_training(self) -> None:
        """Run the final rollouts and validation. They follow the last checkpoint, so a resume undoes them."""
        if self._rollouts and self.progress.tried_at != self.progress.update:
            self._roll_out(self._rollouts)
        if self.progress.place:
            self._close_epoch(self._validate())
        self._run.update(best=self.progress.best, seconds=self._monitor.seconds())
        if (
            self._settings.patience
            and self.progress.waited >= self._settings.patience
            and self.progress.ended_at
        ):
            self._display.say(
                f"stopped early: the last {self.progress.waited} evaluations were no better in "
                f"{self._settings.patience_on}"
            )
        self._average.swap()  # the final model keeps the averaged weights
        self._callbacks.on_train_end(self._logs | self._history.latest_rollouts())
        self.checkpointer.note_milestones()
        self._run.update(milestones=self.progress.milestones)

    def _close_epoch(self, validation: dict[str, float]) -> None:
        progress = self.progress
        results = validation | self._job.results()
        self._logs = logs = self._means(progress.epoch_sums) | results | self._history.latest_rollouts()
        self._write_row(results)
        progress.note_result("loss", logs.get("val_loss"), self._settings)
        self._loss = logs.get("loss", math.nan)
        losses = [
            name for name in self._objective.weights if name.endswith("_loss") and f"val_{name}" in logs
        ]
        heads = [f"{name.removesuffix('_loss')} {logs[f'val_{name}']:.4g}" for name in losses]
        result = f"  validation {logs['val_loss']:.4g}" if validation else ""
        result += f" ({', '.join(heads)})" if len(heads) > 1 else ""
        if self._job.prints_epoch():
            self._display.say(self._position() + result if self._display.live else self._status(result))
        with self._average.applied():  # a callback that keeps weights must get those that were measured
            self._callbacks.on_epoch_end(progress.epochs, logs)

    def _validate(self) -> dict[str, float]:
        if not self._job.validates:
            return {}
        self._callbacks.on_test_begin()
        with self._monitor.spending("validation"), self._average.applied():
            self._group.broadcast([VALIDATE])
            results = self._job.validate(self.measure, partial(self._report, "validation batch"))
        self._callbacks.on_test_end(results)
        return {f"val_{name}": value for name, value in results.items()}

    def _report(self, what: str, done: int, total: int) -> None:
        self._show(self.progress.done(self._settings), lambda: f"{self._position()}  {what} {done}/{total}")

    def _position(self) -> str:
        return self._job.position() + ("" if math.isnan(self._loss) else f"  loss {self._loss:.4g}")

    def _status(self, result: str = "") -> str:
        return (
            f"{self._position()}{result}  {self._monitor.status(min(1, self.progress.done(self._settings)))}"
        )
