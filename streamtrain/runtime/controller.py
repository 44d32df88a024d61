"""Plans in a background thread, so that a control loop never waits for the model or the network."""

import copy
import queue
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from streamtrain.errors import StreamtrainError, check_whole, warn
from streamtrain.runtime.policy import Answer, Call, Policy
from streamtrain.runtime.schedule import Hold, Schedule, stopping_columns
from streamtrain.runtime.signature import Arrays

_ASSUMED_RATE = 30  # for the two times below, if the policy does not know its own
_WAIT_STEPS = 0.5  # for an action of a policy without chunks, which cannot be planned ahead
_LEAST_PAUSE_SECONDS = 0.5
_MOST_WAITING = 256  # observations that the policy's memory has yet to see


class _Job(NamedTuple):
    episode: "_Episode"
    call: Call | None  # None begins the episode
    observation: Mapping[str, Any]
    result: "Future[Answer] | None" = None


class _Episode:
    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self.error: Exception | None = None
        self.is_over = False


class Controller:
    """Gives one command per call, from plans that the policy makes while the robot moves.

    Call `reset()` at the start of each episode, then `controller(observation)` once a step, as for a policy.
    The first step waits for its plan, and raises if that fails. After that it raises nothing: without a
    current plan it holds the robot. A late plan ends the hold when it arrives; a failed one needs `reset()`.

    Args:
        policy: from `load_policy` or `connect`. Nothing else may call it until the controller is closed.
        hold: what keeps the robot still: `last` repeats a column's last command, and `zero` stops a velocity.
            One word, or a list with one per column; or a dict of those by output. Default: as demonstrated.

    Attributes:
        holding: why the latest command only holds the robot, or None if it came from a plan.
        error: the exception of a failed plan, or None.
        limited: as for a policy.
    """

    def __init__(self, policy: Policy, *, hold: Hold | Mapping[str, Hold] | None = None) -> None:
        if not hasattr(policy, "signature"):
            raise StreamtrainError(f"Controller takes the result of load_policy or connect, not {policy!r}")
        self.signature = signature = policy.signature
        self._policy = policy
        self._stops = stopping_columns(signature, hold)
        step_seconds = 1 / (signature.rate or _ASSUMED_RATE)
        self._wait_seconds = _WAIT_STEPS * step_seconds if signature.horizon == 1 else 0
        self._pause_seconds = max(signature.horizon * step_seconds, _LEAST_PAUSE_SECONDS)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._episode = _Episode(None)
        self._thread = threading.Thread(target=self._work, name="streamtrain planner", daemon=True)
        self._is_closed, self._holds = False, 0
        self._thread.start()
        self.reset()

    @property
    def error(self) -> Exception | None:
        return self._episode.error

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode, and forget every plan. The seed is the policy's."""
        if seed is not None:
            check_whole("`seed`", seed, 0)
        self._episode.is_over, self._episode = True, _Episode(seed)
        self._schedule = Schedule(self.signature, self._stops)
        self._plan: Future[Answer] | None = None
        self._called_at: float | None = None
        self.holding: str | None = None
        self.limited: Arrays = {}
        self._jobs.put(_Job(self._episode, None, {}))

    def __call__(self, observation: Mapping[str, Any]) -> Arrays:
        if self._is_closed:
            raise StreamtrainError("the controller is closed")
        schedule, episode, called_at = self._schedule, self._episode, self._called_at
        # After a pause, the plans are for a time that has passed, although their steps have not.
        if has_paused := called_at is not None and time.monotonic() - called_at > self._pause_seconds:
            schedule.drop()
            self._plan = None
            self._follow(observation)
        self._collect(0)
        if not episode.error:
            self._submit(observation, has_paused)
            self._collect(None if called_at is None else self._wait_seconds)
        if episode.error and called_at is None:
            self.reset(episode.seed)
            raise episode.error
        if episode.error:
            schedule.drop()
        outputs, self.limited = schedule.next()
        self._note_holding("the control loop has paused" if has_paused else "the plan is late")
        self._called_at = time.monotonic()
        return outputs

    def close(self) -> None:
        """End the background thread, once it has finished the plan that it is making."""
        self._is_closed = self._episode.is_over = True
        self._jobs.put(None)
        self._thread.join()

    def __enter__(self) -> "Controller":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow(self, observation: Mapping[str, Any]) -> None:
        """The robot may have been moved during a pause, as after an emergency stop."""
        adapter, cameras = self._policy._adapter, [port.name for port in self.signature.inputs if port.layout]
        with suppress(StreamtrainError):  # the plan will report a bad observation
            if not any(adapter.far_outside(inputs := adapter(observation, cameras), ())):
                self._schedule.follow(inputs)

    def _submit(self, observation: Mapping[str, Any], has_paused: bool) -> None:
        signature, episode, schedule = self.signature, self._episode, self._schedule
        if not (schedule.wants_plan or signature.remembers):
            return
        try:
            if self._jobs.qsize() > _MOST_WAITING:
                raise StreamtrainError("the policy's memory cannot keep up with the control loop's rate")
            observation = _snapshot(observation)
        except Exception as error:
            episode.error = error
            return
        if not schedule.wants_plan:
            self._jobs.put(_Job(episode, "observe", observation))
            return
        # If only some outputs have chunks, a step continues those, which is right only without a break.
        continues = signature.horizon == 1 and not (has_paused or schedule.is_holding)
        schedule.ask()
        self._plan = Future()
        self._jobs.put(_Job(episode, "step" if continues else "plan", observation, self._plan))

    def _collect(self, seconds: float | None) -> None:
        """Accept the plan that is being made, if it is ready within this time."""
        if (plan := self._plan) is None:
            return
        if seconds != 0:
            wait([plan], seconds)
        if plan.done():
            self._plan = None
            if not plan.exception():
                self._schedule.accept(plan.result())

    def _note_holding(self, otherwise: str) -> None:
        before = self.holding
        if not self._schedule.is_holding:
            self.holding = None
        elif self.error:
            self.holding = f"the plan has failed: {self.error}"
        else:
            self.holding = before or otherwise
        if self.holding and self.holding != before:
            self._holds += 1  # in the text, since Python shows a repeated warning only once
            warn(f"holding the robot (hold {self._holds}), since {self.holding}")

    def _work(self) -> None:
        """Observations that have piled up go to the policy together, which saves a remote one round trips."""
        calls: list[tuple[Call, Mapping[str, Any]]] = []
        while (job := self._jobs.get()) is not None:
            episode = job.episode
            calls = [*calls, (job.call, job.observation)] if job.call else []
            if job.call == "observe" and not self._jobs.empty():
                continue
            try:
                if not (episode.is_over or episode.error):
                    self._run(job, calls)
            except Exception as error:
                episode.error = error
            if job.result and not job.result.done():
                job.result.set_exception(episode.error or StreamtrainError("the episode is over"))
            calls = []

    def _run(self, job: _Job, calls: list[tuple[Call, Mapping[str, Any]]]) -> None:
        if job.call is None:
            self._policy.reset(job.episode.seed)
            return
        answer = self._policy._answer(calls)
        if job.result:
            for name, values in answer.outputs.items():
                if not np.isfinite(values).all():
                    raise StreamtrainError(f"the policy gave {name!r} values that are not finite")
            job.result.set_result(answer.as_plan() if job.call == "step" else answer)


def _snapshot(value: Any) -> Any:
    """A copy of the numbers in an observation, since a driver may reuse its buffers."""
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_snapshot, value))
    if isinstance(value, memoryview):
        return np.array(value)
    return copy.deepcopy(value) if hasattr(value, "__setitem__") else value
