"""Metadata from attributes, as HDF5 and Zarr have. No standard names them, so the common spellings count."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from streamtrain.data.metadata import Metadata, as_rate

# The control rate comes first, since `fps` may be that of a camera.
RATE_NAMES = (
    "control_freq", "control_frequency", "control_hz", "control_rate", "ctrl_freq", "rate_hz", "frequency_hz",
    "fps", "frame_rate", "framerate", "sample_rate", "sampling_rate",
)  # fmt: skip
PERIOD_NAMES = ("control_dt", "ctrl_dt", "control_timestep", "dt")  # in seconds

_VAGUE_RATE_NAMES = ("frequency", "freq", "hz", "rate")
_COLUMN_NAMES = ("names", "column_names", "columns", "joint_names", "labels")
_UNIT_NAMES = ("units", "unit")
_ENVIRONMENT_NAMES = ("env_args", "env_info", "env_spec")  # JSON, of robomimic, robosuite and Minari
_KNOWN = {*RATE_NAMES, *PERIOD_NAMES, *_VAGUE_RATE_NAMES, *_COLUMN_NAMES, *_UNIT_NAMES, *_ENVIRONMENT_NAMES}
_JOINTS = re.compile(r"joint|qpos|qvel", re.IGNORECASE)
_ROBOSUITE_RATE = 20.0  # its default `control_freq`, which files leave out

Attributes = Mapping[str, Any]


def is_metadata(attribute: str) -> bool:
    """Whether `from_attributes` may use an attribute. Others can be large, and need not be read."""
    return attribute.lower() in _KNOWN or attribute.lower().endswith(("_names", "_units", "_unit"))


def from_attributes(general: Attributes, by_field: Mapping[str, Attributes]) -> Metadata:
    """Read the attributes of a file or an episode, and those of each of its arrays.

    An array's own `names` and `units` come before general ones such as `action_names`.
    """
    general = _plain(general)
    names, units = {}, {}
    for field, stored in by_field.items():
        own, stem = _plain(stored), field.rpartition("/")[2].lower()
        stems = stem, stem.removesuffix("s")
        listed = [*(f"{stem}_names" for stem in stems), *["joint_names"] * bool(_JOINTS.search(stem))]
        names[field] = _first(own, _COLUMN_NAMES) or _first(general, listed)
        units[field] = _first(own, _UNIT_NAMES) or _first(
            general, (f"{stem}_{word}" for stem in stems for word in _UNIT_NAMES)
        )
    return Metadata(_rate(general), names, units)


def _rate(general: Attributes) -> float | None:
    if rate := _first_number(general, (*RATE_NAMES, *_VAGUE_RATE_NAMES)):
        return rate
    for environment in map(general.get, _ENVIRONMENT_NAMES):
        if not isinstance(environment, dict):
            continue
        arguments = environment | _part(environment, "kwargs") | _part(environment, "env_kwargs")
        if rate := _first_number(arguments, RATE_NAMES):
            return rate
        simulation = _part(environment, "sim_args")  # Isaac Lab acts once in `decimation` physics steps
        step, steps = as_rate(simulation.get("dt")), as_rate(simulation.get("decimation"))
        if step and steps:
            return rate_from_period(step * steps)
        if "controller_configs" in arguments and "control_freq" not in arguments:
            return _ROBOSUITE_RATE
    period = _first_number(general, PERIOD_NAMES)
    return period and rate_from_period(period)


def rate_from_period(seconds: float) -> float:
    """The rate, without the digits that come only from rounding or jitter."""
    return float(f"{1 / seconds:.4g}")


def _part(value: Attributes, name: str) -> dict[str, Any]:
    return value[name] if isinstance(value.get(name), dict) else {}


def _first(attributes: Attributes, names: Iterable[str]) -> Any:
    values = map(attributes.get, names)
    return next((value for value in values if isinstance(value, str | list) and value), None)


def _first_number(attributes: Attributes, names: Iterable[str]) -> float | None:
    return next(filter(None, (as_rate(attributes.get(name)) for name in names)), None)


def _plain(attributes: Attributes) -> dict[str, Any]:
    return {name.lower(): _plain_value(value) for name, value in attributes.items() if is_metadata(name)}


def _plain_value(value: Any) -> Any:
    """A value in Python's own types. HDF5 holds text as bytes, and often a list or a dict as JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 and value.dtype.kind in "iuf" else value.tolist()
    if isinstance(value, list):
        return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in value]
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
