"""The training loop: updates, held-out loss, history, callbacks and checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import asdict

import keras
import numpy as np

from streamtrain.errors import StreamtrainError, listing
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.display import Display
from streamtrain.runs.files import Table
from streamtrain.runs.folder import RunFolder
from streamtrain.stream.batch import Batch
from streamtrain.stream.feed import Feed
from streamtrain.stream.watch import RamWatch
from streamtrain.training.evaluation import evaluate
from streamtrain.training.monitor import USAGE_COLUMNS, Monitor
from streamtrain.training.optimization import make_optimizer, rate_factor
from streamtrain.training.plan import Plan
from streamtrain.training.progress import Ledger, Progress
from streamtrain.training.step import MeasureStep, Objective, TrainStep

_ROW_EVERY = 100  # updates between rows of the history within a long epoch
_KEPT_CHECKPOINTS = 3
_ENDLESS = 2**62


class Loop:
    def __init__(
        self,
        plan: Plan,
        model: keras.Model,
        objective: Objective,
        feeds: tuple[Feed, Feed | None],
        run: RunFolder,
        watch: RamWatch,
        display: Display,
    ) -> None:
        self.progress = Progress()
        self.ledger = Ledger(plan)
        self.measure = MeasureStep(objective, plan.train.reader.spec)
        self._settings = settings = plan.settings
        self._model = model
        self._objective = objective
        self._optimizer = make_optimizer(settings, model)
        self._step = TrainStep(model, self._optimizer, objective, plan.train.reader.spec, settings.clip_norm)
        self._feed, self._held_out_feed = feeds
        self._per_epoch = self._feed.sampler.batches_per_epoch
        self._total = settings.updates or (settings.epochs or 0) * self._per_epoch
        self._run = run
        self._checkpoints = Checkpoints(run / "checkpoints")
        self._monitor = Monitor(watch)
        self._display = display
        self._rate = settings.learning_rate
        self._loss = math.nan

    def train(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        names = ["loss", *self._objective.weights]
        columns = ["update", "epoch", "episodes", "steps", *names, "gradient_norm", "learning_rate"]
        columns += [f"val_{name}" for name in names if self._held_out_feed]
        self._history = Table(self._run / "history.csv", columns)
        self._usage = Table(self._run / "usage.csv", USAGE_COLUMNS)
        self._model.stop_training = False
        vars(self._model)["optimizer"] = self._optimizer  # where callbacks look for it
        self._callbacks = keras.callbacks.CallbackList(
            list(callbacks),
            model=self._model,
            epochs=-(-self._total // self._per_epoch),
            steps=self._per_epoch,
            verbose=0,
        )
        self._callbacks.on_train_begin()
        logs = self._run_updates()
        self._callbacks.on_train_end(logs)
        self.save()

    def save(self) -> None:
        progress = self.progress
        arrays = {
            "model": [variable.numpy() for variable in self._model.variables],
            "optimizer": [variable.numpy() for variable in self._optimizer.variables],
            "ledger": [self.ledger.trained],
        }
        self._checkpoints.save(progress.update, Checkpoint(arrays, {"progress": asdict(progress)}))
        self._checkpoints.prune(_KEPT_CHECKPOINTS, [int(best["update"]) for best in progress.best.values()])
        self._run.update(counters=self._counters(), best=progress.best)

    @property
    def _done(self) -> float:
        return (self.progress.update if self._settings.updates else self.progress.position) / self._total

    def _counters(self) -> dict[str, int]:
        progress = self.progress
        epoch = -(-progress.position // self._per_epoch)
        return {
            "update": progress.update,
            "epoch": epoch,
            "episodes": progress.episodes,
            "steps": progress.steps,
        }

    def _run_updates(self) -> dict[str, float]:
        progress, logs = self.progress, {}
        batches = self._feed.batches(progress.position, _ENDLESS if self._settings.updates else self._total)
        with self._display.bar(1.0) as show:
            for index, batch in self._monitor.timing(batches):
                epoch, place = divmod(index, self._per_epoch)
                if place == 0:
                    self._callbacks.on_epoch_begin(epoch)
                if batch is not None:
                    self._update(batch, place)
                del batch
                progress.position += 1
                self._monitor.note(self._done, progress.steps)
                show(self._done, self._status)
                best = dict(progress.best)
                if place + 1 == self._per_epoch or self._done >= 1 or self._model.stop_training:
                    logs = self._end_epoch(epoch)
                elif (place + 1) % _ROW_EVERY == 0:
                    self._write_row({})
                if self._done >= 1 or self._model.stop_training:
                    break
                every = self._settings.checkpoint_every
                if progress.best != best or (every and progress.update % every == 0):
                    self.save()
        return logs

    def _update(self, batch: Batch, place: int) -> None:
        progress = self.progress
        self._callbacks.on_train_batch_begin(place)
        factor = rate_factor(self._settings, progress.update, self._total)
        result = self._step(batch, factor)
        if not (math.isfinite(result.loss) and math.isfinite(result.gradient_norm)):
            raise StreamtrainError(
                f"the loss is not finite at update {progress.update + 1} (loss "
                f"{result.loss:g}, gradient norm "
                f"{result.gradient_norm:g}), on these episodes: "
                f"{listing(dict.fromkeys(batch.episode_keys), 64)}. "
                "Check them and augment() for extreme values, or lower --learning-rate."
            )
        progress.update += 1
        self.ledger.add(batch, progress)
        sums = np.append(result.totals, [result.gradient_norm, 1])
        progress.row_sums = (sums + (progress.row_sums or 0)).tolist()
        progress.epoch_sums = (sums + (progress.epoch_sums or 0)).tolist()
        self._loss, self._rate = result.loss, factor
        if self._callbacks.callbacks:
            self._callbacks.on_train_batch_end(place, self._objective.means(result.totals))

    def _means(self, sums: list[float]) -> dict[str, float]:
        if not sums:
            return {}
        means = self._objective.means(np.reshape(sums[:-2], (2, -1)))
        rate = float(self._optimizer.learning_rate) * self._rate
        return {**means, "gradient_norm": sums[-2] / sums[-1], "learning_rate": rate}

    def _write_row(self, held_out: dict[str, float]) -> None:
        progress = self.progress
        values = {**self._means(progress.row_sums), **held_out}
        self._history.append({**self._counters(), **{name: f"{value:.8g}" for name, value in values.items()}})
        self._usage.append(self._monitor.row(progress.update, progress.steps))
        progress.row_sums = []

    def _end_epoch(self, epoch: int) -> dict[str, float]:
        progress, held_out = self.progress, self._validate()
        logs = {**self._means(progress.epoch_sums), **held_out}
        progress.epoch_sums = []
        self._write_row(held_out)
        if "val_loss" in logs and logs["val_loss"] < progress.best.get("loss", {}).get("value", math.inf):
            progress.best["loss"] = {"update": progress.update, "value": logs["val_loss"]}
        self._loss = logs.get("loss", math.nan)
        losses = [
            name for name in self._objective.weights if name.endswith("_loss") and f"val_{name}" in logs
        ]
        heads = [f"{name.removesuffix('_loss')} {logs[f'val_{name}']:.4g}" for name in losses]
        result = f"  held out {logs['val_loss']:.4g}" if held_out else ""
        result += f" ({', '.join(heads)})" if len(heads) > 1 else ""
        self._display.say(
            self._position()
            + result
            + ("" if self._display.live else f"  {self._monitor.status(self._done)}")
        )
        self._callbacks.on_epoch_end(epoch, logs)
        return logs

    def _validate(self) -> dict[str, float]:
        if self._held_out_feed is None:
            return {}
        self._callbacks.on_test_begin()
        evaluation = evaluate(self.measure, self._held_out_feed)
        results = (
            {name: value for name, value in evaluation.total.items() if name != "steps"} if evaluation else {}
        )
        self._callbacks.on_test_end(results)
        return {f"val_{name}": value for name, value in results.items()}

    def _position(self) -> str:
        epochs = -(-self._total // self._per_epoch)
        return (
            f"epoch {self._counters()['epoch']}/{epochs}  episodes {self.progress.episodes}  "
            f"loss {self._loss:.4g}"
        )

    def _status(self) -> str:
        return f"{self._position()}  {self._monitor.status(self._done)}"
