"""What a run trains on. The loop, the checkpoints and the run folder are the same for every course."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from streamtrain.data.fields import Spec
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.progress import Progress
from streamtrain.runtime.policy import Policy
from streamtrain.settings.definitions import Settings
from streamtrain.stream.batch import Batch
from streamtrain.training.distributed.group import WorkerGroup
from streamtrain.training.logs.monitor import Monitor
from streamtrain.training.objective import Objective
from streamtrain.training.state import ArrayLists
from streamtrain.training.step import MeasureStep


class TrainingJob(ABC):
    """Passes over a dataset are one; the rounds of an algorithm that acts are another.

    Attributes:
        command: the one that resumes the run.
        spec: of the batches.
        chunk: see `recur`.
        columns: of the history, for what `results` gives.
        row_every: updates between rows of the history within a long epoch.
        is_savable: False while `batches` is halfway through a change.
        milestones: names for the next checkpoint, which is then due at once and kept for good.
    """

    command: str
    objective: Objective
    spec: Spec
    progress: Progress
    chunk = 0
    row_every: int | None = None
    columns: Sequence[str] = ()
    validates = False
    epochs: int | None = None
    policy: Policy | None = None  # if it acts, for rollouts to use too

    def __init__(self, settings: Settings, group: WorkerGroup, strategy: tf.distribute.Strategy) -> None:
        self.settings = settings
        self.group = group
        self.strategy = strategy
        self.is_savable = True
        self.milestones: list[str] = []

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Rows of the summary."""

    @abstractmethod
    def record(self, run: RunFolder) -> dict[str, Any]:
        """Entries for run.json."""

    def config(self) -> dict[str, Any]:
        """The settings with which the command would repeat the run."""
        return self.settings.to_values()

    @abstractmethod
    def begin(self, run: RunFolder) -> None:
        """The folder is now there to be written in."""

    @abstractmethod
    def batches(self, monitor: Monitor) -> Iterator[Batch | None]:
        """From `progress.position` on. None is a place with no update."""

    def note_update(self) -> None:  # noqa: B027  (not every course has something to do)
        """One has been made on the latest batch."""

    def validate(self, measure: MeasureStep) -> dict[str, float]:
        """The loss and the metrics on what is held out, if it `validates`."""
        return {}

    def results(self) -> dict[str, float]:
        """Of the epoch that is closing, beside its losses."""
        return {}

    def is_news(self) -> bool:
        """Whether that epoch is worth a line on the screen."""
        return True

    @abstractmethod
    def position(self) -> str:
        """The start of the status line."""

    @abstractmethod
    def capture(self) -> tuple[dict[str, Any], ArrayLists]:
        """Its part of a checkpoint, besides `progress`."""

    def captured(self) -> None:  # noqa: B027
        """That checkpoint is on the disk."""

    def stopped(self, run: RunFolder) -> None:  # noqa: B027
        """By a signal or an error."""

    @abstractmethod
    def finish(self, run: RunFolder, measure: MeasureStep) -> str:
        """Write its last files, and give an account of what was trained on."""
