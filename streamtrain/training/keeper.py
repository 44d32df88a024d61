"""Saves everything that the next update depends on, and restores it."""

import time
from dataclasses import asdict

import keras
import numpy as np

from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.mirror import Mirror
from streamtrain.training import state
from streamtrain.training.averaging import Average
from streamtrain.training.journal import Journal
from streamtrain.training.ledger import Ledger
from streamtrain.training.plan import Plan
from streamtrain.training.progress import Progress


class Keeper:
    """`progress` and `ledger` are those of the checkpoint `start`, or new ones."""

    def __init__(
        self,
        plan: Plan,
        model: keras.Model,
        optimizer: keras.Optimizer,
        average: Average,
        run: RunFolder,
        start: Checkpoint | None,
    ) -> None:
        self.ledger = Ledger(plan)
        self.progress = Progress(plan.layout(), plan.updates_per_epoch)
        self.mirror = Mirror(run, plan.settings.mirror)
        self._plan = plan
        self._run = run
        self._checkpoints = Checkpoints(run)
        self._variables = state.training_variables(model, optimizer)
        if average.variables:
            self._variables["average"] = average.variables
        places = {id(weight): place for place, weight in enumerate(model.weights)}
        self._averaged = np.array([places[id(weight)] for weight in model.trainable_weights])
        self._saved_at = time.monotonic()
        if start is not None:
            self._restore(start, optimizer)

    def is_due(self) -> bool:
        settings = self._plan.settings
        by_count = settings.checkpoint_every and self.progress.update % settings.checkpoint_every == 0
        return bool(by_count) or time.monotonic() - self._saved_at >= settings.checkpoint_interval

    def save(self, journal: Journal, callbacks: state.CallbackStates) -> None:
        values, arrays = callbacks.capture()
        arrays |= {owner: [part.numpy() for part in parts] for owner, parts in self._variables.items()}
        arrays |= {"averaged": [self._averaged]} if "average" in arrays else {}
        plain = {
            "progress": asdict(self.progress),
            "history_rows": journal.rows,
            "learning_rate": self._plan.settings.learning_rate,
            "skipped": {split.name: split.faults.skipped for split in self._plan.splits},
            "callbacks": values,
            "generators": state.generator_state(),
        }
        journal.flush()
        self._checkpoints.save(
            Checkpoint(self.progress.update, {**arrays, "ledger": [self.ledger.trained]}, plain)
        )
        self._run.update(counters=self.progress.counters(), best=self.progress.best)
        best = [int(entry["update"]) for entry in self.progress.best.values()]
        self._checkpoints.prune(self._plan.settings.keep_checkpoints, best)
        self.mirror.update()
        self._saved_at = time.monotonic()

    def _restore(self, start: Checkpoint, optimizer: keras.Optimizer) -> None:
        for owner, variables in self._variables.items():
            state.assign(variables, start.arrays[owner], f"the checkpoint at update {start.update}")
        if (
            start.state["learning_rate"] != self._plan.settings.learning_rate
        ):  # else a callback's value stands
            optimizer.learning_rate = self._plan.settings.learning_rate
        fresh, self.progress = self.progress, Progress(**start.state["progress"])
        if self.progress.layout != fresh.layout:
            self.progress.lay_out_anew(fresh.layout, fresh.per_epoch)
            return
        self.ledger.trained = start.arrays["ledger"][0].copy()
        for split in self._plan.splits:
            split.faults.skipped.update(start.state["skipped"][split.name])
