"""Simulates the time that a plan takes, in steps, with the schedule that a real controller uses."""

import math
from dataclasses import dataclass

from streamtrain.errors import StreamtrainError
from streamtrain.runtime.policy import Answer
from streamtrain.runtime.schedule import Schedule, stopping_columns
from streamtrain.runtime.signature import Signature


@dataclass(frozen=True)
class Latency:
    steps: int
    overlaps: bool  # the robot moves on while a plan is made, instead of waiting for it

    @classmethod
    def of(cls, signature: Signature, milliseconds: float, rate: float | None, overlaps: bool) -> "Latency":
        if not (rate := rate or signature.rate):
            raise StreamtrainError(
                "--latency needs the steps per second, which the policy lacks. Give --rate HZ."
            )
        steps = math.ceil(round(milliseconds * rate / 1000, 6))
        if overlaps and steps >= signature.horizon:
            raise StreamtrainError(
                f"--latency {milliseconds:g} is {steps} step(s), and a plan has only {signature.horizon}, "
                "so every action would be late. Give --no-overlap, or train with a longer --chunk."
            )
        return cls(steps, overlaps)


class DelayedEpisode:
    """At each step: `begin_step`, then `command` with a plan if that `wants_plan`.

    Attributes:
        observes: the policy sees this step. It does not while the robot waits for it.
        held: the steps so far that had no action.
    """

    def __init__(self, signature: Signature, latency: Latency) -> None:
        self._latency = latency
        self._schedule = Schedule(signature, stopping_columns(signature, None, "last"), latency.overlaps)
        self._pending: Answer | None = None
        self._steps_left = 0
        self.is_first = self.observes = True
        self.held = 0

    @property
    def wants_plan(self) -> bool:
        return self._schedule.wants_plan

    def begin_step(self) -> None:
        self.observes = self._latency.overlaps or not self._schedule.is_asking
        self._steps_left -= 1
        self._deliver()

    def command(self, plan: Answer | None) -> Answer:
        if plan:  # the episode starts when its first plan is there
            self._schedule.ask()
            self._pending, self._steps_left = plan, 0 if self.is_first else self._latency.steps
            self._deliver()
        answer, self.is_first = self._schedule.next(), False
        self.held += self._schedule.is_holding
        return answer

    def _deliver(self) -> None:
        if self._pending and self._steps_left <= 0:
            self._schedule.accept(self._pending)
            self._pending = None
