"""How far a run has come."""

import math
from dataclasses import dataclass, field

from streamtrain.runs.record import Best, RunRecord
from streamtrain.settings.definitions import Settings


@dataclass
class Progress:
    """The counters of a run. Checkpoints store them as JSON, so the field names must not change."""

    layout: str  # a digest of all that decides what batch k holds
    per_epoch: int  # batches in an epoch
    position: int = 0  # batches consumed; ahead of `update` if whole batches were skipped
    epochs: int = 0  # epochs closed: validated, logged, and reported to the callbacks
    first_epoch: int = 0  # the epoch at which this layout began
    update: int = 0
    episodes: int = 0  # episodes begun, over all epochs
    steps: int = 0
    rate_factor: float = 1.0  # the schedule's factor on the learning rate, at the latest update
    # Sums since the last row of the history, and since the start of the epoch.
    row_sums: list[float] = field(default_factory=list)
    epoch_sums: list[float] = field(default_factory=list)
    best: dict[str, Best] = field(default_factory=dict)  # by "loss", "success" and "return"
    ended_at: float | None = None  # the total that was asked for when a callback or patience ended the run
    waited: int = 0  # evaluations in a row that did not improve `patience_on`
    tried_at: int = -1  # the update of the latest rollouts
    skipping: bool = False  # a callback has asked to leave out the next update
    milestones: dict[str, int] = field(default_factory=dict)  # the update of each, by name

    @property
    def place(self) -> int:
        """Batches consumed in the epoch that is under way."""
        return self.position % self.per_epoch

    @property
    def epoch_is_complete(self) -> bool:
        return self.position // self.per_epoch > self.epochs

    def close_epoch(self) -> None:
        self.epochs += 1
        self.epoch_sums = []

    def asked(self, settings: Settings) -> int:
        """The length of the run, in updates, steps or epochs."""
        total = settings.updates or settings.steps or settings.epochs
        assert total is not None
        return total

    def end(self, settings: Settings) -> None:
        """End the run early. It stays ended until it is resumed with another length."""
        self.ended_at = self.asked(settings)

    def is_at_one_of(self, parts: int, settings: Settings, epochs: int | None) -> bool:
        """Whether the run, divided into `parts` equal parts, is at the end of one."""
        return self.update % -(-(settings.updates or (epochs or 1) * self.per_epoch) // parts) == 0

    def record(self) -> RunRecord:
        """Entries for run.json."""
        return {"counters": self.counters(), "best": self.best, "milestones": self.milestones}

    def counters(self) -> dict[str, int]:
        epoch = -(-self.position // self.per_epoch)
        return {"update": self.update, "epoch": epoch, "episodes": self.episodes, "steps": self.steps}

    def restart_epoch(self, layout: str, per_epoch: int) -> None:
        """Start the current epoch again, because the batches have changed."""
        self.epochs = self.first_epoch = self.position // self.per_epoch
        self.layout, self.per_epoch, self.position = layout, per_epoch, self.epochs * per_epoch
        self.epoch_sums, self.row_sums = [], []

    def done(self, settings: Settings) -> float:
        """The fraction of the run that is done."""
        if settings.updates or settings.steps:
            return (self.update if settings.updates else self.steps) / self.asked(settings)
        return self.position / self.per_epoch / self.asked(settings)

    def undone(self, settings: Settings) -> str:
        """What is left of the run, in words."""
        total, share = self.asked(settings), 1 - self.done(settings)
        unit = "updates" if settings.updates else "steps" if settings.steps else "epochs"
        left = f"{share * total:,.1f}" if unit == "epochs" else f"{round(share * total):,}"
        return f"{left} of {total:,} {unit} ({share:.0%})"

    def is_over(self, settings: Settings) -> bool:
        return self.done(settings) >= 1 or self.ended_at == self.asked(settings)

    def total_epochs(self, settings: Settings, steps_per_epoch: int) -> int:
        per_epoch = self.per_epoch if settings.updates else steps_per_epoch if settings.steps else 1
        return math.ceil(self.asked(settings) / per_epoch)

    def note_result(self, reason: str, value: float | None, settings: Settings) -> None:
        """Record a `loss`, `success` or `return`: note the update if it is the best, and count patience.

        Of equally successful checkpoints the later one is kept, having been trained for longer.
        """
        if value is None or math.isnan(value):
            return
        sign = -1 if reason == "loss" else 1
        gain = sign * (value - self.best[reason]["value"]) if reason in self.best else math.inf
        if gain > 0 or (gain == 0 and reason != "loss"):
            self.best = {**self.best, reason: {"update": self.update, "value": value}}
        if settings.patience and reason == settings.patience_on:
            self.waited = 0 if gain > 0 else self.waited + 1
            if self.waited >= settings.patience and self.done(settings) < 1:
                self.end(settings)
