"""The interface between the training loop and what it trains on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from streamtrain.data.fields import Spec
from streamtrain.models.twin.policy import TwinPolicy
from streamtrain.runs.display import Display, Report
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.progress import Progress
from streamtrain.runs.record import RunRecord
from streamtrain.runtime.policy import Policy
from streamtrain.settings.definitions import Settings
from streamtrain.stream.batch import Batch
from streamtrain.training.distributed.group import WorkerGroup
from streamtrain.training.logs.monitor import Monitor
from streamtrain.training.objective import Objective
from streamtrain.training.optimization import OwnOptimizer
from streamtrain.training.state import ArrayLists
from streamtrain.training.step import MeasureStep


class TrainingJob(ABC):
    """Supplies the loop with batches and a loss. `OfflineJob` and `OnlineJob` are the two kinds.

    Attributes:
        command: the command that resumes the run.
        spec: the fields of the batches.
        chunk: the number of recurrent steps that XLA compiles at a time; 0 for none.
        columns: the columns of history.csv that `results` fills.
        row_every: updates between rows of history.csv within a long epoch.
        unread_seconds: how long the loop may go on updating before it reads the losses and checks them.
        is_savable: False while `batches` is changing state that a checkpoint must hold consistently.
        milestones: names for the next checkpoint, which is then due at once and never pruned.
    """

    command: str
    objective: Objective
    spec: Spec
    progress: Progress
    chunk = 0
    row_every: int | None = None
    columns: Sequence[str] = ()
    validates = False
    unread_seconds = 0.0
    epochs: int | None = None
    own_optimizer: OwnOptimizer | None = None
    policy: Policy | None = None  # the policy that an online job acts with, which rollouts reuse

    def __init__(self, settings: Settings, group: WorkerGroup, strategy: tf.distribute.Strategy) -> None:
        self.settings = settings
        self.group = group
        self.strategy = strategy
        self.is_savable = True
        self.milestones: list[str] = []

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The rows that the job adds to the printed summary."""

    @abstractmethod
    def record(self, run: RunFolder) -> RunRecord:
        """The job's entries for run.json."""

    def config(self) -> dict[str, Any]:
        """The settings with which the command would repeat the run."""
        return self.settings.to_values() | {"effort": None}  # its result is in the other settings

    @abstractmethod
    def begin(self, run: RunFolder) -> None:
        """Called once the run folder exists, before the first batch."""

    @abstractmethod
    def batches(self, monitor: Monitor) -> Iterator[Batch | None]:
        """Yield the batches from `progress.position` on. None advances the position without an update."""

    def note_update(self) -> None:  # noqa: B027  (optional)
        """Called after an update on the latest batch."""

    def validate(self, measure: MeasureStep, report: Report = lambda done, total: None) -> dict[str, float]:
        """The loss and the metrics on the validation episodes. Called only if `validates` is set."""
        return {}

    def results(self) -> dict[str, float]:
        """Further values for history.csv, at the end of an epoch."""
        return {}

    def prints_epoch(self) -> bool:
        """Whether to print a line for the epoch that is ending."""
        return True

    @abstractmethod
    def position(self) -> str:
        """The start of the status line."""

    @abstractmethod
    def capture(self) -> tuple[dict[str, Any], ArrayLists]:
        """The job's own state for a checkpoint, as JSON values and arrays."""

    def captured(self) -> None:  # noqa: B027
        """Called once the checkpoint with that state is on disk."""

    def stopped(self, run: RunFolder) -> None:  # noqa: B027
        """Called when a signal or an error stops the run."""

    @abstractmethod
    def finish(
        self, run: RunFolder, measure: MeasureStep, policy: TwinPolicy | None, display: Display
    ) -> str:
        """Write the last files, and return a sentence that says what was trained on."""
