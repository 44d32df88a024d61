"""Makes a policy's observations from live ROS messages, as the steps of its bags were made."""

import threading
import time
from typing import Any

import numpy as np

from streamtrain.data.ros_images import decoded_ros_image
from streamtrain.data.ros_messages import (
    NANOSECONDS,
    LatestMessages,
    header_time,
    in_column_order,
    is_image_message,
)
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.runtime.observations import with_definitions

_MOST_PENDING = 64  # messages of a topic that may yet turn out to be later than the next step


class RosInputs:
    """Collects the messages that a policy trained on ROS bags needs. Callbacks may run in any thread.

    Times are whole nanoseconds on the node's clock. They default to the system's clock.

    Args:
        policy: from `load_policy` or `connect`.

    Attributes:
        topics: the message type of each topic to subscribe to, such as `sensor_msgs/msg/JointState`.
        clock: the topic whose messages made the steps in training, or None for a regular grid.
        waiting: why the latest call of `observation` gave None.
    """

    def __init__(self, policy: Any) -> None:
        if not (alignment := getattr(getattr(policy, "signature", None), "alignment", None)):
            raise StreamtrainError("RosInputs takes a policy that was trained on ROS bags")
        self._alignment = alignment
        self.topics: dict[str, str] = {topic: it["type"] for topic, it in alignment["topics"].items()}
        self.clock: str | None = alignment["clock"]
        self.waiting: str | None = None
        self._lock = threading.Lock()
        self._latest = {topic: LatestMessages(topic) for topic in self.topics}
        self._pending: dict[str, list[tuple[int, Any]]] = {topic: [] for topic in self.topics}

    def add(self, topic: str, message: Any, now: int | None = None) -> None:
        """Take a message that has arrived at `now`. It is only decoded if a step uses it."""
        if (topic := "/" + topic.strip("/")) not in self.topics:
            raise StreamtrainError(unknown("topic", topic, self.topics))
        stamp = header_time(message) if self._alignment["time"] == "header" else 0
        with self._lock:
            pending = self._pending[topic]
            pending.append((stamp or _nanoseconds(now), message))
            pending.sort(key=lambda it: it[0])
            if len(pending) > _MOST_PENDING:
                self._release(topic, pending[0][0])

    def observation(self, now: int | None = None) -> dict[str, Any] | None:
        """The latest values at or before `now`. None while a topic has not spoken, or is stale."""
        now, held = _nanoseconds(now), {}
        with self._lock:
            for topic in self.topics:
                self._release(topic, now)
                held[topic] = self._latest[topic].time, self._latest[topic].fields()
        fields: dict[str, Any] = {}
        for topic, (then, values) in held.items():
            if then is None and (initial := self._alignment["topics"][topic].get("initial")):
                fields |= {name: np.asarray(value) for name, value in initial.items()}
                continue
            if why := self._lack(topic, None if then is None else now - then, values):
                self.waiting = why
                return None
            for name, columns in self._alignment["topics"][topic]["fields"].items():
                value = in_column_order(name, values[name], columns)
                fields[name] = decoded_ros_image(value) if is_image_message(value) else np.asarray(value)
        self.waiting = None
        return with_definitions(fields, self._alignment["define"]) if self._alignment["define"] else fields

    def _release(self, topic: str, until: int) -> None:
        pending, latest = self._pending[topic], self._latest[topic]
        while pending and pending[0][0] <= until:
            then, message = pending.pop(0)
            if latest.time is None or then >= latest.time:
                latest.add(then, message)

    def _lack(self, topic: str, age: int | None, values: dict[str, Any]) -> str | None:
        stored = self._alignment["topics"][topic]
        if age is None:
            later = ", only some with a later time" * bool(self._pending[topic])
            return f"{topic} has had no message yet{later}"
        if age < 0:
            return f"{topic} has only messages with a later time"
        if stored["stale_after"] and age > stored["stale_after"] * NANOSECONDS:
            return f"{topic} is stale: its values are {age / NANOSECONDS:.2f} s old"
        for name, columns in stored["fields"].items():
            if name not in values:
                return f"the messages of {topic} lack {name}"
            for column in columns if isinstance(values[name], dict) else ():
                if column not in values[name]:
                    return f"{topic} has had no message for {column}"
        return None


def _nanoseconds(now: int | None) -> int:
    if now is not None and not isinstance(now, int | np.integer):
        raise StreamtrainError(f"a time is a whole number of nanoseconds, not {now!r}")
    return time.time_ns() if now is None else int(now)
