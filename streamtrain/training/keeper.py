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
from streamtrain.training.course import Course
from streamtrain.training.journal import Journal


class Keeper:
    def __init__(
        self,
        course: Course,
        model: keras.Model,
        optimizer: keras.Optimizer,
        average: Average,
        run: RunFolder,
        start: Checkpoint | None,
    ) -> None:
        self.mirror = Mirror(run, course.settings.mirror)
        self._course = course
        self._run = run
        self._checkpoints = Checkpoints(run)
        self._variables = state.training_variables(model, optimizer)
        if beside := course.objective.own_variables:
            self._variables["objective"] = list(beside)
        if average.variables:
            self._variables["average"] = average.variables
        places = {id(weight): place for place, weight in enumerate(model.weights)}
        self._averaged = np.array([places[id(weight)] for weight in model.trainable_weights])
        self._saved_at = time.monotonic()
        if start is not None:
            self._restore(start, optimizer)

    def is_due(self) -> bool:
        course, settings = self._course, self._course.settings
        by_count = settings.checkpoint_every and course.progress.update % settings.checkpoint_every == 0
        by_time = time.monotonic() - self._saved_at >= settings.checkpoint_interval
        return bool(by_count or by_time or course.milestones)

    def note_milestones(self) -> None:
        course = self._course
        course.progress.milestones |= dict.fromkeys(course.milestones, course.progress.update)
        course.milestones.clear()

    def save(self, journal: Journal, callbacks: state.CallbackStates) -> None:
        course, progress = self._course, self._course.progress
        self.note_milestones()
        values, arrays = callbacks.capture()
        arrays |= {owner: [part.numpy() for part in parts] for owner, parts in self._variables.items()}
        arrays |= {"averaged": [self._averaged]} if "average" in arrays else {}
        own_values, own_arrays = course.capture()
        plain = {
            "progress": asdict(progress),
            "history_rows": journal.rows,
            "learning_rate": course.settings.learning_rate,
            "callbacks": values,
            "generators": state.generator_state(),
        }
        journal.flush()
        self._checkpoints.save(Checkpoint(progress.update, arrays | own_arrays, plain | own_values))
        self._run.update(**progress.record())
        best = [int(entry["update"]) for entry in progress.best.values()]
        self._checkpoints.prune(course.settings.keep_checkpoints, [*best, *progress.milestones.values()])
        course.captured()
        self.mirror.update()
        self._saved_at = time.monotonic()

    def _restore(self, start: Checkpoint, optimizer: keras.Optimizer) -> None:
        for owner, variables in self._variables.items():
            state.assign(variables, start.arrays[owner], f"the checkpoint at update {start.update}")
        asked = self._course.settings.learning_rate
        if start.state["learning_rate"] != asked:  # else a callback's value stands
            optimizer.learning_rate = asked
