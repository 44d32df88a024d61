"""Saves everything that the next update depends on."""

import time
from dataclasses import asdict

from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.mirror import Mirror
from streamtrain.training import state
from streamtrain.training.job import Course
from streamtrain.training.learner import Learner
from streamtrain.training.logs.history import Journal


class Keeper:
    def __init__(self, course: Course, learner: Learner, run: RunFolder) -> None:
        self.mirror = Mirror(run, course.settings.mirror)
        self._course = course
        self._learner = learner
        self._run = run
        self._checkpoints = Checkpoints(run)
        self._saved_at = time.monotonic()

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
        arrays |= self._learner.capture()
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
