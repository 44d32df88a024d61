"""Reads `--limits` into the ports of a signature: from the demonstrations, or from the user's file."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.coding import Coding
from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.runs.display import aligned
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.limits import FREE
from streamtrain.runtime.schedule import check_holds
from streamtrain.runtime.signature import HOLDS, Limits, Motion, OutputPort, Signature, column_name
from streamtrain.settings.config_file import read_values

RANGE_MARGIN = 0.05  # of the demonstrated range, at each end
STEP_MARGIN = 0.25  # of the largest demonstrated change

_MOST_SHOWN = 32
_LOOSE = 30  # times the largest demonstrated magnitude or change; degrees are 57 times radians
_KEYS = ("low", "high", "step", "speed", "hold")

LimitsChoice = str | os.PathLike[str]


def default_limits(run: RunFolder) -> str:
    return "data" if run.command == "fit" and run.settings.recipe == "auto" else "none"


def limited_outputs(run: RunFolder, choice: LimitsChoice | None) -> dict[str, OutputPort]:
    """The run's output ports that get limits, by name. None is the default for the run."""
    signature = Signature.from_json(run.record["signature"])
    if (choice or default_limits(run)) == "none":
        return {}
    if choice and choice != "data":
        return _from_file(Path(choice).expanduser(), signature)
    continuous = [port for port in signature.outputs if not HEAD_KINDS[port.head].discrete]
    if continuous and not any(port.low for port in continuous):
        problem = f"the run {run.path} does not store how its demonstrations moved"
        if choice:
            raise StreamtrainError(
                f"--limits data: {problem}. Give a file of limits, or train again with `fit`."
            )
        warn(f"the policy gets no limits, since {problem}")
    return {
        port.name: replace(port, limits=_demonstrated(port, port.motion))
        for port in continuous
        if port.motion
    }


def with_limits(signature: Signature, limited: Mapping[str, OutputPort]) -> Signature:
    """Copy the limits to a twin's signature, whose ports may have other keys than the run's."""
    outputs = (
        replace(port, limits=own.limits, motion=own.motion) if (own := limited.get(port.name)) else port
        for port in signature.outputs
    )
    return replace(signature, outputs=tuple(outputs))


def limits_text(signature: Signature) -> str:
    """A table of each column's limits, and of how a controller holds it."""
    rows: list[tuple[str, ...]] = [("column", "low", "high", "per step", "starts from", "hold")]
    inputs = {port.name: port for port in signature.inputs}
    for port in signature.outputs:
        if port.motion:
            starts = {
                at: column_name(inputs[name], column)
                for at, name, column in port.motion.follows
                if port.limits
            }
            limits = port.limits
            ends = (limits.low, limits.high, limits.step) if limits else ((None,) * port.size,) * 3
            rows += [
                (
                    column_name(port, at),
                    *("-" if it is None else f"{it:.4g}" for it in numbers),
                    starts.get(at, "-"),
                    hold or "unknown",
                )
                for at, (hold, *numbers) in enumerate(zip(port.motion.hold, *ends, strict=True))
            ]
    if len(rows) == 1:
        return "none" if any(not HEAD_KINDS[port.head].discrete for port in signature.outputs) else ""
    more = len(rows) - 1 - _MOST_SHOWN
    heading = "" if any(port.limits for port in signature.outputs) else "none\n"
    return heading + aligned(rows[: 1 + _MOST_SHOWN]) + f"\nand {more} more columns" * (more > 0)


def _demonstrated(port: OutputPort, motion: Motion) -> Limits:
    low, high = np.array(port.low), np.array(port.high)
    stops = np.array([it == "zero" for it in motion.hold])
    margin = RANGE_MARGIN * (high - low)
    low, high = (
        np.where(stops, np.minimum(low - margin, 0), low - margin),
        np.where(stops, np.maximum(high + margin, 0), high + margin),
    )
    quaternions = Coding(port.size, quaternions=motion.quaternions).quaternion_columns
    turns = {*np.flatnonzero(motion.periods).tolist(), *quaternions}
    lowest, highest = (
        tuple(None if at in turns else it for at, it in enumerate(end.tolist())) for end in (low, high)
    )
    step, gap = ((1 + STEP_MARGIN) * np.array(it) for it in (motion.step, motion.gap))
    # A column that no episode moves, such as a setting for the whole episode, is bound by its range alone.
    steps = tuple(it or None for it in step.tolist())
    return Limits(lowest, highest, steps, _gaps(steps, gap))


def _gaps(steps: tuple[float | None, ...], demonstrated: Any) -> tuple[float | None, ...]:
    return tuple(step and max(step, float(gap)) for step, gap in zip(steps, demonstrated, strict=True))


def _from_file(path: Path, signature: Signature) -> dict[str, OutputPort]:
    if not path.exists():
        raise StreamtrainError(f"--limits takes data, none or a file, and there is no file {path}")
    values = read_values(path, "the limits file", "`low: -1`")
    ports = {port.name: port for port in signature.outputs if not HEAD_KINDS[port.head].discrete}
    if len(ports) == 1 and not values.keys() & ports.keys() and any(_key(it) in _KEYS for it in values):
        values = dict.fromkeys(ports, values)
    try:
        if not values:
            raise ValueError("it is empty")
        return {
            (name := _named(key, list(ports), "continuous output")): _port_from(
                ports[name], given, signature.rate
            )
            for key, given in values.items()
        }
    except ValueError as error:
        raise StreamtrainError(f"the limits file {path}: {error}") from None


