"""Chooses each step's command from plans that arrive late. It has no clock and no thread."""

from collections.abc import Mapping, Sequence

import numpy as np

from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.runtime.limits import ActionSpace, Limiter
from streamtrain.runtime.policy import Answer
from streamtrain.runtime.signature import HOLDS, Arrays, OutputPort, Signature, column_name

Hold = str | Sequence[str]  # one of HOLDS for all columns of an output, or for each

_DISCRETE = ("categorical", "binary")
_MOVED = 1.25  # times the largest demonstrated distance between a command and its state


def stopping_columns(
    signature: Signature, given: Hold | Mapping[str, Hold] | None, otherwise: str | None = None
) -> Arrays:
    """For each output, a mask of the columns that get zero while the robot is held."""
    names = [port.name for port in signature.outputs]
    given = given if isinstance(given, Mapping) else {} if given is None else dict.fromkeys(names, given)
    for name in given.keys() - set(names):
        raise StreamtrainError(f"hold: {unknown('output', str(name), names)}")
    masks = {}
    for port in signature.outputs:
        own: Sequence[str | None] = (
            port.motion.hold if port.motion else ["last" if port.head == "binary" else None] * port.size
        )
        if port.name in given:
            own = _holds_of(port, given[port.name], own)
            check_holds(port, own)
        if not otherwise and (missing := [column_name(port, at) for at, it in enumerate(own) if it is None]):
            raise StreamtrainError(
                f"the demonstrations do not show what keeps the robot still in {listing(missing)}. Give "
                f"hold={{{port.name!r}: ...}}, with 'last' to repeat a position or 'zero' to stop a "
                "velocity, or a list with one of those for each column."
            )
        masks[port.name] = np.array([(it or otherwise) == "zero" for it in own]).reshape(port.shape)
    return masks


def check_holds(port: OutputPort, holds: Sequence[str | None]) -> None:
    """A hold is applied at once and past the limits, so zero must not go to a position."""
    for column, _, _ in port.motion.follows if port.motion else ():
        if holds[column] == "zero" and port.motion and port.motion.hold[column] == "last":
            problem = f"hold: {column_name(port, column)} moves like a position, and 'zero' would jump to 0"
            if len(port.low) == port.size and not port.low[column] <= 0 <= port.high[column]:
                raise StreamtrainError(f"{problem}, where no demonstration has been. Give it 'last'.")
            warn(f"{problem} whatever its limits are. Unless it is a velocity, give it 'last'.")


def _holds_of(port: OutputPort, given: Hold, demonstrated: Sequence[str | None]) -> Sequence[str]:
    found = [given] * port.size if isinstance(given, str) or not isinstance(given, Sequence) else given
    if len(found) != port.size or any(it not in HOLDS for it in found):
        raise StreamtrainError(
            f"hold: {port.name} takes 'last' or 'zero', or a list of {port.size} of those, not {given!r}"
        )
    if isinstance(given, str) and set(demonstrated) - {given, None}:
        raise StreamtrainError(
            f"hold: {given!r} contradicts the demonstrations, in which the columns of {port.name} are "
            f"{list(demonstrated)}. Give a list with one for each column."
        )
    return found


