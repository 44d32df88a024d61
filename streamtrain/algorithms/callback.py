"""The base class of callbacks that observe and control online training."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np

from streamtrain.algorithms.progress import RoundProgress
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.runs.checkpoints import is_free_name


class _Job(Protocol):
    """The part of `OnlineJob` that a callback uses."""

    command: str
    progress: RoundProgress
    milestones: list[str]


class Callback(keras.callbacks.Callback):
    """A Keras callback for online training. An epoch is a round, and it also sees each episode.

    Attributes that hold numbers, text, or lists and dicts of those are saved in checkpoints.

    Attributes:
        columns: the names of the values that it will `log`.
    """

    columns: Sequence[str] = ()
    _online_job: _Job

    def on_episode_end(self, episode: Mapping[str, np.ndarray], result: Mapping[str, Any]) -> None:
        """Called for each episode in order, before the `on_epoch_begin` of the round that trains on it.

        Args:
            episode: its fields, as they are stored.
            result: its `seed`, `return`, `length`, `success` (None if unknown) and `guided_steps`, and the
                total `steps` of the run up to its end.
        """

    @property
    def learning_rate(self) -> float:
        """The learning rate, before warm-up and the schedule scale it."""
        return float(self.model.optimizer.learning_rate)

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.model.optimizer.learning_rate = value

    @property
    def target_period(self) -> int:
        """DQN's updates between copies to the target network."""
        if "target_period" not in self._online_job.progress.kept:
            raise StreamtrainError(f"{self._online_job.command} has no target network")
        return self._online_job.progress.kept["target_period"]

    @target_period.setter
    def target_period(self, value: int) -> None:
        if self.target_period and value < 1:
            raise StreamtrainError(f"target_period must be at least 1, not {value}")
        self._online_job.progress.kept["target_period"] = int(value)

    def log(self, **values: float) -> None:
        """Add values to history.csv and the report. Later rows repeat each until it is logged again."""
        for name in values.keys() - set(self.columns):
            raise StreamtrainError(f"name what you log in `columns`: {unknown('column', name, self.columns)}")
        self._online_job.progress.logs.update({name: float(value) for name, value in values.items()})

    def skip_update(self) -> None:
        """Leave out the next update; in `on_train_batch_begin`, the one that is about to be made."""
        self._online_job.progress.skipping = True

    def save_milestone(self, name: str) -> None:
        """Save a checkpoint that is never pruned, and that `checkpoint=name` loads."""
        if not is_free_name(name):
            raise StreamtrainError(f"a milestone cannot be called {name!r}, which means another checkpoint")
        self._online_job.milestones.append(name)

    def stop(self) -> None:
        """End the run as finished."""
        self.model.stop_training = True