def _port_from(port: OutputPort, given: Any, rate: float | None) -> OutputPort:
    if not isinstance(given, dict) or not given:
        raise ValueError(
            f"{port.name} must be followed by some of {listing(_KEYS)}, each on an indented line"
        )
    found = {_named(key, _KEYS, "key"): _per_column(port, _key(key), value) for key, value in given.items()}
    if len(found) < len(given):
        raise ValueError(f"{port.name} has a key twice")
    low, high, step, speed, hold = (found.get(key, (None,) * port.size) for key in _KEYS)
    if any(speed) and not rate:
        raise ValueError("`speed` needs the run's rate, which is unknown. Give `step`, the change per step")
    zeros = (0.0,) * port.size
    motion = port.motion or Motion(zeros, zeros, (), (None,) * port.size, zeros, (), ())
    steps = tuple(
        min(filter(None, (one, other and other / rate)), default=None)
        for one, other in zip(step, speed, strict=True)
    )
    for column, (lowest, highest) in enumerate(zip(low, high, strict=True)):
        if lowest is not None and highest is not None and lowest > highest:
            raise ValueError(
                f"{column_name(port, column)} has a low of {lowest:g}, above its high of {highest:g}"
            )
    for start in motion.quaternions:
        if len(set(steps[start : start + 4])) > 1:
            raise ValueError(
                f"{port.name}[{start}:{start + 4}] is a quaternion, so its columns need the same step"
            )
    limits = Limits(low, high, steps, _gaps(steps, (1 + STEP_MARGIN) * np.array(motion.gap)))
    _warn_if_tighter(port, limits)
    _warn_if_loose(port, limits)
    holds = tuple(own or shown for own, shown in zip(hold, motion.hold, strict=True))
    check_holds(port, holds)
    return replace(port, limits=limits, motion=replace(motion, hold=holds))


def _warn_if_tighter(port: OutputPort, limits: Limits) -> None:
    if len(port.low) != port.size:
        return
    ends = zip(port.low, port.high, limits.low, limits.high, strict=True)
    if cut := [
        f"{column_name(port, at)}, {low:.4g} to {high:.4g}"
        for at, (low, high, least, most) in enumerate(ends)
        if (least is not None and low < least - RANGE_MARGIN * (high - low))
        or (most is not None and high > most + RANGE_MARGIN * (high - low))
    ]:
        warn(f"the demonstrations go beyond the limits. Are they in the data's units? {'; '.join(cut[:6])}")


def _warn_if_loose(port: OutputPort, limits: Limits) -> None:
    """A file replaces the limits from the data, so what it leaves out or overstates is not limited."""
    ranges = [*limits.low, *limits.high]
    if missing := ["range"] * all(it is None for it in ranges) + ["step or speed"] * (not any(limits.step)):
        warn(f"the limits file gives {port.name} no {' and no '.join(missing)}, so that is not limited")
    if port.motion and len(port.low) == port.size:
        pairs = ((ranges, [*port.low, *port.high]), (limits.step, port.motion.step))
        sizes = [[max((abs(it) for it in side if it), default=0) for side in pair] for pair in pairs]
        if any(given > _LOOSE * shown > 0 for given, shown in sizes):
            warn(
                f"the limits of {port.name} allow over {_LOOSE} times what the demonstrations do. "
                "Are they in the data's units?"
            )


def _per_column(port: OutputPort, key: str, value: Any) -> tuple[Any, ...]:
    """One value for all columns, a list, or a mapping from column names."""
    if isinstance(value, dict):
        if not port.names:
            raise ValueError(f"the columns of {port.name} have no names, so give {key} as a list")
        named = {_named(name, port.names, "column"): it for name, it in value.items()}
        value = [named.get(name) for name in port.names]
    elif not isinstance(value, list):
        value = [value] * port.size
    if len(value) != port.size:
        raise ValueError(f"{key} has {len(value)} values, and {port.name} has {port.size} columns")
    return tuple(None if it is None else _value(port, key, it) for it in value)


def _value(port: OutputPort, key: str, given: Any) -> Any:
    text = str(given).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in ("none", "null"):
        return None
    if key == "hold":
        return _named(text, HOLDS, "hold")
    try:
        number = math.nan if isinstance(given, bool) else float(text.replace(".inf", "inf"))
    except ValueError:
        number = math.nan
    if number == (-math.inf if key == "low" else math.inf):
        return None
    if not abs(number) < FREE or (key in ("step", "speed") and number <= 0):
        wanted = "a number above 0" if key in ("step", "speed") else "a number"
        raise ValueError(
            f"{key} of {port.name} must be {wanted}, or a list of those in brackets, not {given!r}"
        )
    return number


def _key(text: object) -> str:
    return str(text).strip().lower()


def _named(text: object, names: Any, kind: str) -> str:
    """The name that was meant, in any letter case."""
    alike = [name for name in names if name == text] or [name for name in names if _key(name) == _key(text)]
    if len(alike) != 1:
        raise ValueError(unknown(kind, str(text), names))
    return alike[0]
