"""Notices an input that is far outside its demonstrated range, and says what may have caused it."""

import math
import re
from collections.abc import Iterator

import numpy as np

from streamtrain.runtime.signature import Arrays, InputPort, Signature, column_name, column_unit

_LEAST_WIDTH = 0.01  # of the field's widest column, for a column that only jitters
# The unit that was given, the one that was recorded, a pattern for the latter's name, and their ratio.
_CONFUSIONS = (
    ("degrees", "radians", "rad", 180 / math.pi),
    ("radians", "degrees", "deg|°", math.pi / 180),
    ("millimetres", "metres", r"m\b|met", 1000),
    ("metres", "millimetres", "mm|millim", 0.001),
    ("centimetres", "metres", r"m\b|met", 100),
)


class RangeCheck:
    """A value is far outside if its distance from the range is more than the width of the range."""

    def __init__(self, port: InputPort) -> None:
        self._port = port
        self._low, self._high = np.array(port.low, np.float64), np.array(port.high, np.float64)
        width = self._high - self._low
        # A column that never varied says nothing about how far is far, and the model ignores it.
        self._margin = np.where(width > 0, np.maximum(width, _LEAST_WIDTH * width.max()), np.inf)
        self._lowest, self._highest = self._low - self._margin, self._high + self._margin

    def complaint(self, value: np.ndarray) -> str | None:
        port, values = self._port, value.ravel()
        by_column = len(values) == len(self._low)
        values = values if by_column else np.array([values.min(), values.max()])
        far = (values < self._lowest) | (values > self._highest)
        if not np.count_nonzero(far):  # faster than any()
            return None
        excess = np.maximum(self._low - values, values - self._high) / self._margin
        worst = int(np.argmax(np.where(far, excess, 0)))
        column = worst * by_column
        unit, low, high = column_unit(port, column), self._low[column], self._high[column]
        digits = 4 + int(math.log10(max(1, abs(low) / (high - low))))
        others = f" In all, {far.sum()} of its columns are." * int(by_column and far.sum() > 1)
        return (
            f"{column_name(port, column) if by_column else port.name} is {values[worst]:.{digits}g}, "
            f"far outside the demonstrated {low:.{digits}g} to {high:.{digits}g}{f' {unit}' * bool(unit)}."
            f"{others} {self._cause(values, far, unit)}"
        )

    def _cause(self, values: np.ndarray, far: np.ndarray, unit: str) -> str:
        def fits(corrected: np.ndarray) -> bool:
            slack = self._margin / 10
            return bool(((corrected >= self._low - slack) & (corrected <= self._high + slack))[far].all())

        if self._port.layout:
            if fits(values / 255) and self._high[0] <= 1:
                return "Are its pixels from 0 to 255 instead of from 0 to 1?"
        elif fits(-values):
            return "Does it have the opposite sign?"
        named = [it for it in _CONFUSIONS if re.match(it[2], unit.lower())]
        for given, recorded, _, ratio in named or _CONFUSIONS[2 * bool(self._port.layout) :]:
            if fits(values / ratio):
                return f"Is it in {given} instead of {recorded}?"
        return "Check its unit and the order of its columns, and that the robot is in a demonstrated pose."


def far_starts(signature: Signature, inputs: Arrays) -> Iterator[tuple[str, str]]:
    """Each output whose range is so far from the state that its first command would jump, with a message."""
    ports = {port.name: port for port in signature.inputs}
    for port in signature.outputs:
        if not (port.motion and (limits := port.limits)):
            continue
        for column, name, at in port.motion.follows:
            state, reach = float(inputs[name].ravel()[at]), limits.gap[column] or math.inf
            for end, sign, word in ((limits.low[column], -1, "more"), (limits.high[column], 1, "less")):
                if end is not None and sign * (state - end) > reach:
                    yield (
                        f"{port.name} (start)",
                        f"{column_name(ports[name], at)} is {state:.4g}, and {column_name(port, column)} is "
                        f"limited to {end:.4g} or {word}, so the first command would jump. Check the "
                        "reading, and start from a demonstrated pose.",
                    )
