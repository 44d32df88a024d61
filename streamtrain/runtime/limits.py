"""Keeps commands within their limits. The twin runs this code on tensors, and the runner on NumPy arrays."""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from streamtrain.runtime.signature import Arrays, OutputPort

FREE = 1e30  # stands for no limit. It is finite, since ONNX selects by multiplying with 0 or 1.

_TINY = 1e-30

# The functions that the classes below need. TensorFlow has the same ones.
NUMPY_FUNCTIONS = SimpleNamespace(
    **{name: getattr(np, name) for name in ("abs", "matmul", "maximum", "minimum", "reshape", "round")},
    **{"sqrt": np.sqrt, "where": np.where, "gather": np.take, "cast": np.asarray},
)


class ActionSpace:
    """Distances between `[N, size]` actions: angles go the short way round, and q and -q are the same.

    Differences are float32 even for float64 actions, which LiteRT can add and subtract but not compare.
    """

    def __init__(self, port: OutputPort, functions: Any = NUMPY_FUNCTIONS) -> None:
        self._do = functions
        size, motion, limits = port.size, port.motion, port.limits
        self._periods = np.array(motion.periods if motion else [0] * size, np.float32)
        if limits:  # a joint with an end stop cannot take the short way
            self._periods *= [ends == (None, None) for ends in zip(limits.low, limits.high, strict=True)]
        self._wraps = bool(self._periods.any())
        self._turns_per_unit = (self._periods > 0) / np.maximum(self._periods, np.float32(_TINY))
        middle = np.add(port.low, port.high) / 2 if self._wraps else 0
        self._centres = (np.round(2 * middle * self._turns_per_unit) * self._periods / 2).astype(np.float32)
        starts = motion.quaternions if motion else ()
        self._groups = np.zeros((size, size) if starts else (0, size), np.float32)
        for start in starts:
            self._groups[start : start + 4, start : start + 4] = 1
        self._in_group = self._groups.any(axis=0)

    def difference(self, value: Any, base: Any) -> Any:
        do = self._do
        change = do.cast(value - base, "float32")
        if len(self._groups):
            own, other = (self._quaternions(part) for part in (value, base))
            change = do.where(do.matmul(own * other, self._groups) < 0, -(own + other), change)
        return change - do.round(change * self._turns_per_unit) * self._periods if self._wraps else change

    def length(self, change: Any) -> Any:
        """The size of each column's change. The columns of a quaternion all get that of the whole."""
        do = self._do
        return (
            do.where(self._in_group, self._norms(change), do.abs(change))
            if len(self._groups)
            else do.abs(change)
        )

    def moved(self, base: Any, change: Any) -> Any:
        do = self._do
        value = base + do.cast(change, base.dtype)
        if self._wraps:
            turns = do.round((do.cast(value, "float32") - self._centres) * self._turns_per_unit)
            value = value - do.cast(turns * self._periods, base.dtype)
        if len(self._groups):
            unit = self._quaternions(value) / do.maximum(self._norms(value), np.float32(_TINY))
            value = do.where(self._in_group, do.cast(unit, base.dtype), value)
        return value

    def _quaternions(self, value: Any) -> Any:
        return self._do.cast(value, "float32") * self._in_group.astype(np.float32)

    def _norms(self, value: Any) -> Any:
        own = self._quaternions(value)
        return self._do.sqrt(self._do.matmul(own * own, self._groups))


class Limiter:
    """Applies an output's limits to `[N, size]` commands of this dtype.

    Attributes:
        step, first_step, gap: how far each column may be from the previous command; from the state, at the
            start of an episode; and from the state, at the start of a later plan.
    """

    def __init__(self, port: OutputPort, dtype: Any, functions: Any = NUMPY_FUNCTIONS) -> None:
        assert port.limits
        self._do, self._dtype = functions, np.dtype(dtype)
        self._space = ActionSpace(port, functions)
        self._follows = port.motion.follows if port.motion else ()
        self._size = port.size
        self._low, self._high = (
            _inwards(_numbers(ends, sign * FREE), self._dtype, sign)
            for ends, sign in ((port.limits.low, -1), (port.limits.high, 1))
        )
        follows = np.isin(np.arange(port.size), [column for column, _, _ in self._follows])
        self.step = _numbers(port.limits.step, FREE).astype(np.float32)
        self.first_step = np.where(follows, self.step, np.float32(FREE))
        self.gap = np.where(follows, _numbers(port.limits.gap, FREE), FREE).astype(np.float32)

    def state(self, observations: Mapping[str, Any], others: Any) -> Any:
        """The value of the state column that each column follows, and `others` where it follows none."""
        do, found = self._do, others
        for name in dict.fromkeys(name for _, name, _ in self._follows):
            places = {column: at for column, field, at in self._follows if field == name}
            rows = do.cast(observations[name], self._dtype)
            rows = do.reshape(rows, [-1, math.prod(rows.shape[1:])])
            own = do.gather(rows, [places.get(column, 0) for column in range(self._size)], axis=1)
            found = do.where(np.isin(np.arange(self._size), list(places)), own, found)
        return found

    def __call__(self, value: Any, previous: Any, reach: Any) -> tuple[Any, Any]:
        """The limited command, and the columns that were changed. The range wins over `reach`."""
        do, space = self._do, self._space
        (value, was_outside), (previous, _) = self._within_range(value), self._within_range(previous)
        change = space.difference(value, previous)
        length = space.length(change)
        nearer = space.moved(previous, change * (do.minimum(length, reach) / do.maximum(length, _TINY)))
        return do.where(length > reach, nearer, value), was_outside | (length > reach)

    def along(
        self, plan: np.ndarray, observations: Arrays, reach: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Limit `[T, size]` NumPy commands in turn. The first stays within `reach` of the state."""
        before = np.concatenate([self.state(observations, plan[:1]), plan[:-1]])
        reaches = np.concatenate([reach[None], np.tile(self.step, (len(plan) - 1, 1))])
        commands, changed = self(plan, before, reaches)
        for step in range(1, len(plan) if changed.any() else 0):
            if changed[step - 1].any():  # so this command has another one before it than was assumed
                commands[step : step + 1], changed[step : step + 1] = self(
                    plan[step : step + 1], commands[step - 1 : step], self.step
                )
        return commands, changed

    def _within_range(self, value: Any) -> tuple[Any, Any]:
        do = self._do
        if self._dtype == np.float32:  # with far fewer operations; LiteRT lacks these for float64
            within = do.minimum(do.maximum(value, self._low), self._high)
            return within, do.abs(value - within) > 0
        below, above = do.cast(value - self._low, "float32") < 0, do.cast(value - self._high, "float32") > 0
        return do.where(below, self._low, do.where(above, self._high, value)), below | above


def _numbers(values: Sequence[float | None], default: float) -> np.ndarray:
    return np.array([default if value is None else value for value in values], np.float64)


def _inwards(ends: np.ndarray, dtype: np.dtype, sign: int) -> np.ndarray:
    """Convert the ends of a range so that rounding does not widen it."""
    rounded = ends.astype(dtype)
    return np.where(sign * (rounded - ends) > 0, np.nextafter(rounded, dtype.type(-sign * np.inf)), rounded)
