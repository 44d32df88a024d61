"""The base class of policies, which map one observation to one action and keep state between steps."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from streamtrain.data.text import TextEncoder
from streamtrain.errors import StreamtrainError, check_whole, warn
from streamtrain.runtime.frames import Crop
from streamtrain.runtime.limits import Limiter
from streamtrain.runtime.observations import ObservationAdapter, Remarks
from streamtrain.runtime.ranges import far_starts
from streamtrain.runtime.signature import LIMITED_SUFFIX, PLAN_SUFFIX, Arrays, Signature
from streamtrain.runtime.threads import ThreadGuard

State = list[Any]
Call = Literal["step", "plan", "observe"]

_MOST_WARNINGS = 200  # since a server's clients may send any number of different instructions


class Answer(NamedTuple):
    outputs: Arrays
    limited: Arrays  # for each output that a limit has changed, a mask of its shape

    def as_plan(self) -> "Answer":
        """The answer of one step, as a plan of that length."""
        return Answer(*({name: np.asarray(it)[None] for name, it in part.items()} for part in self))


class Policy(ABC):
    """Call `reset()` at the start of each episode, then `policy(observation)` once a step.

    To execute chunks yourself, call `plan` instead, and `observe` at the steps between two plans.
    The members with an underscore are for streamtrain's own rollouts, which step several episodes at once.

    Attributes:
        limited: for each output of the latest call that a limit has changed, a mask of the changed values.
    """

    _latest: Call | None  # of this episode
    _countdowns: Sequence[int] = ()  # the parts of the state that count the steps until the next chunk
    _acting: Collection[int] = ()  # those that hold a chunk or the previous command, rather than memory
    _skipped_between: Collection[str] = ()  # the images that only a new chunk needs

    def __init__(self, signature: Signature, encoders: Mapping[str, TextEncoder] | None = None) -> None:
        self.signature = signature
        self.limited: Arrays = {}
        self._adapter = ObservationAdapter(signature, encoders=encoders)
        self._is_strict = False
        self._warn: Callable[[str], None] = warn
        self._limiters: dict[str, Limiter] = {}
        self._become_independent()

    @property
    def _most_episodes(self) -> int | None:
        """The most episodes that `_step` can take at once, or None for any number."""
        return None

    @property
    def _keeps_own_state(self) -> bool:
        """Whether the model holds state that `_step` does not pass in and out, so it cannot be forked."""
        return False

    @abstractmethod
    def _initial_state(self, count: int) -> State:
        """The state of `count` episodes that are about to begin."""

    @abstractmethod
    def _step(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        """Advance several episodes at once. Every array has one row per episode, and noise is among them.

        An output with limits also gives `NAME (limited)`. In a loaded policy, one with chunks also gives
        `NAME (plan)`, before any limit.
        """

    def _step_between(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        """A step that takes no new chunk, which may be faster."""
        return self._step(observations, state)

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode. A seed makes the following draws of sampling heads repeatable."""
        with self._guard:
            self._begin(seed)
            self._guard.note_reset()
            self.limited = {}

    def __call__(self, observation: Mapping[str, Any]) -> Arrays:
        """Take one step of raw values, with no batch or time axis, and return outputs in the data's units.

        A categorical output is its class index, and a binary one is 0 or 1. An output with no axis is a
        NumPy scalar. Fields that the policy does not use are ignored. A rejected observation leaves the
        state unchanged.
        """
        return self._answer([("step", observation)]).outputs

    def plan(self, observation: Mapping[str, Any]) -> Arrays:
        """Take one step, and return a new chunk that starts with it, as `[steps, ...]` for each output.

        An output without chunks has one step.
        """
        ports = self.signature.outputs
        if self.signature.remembers and self._latest == "plan" and any(port.execute > 1 for port in ports):
            self._warn_once(
                PLAN_SUFFIX,
                "this policy remembers earlier steps, and takes two calls of plan() for consecutive ones. "
                "Unless they are, call observe() at each step between them.",
            )
        return self._answer([("plan", observation)]).outputs

    def observe(self, observation: Mapping[str, Any]) -> None:
        """Take one step without planning. A policy that `signature.remembers` must see every step."""
        self._answer([("observe", observation)])

    def _answer(self, calls: Sequence[tuple[Call, Mapping[str, Any]]]) -> Answer:
        """Take a step for each call, and return the last one's results."""
        with self._guard:
            self._guard.note_step()
            answer = self._take(calls)
            self.limited, self._latest = answer.limited, calls[-1][0]
            return answer

    def _begin(self, seed: int | None) -> None:
        if seed is not None:
            self._rng = noise_generator(seed)
        self._state = self._initial_state(1)
        self._latest, self._has_acted = None, False

    def _take(self, calls: Sequence[tuple[Call, Mapping[str, Any]]]) -> Answer:
        for call, observation in calls:
            answer = self._take_one(call, observation)
        return answer

    def _take_one(self, call: Call, observation: Mapping[str, Any]) -> Answer:
        is_between = call == "observe" or (call == "step" and not self._is_due(self._state))
        remarks: Remarks = []
        arrays = self._adapter(observation, self._skipped_between if is_between else (), remarks)
        self._report(remarks)
        problems = self._adapter.far_outside(arrays, self._warned)
        for name, message in (
            problems if self._has_acted else [*problems] or far_starts(self.signature, arrays)
        ):
            if self._is_strict:
                raise StreamtrainError(message)
            self._warn_once(name, message)
        if self.signature.noise:
            arrays |= draw_noise(self.signature, self._rng)
        if call == "plan":
            state = [
                0 * part if index in self._countdowns else part for index, part in enumerate(self._state)
            ]
            results, state = self._step(arrays, state)
            answer, self._state = self._plan_in(results, 0, arrays, not self._has_acted), state
            self._has_acted = True
            return answer
        results, state = (self._step_between if is_between else self._step)(arrays, self._state)
        self._has_acted |= call == "step"
        if not self._has_acted:  # the first command is yet to come, and must start from the robot's state
            state = [self._state[at] if at in self._acting else part for at, part in enumerate(state)]
        self._state = state
        return answer_in(results, 0)

    def _report(self, remarks: Remarks) -> None:
        for message, is_loss in remarks:
            if is_loss and self._is_strict:
                raise StreamtrainError(message)
            self._warn_once(message, message)

    def _with_encoded_text(self, inputs: Arrays) -> Arrays:
        """Encode the text inputs in a batch of one, which a simulator process has left as strings."""
        remarks: Remarks = []
        ports = (port for port in self.signature.inputs if port.text)
        encoded = {it.name: self._adapter.encoded(it, inputs[it.name][0], remarks)[None] for it in ports}
        self._report(remarks)
        return inputs | encoded

    def _is_due(self, state: State) -> bool:
        """Whether the next step of any of the episodes takes a new chunk."""
        return not self._countdowns or any(min(np.ravel(state[index])) < 0.5 for index in self._countdowns)

    def _plan_in(self, results: Arrays, row: int, observations: Arrays, is_first: bool) -> Answer:
        """One episode's limited plan, from the results of `_step`."""
        plan, limited = {}, {}
        for port in self.signature.outputs:
            name, rows = port.name, slice(row, row + 1)
            if not port.chunk:
                plan[name] = results[name][rows]
                changed = results[name + LIMITED_SUFFIX][rows] if port.limits else False
            elif name + PLAN_SUFFIX not in results:
                raise StreamtrainError("this export is too old to give whole chunks. Export its run again.")
            else:
                plan[name], changed = results[name + PLAN_SUFFIX][row], False
            if port.chunk and port.limits:
                if (limiter := self._limiters.get(name)) is None:
                    limiter = self._limiters[name] = Limiter(port, plan[name].dtype)
                given = {field: values[rows] for field, values in observations.items()}
                reach = limiter.first_step if is_first else limiter.gap
                found = limiter.along(plan[name].reshape(port.chunk, -1), given, reach)
                plan[name], changed = (part.reshape(port.label_shape) for part in found)
            if np.any(changed):
                limited[name] = np.asarray(changed)
        return Answer(plan, limited)

    def _fork(self) -> "Policy":
        """A policy that shares this one's model, and has its own episode."""
        other = copy.copy(self)
        other._become_independent()
        return other

    def _become_independent(self) -> None:
        signature = self.signature
        carries_on = any(port.chunk or port.limits or port.head == "denoiser" for port in signature.outputs)
        self._guard = ThreadGuard(signature.remembers or carries_on)
        self._warned: set[str] = set()
        self._rng = np.random.default_rng()
        self._begin(None)

    def _configure(
        self,
        seed: int | None,
        strict: bool,
        bgr: bool | Iterable[str],
        crop: Crop | Mapping[str, Crop] | None,
    ) -> "Policy":
        """Apply the options of `load_policy`."""
        self._adapter = ObservationAdapter(self.signature, bgr, crop, self._adapter.encoders)
        self._is_strict = strict
        for encoder in self._adapter.encoders.values():
            encoder("ready")  # loads a pretrained one
        self._begin(seed)
        return self

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(subject)
            self._warn(message)

    def _warm_up(self, *steps: Any) -> None:
        """Run `_step` and these others once, so that the first real step is not slower than the rest."""
        arrays = {port.name: np.zeros((1, *port.shape), port.dtype) for port in self.signature.inputs}
        for step in (self._step, *steps):
            step(arrays | draw_noise(self.signature, self._rng), self._state)
        self._begin(None)

    def __repr__(self) -> str:
        made = {name: f" = {text}" for name, text in self.signature.define.items()}
        inputs = ", ".join(f"{it.name}{made.get(it.name, '')}: {it.kind}" for it in self.signature.inputs)
        outputs = ", ".join(f"{port.name}: {port.head}{list(port.shape)}" for port in self.signature.outputs)
        return f"Policy({inputs} -> {outputs})"


def answer_in(results: Arrays, row: int) -> Answer:
    """One episode's part of the results of a step."""
    outputs, limited = {}, {}
    for name, rows in results.items():
        if not name.endswith((LIMITED_SUFFIX, PLAN_SUFFIX)):
            outputs[name] = rows[row]
        elif name.endswith(LIMITED_SUFFIX) and np.count_nonzero(rows[row]):
            limited[name.removesuffix(LIMITED_SUFFIX)] = rows[row]
    return Answer(outputs, limited)


def noise_generator(seed: int) -> np.random.Generator:
    """The generator of a policy's noise. It differs from `default_rng(seed)`, which environments use."""
    check_whole("`seed`", seed, 0)
    return np.random.default_rng([seed, 1])


def draw_noise(signature: Signature, rng: np.random.Generator, count: int = 1) -> Arrays:
    return {
        port.name: (rng.standard_normal if port.distribution == "normal" else rng.random)(
            (count, *port.shape), np.float32
        )
        for port in signature.noise
    }
