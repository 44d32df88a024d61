"""Checkpoints during training. Each holds everything that the next update depends on."""

import time
from dataclasses import asdict

from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.mirror import Mirror
from streamtrain.training import state
from streamtrain.training.job import TrainingJob
from streamtrain.training.learner import Learner
from streamtrain.training.logs.history import History


class Checkpointer:
    """Decides when a checkpoint is due, writes it, prunes older ones and updates the mirror."""

    def __init__(self, job: TrainingJob, learner: Learner, run: RunFolder) -> None:
        self.mirror = Mirror(run, job.settings.mirror)
        self._job = job
        self._learner = learner
        self._run = run
        self._checkpoints = Checkpoints(run)
        self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        job, settings = self._job, self._job.settings
        by_count = settings.checkpoint_every and job.progress.update % settings.checkpoint_every == 0
        by_time = time.monotonic() - self._saved_at >= settings.checkpoint_interval
        return bool(by_count or by_time or job.milestones)

    def note_milestones(self) -> None:
        job = self._job
        job.progress.milestones |= dict.fromkeys(job.milestones, job.progress.update)
        job.milestones.clear()

    def save(self, history: History, callbacks: state.CallbackStates) -> None:
        job, progress = self._job, self._job.progress
        self.note_milestones()
        values, arrays = callbacks.capture()
        arrays |= self._learner.capture()
        own_values, own_arrays = job.capture()
        plain = {
            "progress": asdict(progress),
            "history_rows": history.rows,
            "learning_rate": job.settings.learning_rate,
            "callbacks": values,
            "generators": state.generator_state(),
        }
        history.flush()
        self._checkpoints.save(Checkpoint(progress.update, arrays | own_arrays, plain | own_values))
        self._run.update(**progress.record())
        best = [entry["update"] for entry in progress.best.values()]
        self._checkpoints.prune(job.settings.keep_checkpoints, [*best, *progress.milestones.values()])
        job.captured()
        self.mirror.update()
        self._saved_at = time.monotonic()
