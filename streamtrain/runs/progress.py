"""How far a run has come."""

import math
from dataclasses import dataclass, field
from typing import Any

from streamtrain.settings.definitions import Settings


@dataclass
class Progress:
    """Plain values, so that a checkpoint can hold them as JSON."""

    layout: str  # a digest of all that decides what batch k holds
    per_epoch: int  # batches
    position: int = 0  # batches consumed; ahead of `update` if whole batches were skipped
    epochs: int = 0  # closed: validated, logged, and reported to the callbacks
    first_epoch: int = 0  # of this layout
    update: int = 0
    episodes: int = 0  # begun, over all epochs
    steps: int = 0
    rate_factor: float = 1.0  # of the schedule, at the latest update
    # Sums since the last row of the history, and since the start of the epoch.
    row_sums: list[float] = field(default_factory=list)
    epoch_sums: list[float] = field(default_factory=list)
    best: dict[str, dict[str, float]] = field(default_factory=dict)  # by reason: `update` and `value`
    ended_at: float | None = None  # the total that was asked for when a callback or patience ended the run
    waited: int = 0  # results in a row that were no better, of those that patience watches
    tried_at: int = -1  # the update of the latest rollouts
    skipping: bool = False  # a callback has asked to leave out the next update
    milestones: dict[str, int] = field(default_factory=dict)  # the update of each, by name

    @property
    def place(self) -> int:
        """Batches consumed in the epoch that is under way."""
        return self.position % self.per_epoch

    @property
    def epoch_is_through(self) -> bool:
        return self.position // self.per_epoch > self.epochs

    def close_epoch(self) -> None:
        self.epochs += 1
        self.epoch_sums = []

    def asked(self, settings: Settings) -> int:
        total = settings.updates or settings.steps or settings.epochs
        assert total is not None
        return total

    def end(self, settings: Settings) -> None:
        """Until more is asked for."""
        self.ended_at = self.asked(settings)

    def is_at_one_of(self, parts: int, settings: Settings, epochs: int | None) -> bool:
        """Whether one of so many equal parts of the run has just ended."""
        return self.update % -(-(settings.updates or (epochs or 1) * self.per_epoch) // parts) == 0

    def record(self) -> dict[str, Any]:
        """Entries for run.json."""
        return {"counters": self.counters(), "best": self.best, "milestones": self.milestones}

    def counters(self) -> dict[str, int]:
        epoch = -(-self.position // self.per_epoch)
        return {"update": self.update, "epoch": epoch, "episodes": self.episodes, "steps": self.steps}

    def lay_out_anew(self, layout: str, per_epoch: int) -> None:
        """The batches have changed, so the epoch in progress starts again."""
        self.epochs = self.first_epoch = self.position // self.per_epoch
        self.layout, self.per_epoch, self.position = layout, per_epoch, self.epochs * per_epoch
        self.epoch_sums, self.row_sums = [], []

    def done(self, settings: Settings) -> float:
        """The share of what was asked for."""
        if settings.updates or settings.steps:
            return (self.update if settings.updates else self.steps) / self.asked(settings)
        return self.position / self.per_epoch / self.asked(settings)

    def is_over(self, settings: Settings) -> bool:
        return self.done(settings) >= 1 or self.ended_at == self.asked(settings)

    def total_epochs(self, settings: Settings, steps_per_epoch: int) -> int:
        per_epoch = self.per_epoch if settings.updates else steps_per_epoch if settings.steps else 1
        return math.ceil(self.asked(settings) / per_epoch)

    def note_result(self, reason: str, value: float | None, settings: Settings) -> None:
        """Keep the present update as the best for `loss`, `success` or `return` if it is, and count patience.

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
