"""Turns ROS messages into fields. A bag and a live node both use this, so they give the same values.

A message may come from rosbags, rclpy or rospy. Only its attributes are used, so none of those is imported.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError, listing

NANOSECONDS = 10**9  # in a second

_VECTOR_MEMBERS = (("x", "y", "z"), ("x", "y", "z", "w"), ("x", "y", "theta"))
_NAME_LISTS = ("name", "names", "joint_names")
_NOT_VALUES = ("header", "layout", "child_frame_id", "structure_needs_at_least_one_member")
_MOST_LISTED_MESSAGES = 256  # of a list within a message


class LatestMessages:
    """The latest values of one topic. Publishers that share it, each with its own joints, are merged."""

    def __init__(self, topic: str) -> None:
        self._path = topic.strip("/")
        self._held: dict[frozenset[str], tuple[int, Any]] = {}

    def add(self, time: int, message: Any) -> None:
        """Take a message that is no older than those before it."""
        names = frozenset(names_in_message(message))
        self._held = {own: it for own, it in self._held.items() if not own <= names}
        self._held[names] = time, message

    @property
    def time(self) -> int | None:
        """That of the oldest message which still gives a value. None before the first."""
        return next(iter(self._held.values()))[0] if self._held else None

    def fields(self) -> dict[str, Any]:
        """Each field: a number, an array, a text, a dict of named columns, or an image's message."""
        found: dict[str, Any] = {}
        for _, message in self._held.values():
            if is_image_message(message):
                found[f"{self._path}/data"] = message
            else:
                _add_message(found, self._path, message, ())
        return found


def is_image_message(message: Any) -> bool:
    return hasattr(message, "data") and (hasattr(message, "is_bigendian") or hasattr(message, "format"))


def header_time(message: Any) -> int:
    """The stamp in nanoseconds. 0 if the message has no header, or its publisher has left that empty."""
    stamp = getattr(getattr(message, "header", None), "stamp", None)
    if stamp is None:
        return 0
    seconds, rest = (stamp.sec, stamp.nanosec) if hasattr(stamp, "sec") else (stamp.secs, stamp.nsecs)
    return seconds * NANOSECONDS + rest


def names_in_message(message: Any) -> tuple[str, ...]:
    """The joints or the frames that a message gives values for."""
    frames = (getattr(it, "child_frame_id", "") for it in getattr(message, "transforms", ()))
    return tuple(_joints_of(message) or filter(None, frames))


def in_column_order(field: str, value: Any, names: Sequence[str]) -> Any:
    """The value of a field, with any named columns as a list in the order of `names`."""
    if not isinstance(value, Mapping):
        return value
    if missing := [name for name in names if name not in value]:
        raise StreamtrainError(f"field {field!r} has no value for {listing(missing)}")
    return [value[name] for name in names]


@lru_cache(maxsize=1024)
def _members_of(kind: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        # rosbags gives a default only to constants and to the name of the type.
        names = [it.name for it in dataclasses.fields(kind) if it.default is dataclasses.MISSING]
    elif hasattr(kind, "get_fields_and_field_types"):
        names = list(kind.get_fields_and_field_types())
    else:
        names = list(getattr(kind, "__slots__", ()))
    is_time = names in (["sec", "nanosec"], ["secs", "nsecs"])
    return () if is_time else tuple(name for name in names if name not in _NOT_VALUES)


def _joints_of(message: Any) -> Sequence[str]:
    for member in _NAME_LISTS:
        names = getattr(message, member, None)
        if isinstance(names, list | tuple) and names and isinstance(names[0], str):
            return names if all(names) and len(set(names)) == len(names) else ()
    return ()


def _add_message(found: dict[str, Any], path: str, message: Any, joints: Sequence[str]) -> None:
    members = _members_of(message.__class__)
    if members in _VECTOR_MEMBERS and isinstance(message.x, int | float):
        found[path] = {name: getattr(message, name) for name in members}
        return
    joints = _joints_of(message) or joints
    for member in members:
        value, name = getattr(message, member), f"{path}/{member}"
        if isinstance(value, int | float | str):
            found[name] = value
        elif not hasattr(value, "__len__"):
            _add_message(found, name, value, joints)
        elif member == "ranges" and hasattr(message, "range_max"):  # a laser marks "no echo" as not finite
            near, far = message.range_min, message.range_max
            found[name] = np.nan_to_num(np.asarray(value), nan=far, posinf=far, neginf=near)
        elif len(value):
            _add_list(found, name, value, joints)


def _add_list(found: dict[str, Any], path: str, items: Any, joints: Sequence[str]) -> None:
    is_named = len(items) == len(joints)
    if not isinstance(items, list | tuple) or isinstance(items[0], int | float):
        values = np.frombuffer(items, np.uint8) if isinstance(items, bytes) else np.asarray(items)
        if not is_named:
            found[path] = values
        elif isinstance(columns := found.setdefault(path, {}), dict):
            columns.update(zip(joints, values.tolist(), strict=True))
    elif not isinstance(items[0], str | bytes):
        for index, item in enumerate(items[:_MOST_LISTED_MESSAGES]):
            own = getattr(item, "child_frame_id", "").strip("/")
            # The items of a trajectory are its points, however many joints it has.
            is_point = hasattr(item, "time_from_start")
            label = own or (joints[index] if is_named and not is_point else index)
            _add_message(found, f"{path}/{label}", item, joints if is_point else ())
