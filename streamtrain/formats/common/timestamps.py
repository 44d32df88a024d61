"""Finds the rate in an episode's own fields: a stored rate, or timestamps with a steady step."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from streamtrain.data.defaults import CLOCK, SECONDS_PER
from streamtrain.data.episode import columns_of
from streamtrain.data.metadata import Metadata, as_rate
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.attributes import PERIOD_NAMES, RATE_NAMES, rate_from_period

_MOST_ROWS = 1000
_LEAST_ROWS = 4
_STEADY_SHARE = 0.8  # of the steps must be within half of the median; the others are gaps
_UNIX_SECONDS = 1e9, 4e9  # the years 2001 to 2096
_GUESSED_SECONDS = 1e-4, 2.0  # a step outside these limits means that the guess of its unit is wrong


@lru_cache(maxsize=1024)
def shows_rate(name: str) -> bool:
    """Whether `rate_in_episode` looks at a field of this name."""
    name = name.lower()
    return name.rpartition("/")[2] in (*RATE_NAMES, *PERIOD_NAMES) or bool(CLOCK.fullmatch(name))


def rate_in_episode(entries: Mapping[str, Any], metadata: Metadata) -> float | None:
    """The rate that an episode's fields show, if any. `metadata` may give the unit of its timestamps."""
    entries = {name: value for name, value in entries.items() if shows_rate(name)}
    return next(filter(None, _rates(entries, metadata)), None) if entries else None


def _rates(entries: Mapping[str, Any], metadata: Metadata) -> Iterator[float | None]:
    stems = {name: name.rpartition("/")[2].lower() for name in entries}
    for name in entries:
        if stems[name] in RATE_NAMES and len(values := np.unique(_numbers(entries, name))) == 1:
            yield as_rate(values.item())
    for name in entries:
        if match := CLOCK.fullmatch(name.lower()):
            unit = match["unit"] or metadata.column_units(name, 1)[0].lower()
            yield _rate_of_clock(_numbers(entries, name), unit)
    for name in entries:
        if stems[name] in PERIOD_NAMES and (step := _steady(_numbers(entries, name))):
            yield _guessed_rate(step) if step != 1 else None


def _rate_of_clock(times: np.ndarray, unit: str) -> float | None:
    step = _steady(times[1:] - times[:-1]) if len(times) >= _LEAST_ROWS else None
    if step is None:
        return None
    if unit:
        return rate_from_period(step * SECONDS_PER[unit]) if unit in SECONDS_PER else None
    for seconds in set(SECONDS_PER.values()):
        if _UNIX_SECONDS[0] <= float(times[0]) * seconds < _UNIX_SECONDS[1]:
            return _guessed_rate(step * seconds)
    # Whole numbers count steps, or an unknown unit. A run from exactly 0 to 1 is the episode's progress.
    if (times == np.rint(times)).all() or (times[0], times[-1]) == (0, 1):
        return None
    return _guessed_rate(step)


def _guessed_rate(seconds: float) -> float | None:
    return rate_from_period(seconds) if _GUESSED_SECONDS[0] <= seconds <= _GUESSED_SECONDS[1] else None


def _steady(steps: np.ndarray) -> float | None:
    """The mean step apart from gaps, if most steps are alike. The median would keep a clock's rounding."""
    if not len(steps) or (median := np.sort(steps)[len(steps) // 2]) <= 0:
        return None
    alike = steps[np.abs(steps - median) < median / 2]
    return float(alike.sum()) / len(alike) if len(alike) >= _STEADY_SHARE * len(steps) else None


def _numbers(entries: Mapping[str, Any], name: str) -> np.ndarray:
    """The first values of a field with one finite number per step; none for any other field."""
    with suppress(StreamtrainError):
        column = columns_of(entries, [name])[name]
        if column.dtype.kind in "iuf" and column.shape[1:] in ((), (1,)):
            values = column.read(0, min(column.shape[0], _MOST_ROWS)).ravel().astype(np.float64)
            return values if np.isfinite(values).all() else values[:0]
    return np.empty(0)