class Schedule:
    """The commands of one episode. At each step: `ask` if it `wants_plan`, `accept` any plan, take `next`.

    Args:
        stops: from `stopping_columns`.
        overlaps: the robot moves on while a plan is made. If not, it waits, and then runs the whole plan.

    Attributes:
        is_holding: the latest command came from no plan.
    """

    def __init__(self, signature: Signature, stops: Arrays, overlaps: bool = True) -> None:
        self._ports, self._horizon = signature.outputs, signature.horizon
        self._stops, self._overlaps = stops, overlaps
        executed = min(self._horizon, *(port.execute for port in self._ports))
        # A plan is late only if it takes half a chunk, which is the longest that plans in a row can take.
        self._period = max(1, min(executed, self._horizon // 2)) if overlaps else executed
        self._spaces = {port.name: ActionSpace(port) for port in self._ports if port.head not in _DISCRETE}
        self._limiters: dict[str, Limiter] = {}
        self._plan: Answer | None = None
        self._last: Arrays = {}
        self._step = self._start = self._asked = 0
        self.is_asking = self.is_holding = False

    @property
    def wants_plan(self) -> bool:
        return not self.is_asking and (self._plan is None or self._step - self._start >= self._period)

    @property
    def has_action(self) -> bool:
        return self._plan is not None and self._step - self._start < (
            self._horizon if self._overlaps else self._period
        )

    def ask(self) -> None:
        """Note that a plan is being made from this step's observation."""
        self._asked, self.is_asking = self._step, True

    def accept(self, plan: Answer) -> None:
        """Take the plan that was asked for. Its actions for steps that have passed are never used."""
        start, outputs = self._asked if self._overlaps else self._step, dict(plan.outputs)
        late = self._step - start
        if self._overlaps and self._last and late < self._horizon > 1:
            for port in (it for it in self._ports if it.name in self._spaces):
                outputs[port.name] = self._joined(port, outputs[port.name], late)
        self._plan, self._start, self.is_asking = Answer(outputs, plan.limited), start, False

    def drop(self) -> None:
        """Forget the current plan, and any that was asked for."""
        self._plan, self.is_asking = None, False

    def follow(self, inputs: Arrays) -> None:
        """Hold the robot where it is, in the columns where it is too far from the last command to go back."""
        for port in (it for it in self._ports if it.motion and it.name in self._last):
            assert port.motion
            last = np.array(self._last[port.name]).ravel()
            for column, name, at in port.motion.follows:
                if abs((state := inputs[name].ravel()[at]) - last[column]) > _MOVED * port.motion.gap[column]:
                    last[column] = state
            self._last[port.name] = last.reshape(port.shape)

    def next(self) -> Answer:
        """This step's command. There must have been a plan in this episode."""
        self.is_holding, row = not self.has_action, self._step - self._start
        outputs, limited = {}, {}
        for port in self._ports:
            name = port.name
            if self.is_holding or not self._plan:
                outputs[name] = np.where(self._stops[name], np.zeros_like(self._last[name]), self._last[name])
                continue
            outputs[name], changed = self._limited(port, np.array(self._plan.outputs[name][row]))
            if np.any(changed := changed | (name in self._plan.limited and self._plan.limited[name][row])):
                limited[name] = changed
        self._last, self._step = outputs, self._step + 1
        return Answer({name: value.copy()[()] for name, value in outputs.items()}, limited)

    def _limited(self, port: OutputPort, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not (port.limits and self._last):
            return value, np.zeros(port.shape, bool)
        if (limiter := self._limiters.get(port.name)) is None:
            limiter = self._limiters[port.name] = Limiter(port, value.dtype)
        found, changed = limiter(value.reshape(1, -1), self._last[port.name].reshape(1, -1), limiter.step)
        return found.reshape(port.shape), changed.reshape(port.shape)

    def _joined(self, port: OutputPort, chunk: np.ndarray, late: int) -> np.ndarray:
        """Shift a new chunk to where the commands are going, by an amount that fades over a few steps."""
        space, count = self._spaces[port.name], min(self._period, self._horizon - late)
        current, row = self._last[port.name], max(0, late - 1)
        if self._plan and self.has_action:
            current, row = self._plan.outputs[port.name][self._step - self._start], late
        rows = chunk.reshape(len(chunk), -1).copy()
        offset = space.difference(np.reshape(current, (1, -1)), rows[row : row + 1])
        offset[:, list(port.motion.two_valued if port.motion else ())] = 0
        shares = 1 - np.arange(1, count + 1, dtype=np.float32)[:, None] / (count + 1)
        rows[late : late + count] = space.moved(rows[late : late + count], shares * offset)
        return rows.reshape(chunk.shape)
