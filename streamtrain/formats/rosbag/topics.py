"""Chooses the topics of a bag, the one that makes the steps, and the default inputs and outputs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from streamtrain.data.defaults import words_of
from streamtrain.data.fields import Spec
from streamtrain.data.text_columns import is_instruction
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.formats.rosbag.reader import Topic

Topics = Mapping[str, Topic]

_LEAST_RATE = 1  # of a default topic; waiting for a slower one would cost many steps
_LEAST_CLOCK_RATE = 5
_UNSUITED_TYPES = re.compile(
    r"(rcl_interfaces|rosgraph_msgs|rosbag2_interfaces|diagnostic_msgs|statistics_msgs|lifecycle_msgs|tf"
    r"|tf2_msgs|visualization_msgs|dynamic_reconfigure|action(lib)?_msgs|bond|theora_image_transport)/.*"
    r"|.*/(CameraInfo|PointCloud2?|OccupancyGrid|Path|Empty|String|DynamicJointState)"
)
_COMMAND_WORDS = {
    "cmd", "command", "commands", "commanded", "action", "actions", "setpoint", "desired", "leader", "teleop",
}  # fmt: skip
_COMMAND_TYPES = ("JointTrajectory", "JointJog", "AckermannDrive", "AckermannDriveStamped", "GripperCommand")
_JOINT_VALUES = re.compile(r"(.*)/(positions?|velocity|velocities|accelerations?|efforts?)")
_NOT_DEFAULT = re.compile(
    r".*(covariance|/points/[1-9]\d*/.*|/(angle|range|time|scan)_(min|max|increment|time))"
)


def is_camera(topic: Topic) -> bool:
    return topic.type in ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")


def topic_of(field: str, topics: Iterable[str]) -> str | None:
    """The topic that a field comes from. One topic's name may begin with another's."""
    return max((it for it in topics if f"/{field}/".startswith(f"{it}/")), key=len, default=None)


def named_topics(option: str, value: object, topics: Topics) -> list[str]:
    """Parse an option that lists topics, with or without their leading slashes, or patterns for them."""
    found: list[str] = []
    for word in _words(value):
        name = "/" + word.strip("/")
        if not (matches := [it for it in topics if it == name or fnmatchcase(it, name)]):
            raise StreamtrainError(f"the option {option}: {unknown('topic', name, topics)}")
        if name in topics and not topics[name].decode:
            raise StreamtrainError(f"the option {option}: {unknown_type(name, topics[name])}")
        found += (it for it in matches if topics[it].decode)
    if not found:
        raise StreamtrainError(f"the option {option} names no topic that can be read")
    return list(dict.fromkeys(found))


def initial_values(value: object, topics: Topics) -> dict[str, float]:
    """Parse the option `on_change`, which lists `TOPIC:VALUE`."""
    found: dict[str, float] = {}
    for word in _words(value):
        name, _, number = word.partition(":")
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", number):
            raise StreamtrainError(
                f"the option on_change needs the value that {name} starts with, as {name}:0"
            )
        found |= dict.fromkeys(named_topics("on_change", name, topics), float(number))
    for name in (name for name in found if is_camera(topics[name])):
        raise StreamtrainError(f"the option on_change is not for cameras, such as {name}")
    return found


def unknown_type(name: str, topic: Topic) -> str:
    return (
        f"{name} has the type {topic.type}, which the bag does not define. "
        "Give the folder of its .msg files with --format-options definitions=PATH."
    )


def default_topics(bags: Sequence[Topics]) -> list[str]:
    """Those that most of these bags have, apart from logs and the like, and from rare messages."""
    votes = Counter(name for bag in bags for name, it in bag.items() if _is_default(name, it))
    chosen = sorted(name for name, count in votes.items() if 2 * count > len(bags))
    # A recording of all topics has each camera both raw and compressed.
    return [
        it for it in chosen if not re.fullmatch(r".*/compressed(Depth)?", it) or _parent(it) not in chosen
    ]


def default_clock(topics: Topics) -> str:
    """The slowest camera, so that no frame repeats; or else the slowest topic that is fast enough."""
    steady = [name for name, it in topics.items() if it.rate >= _LEAST_CLOCK_RATE]
    slowest = min(steady, key=lambda name: (not is_camera(topics[name]), topics[name].rate), default=None)
    return slowest or max(topics, key=lambda name: topics[name].messages)


def default_roles(spec: Spec, topics: Topics) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The inputs and the outputs. A joystick is the operator's, so it is never an input."""
    joysticks = [name for name, it in topics.items() if it.type.endswith("/Joy")]
    commands = [name for name, it in topics.items() if _is_command(name, it) and name not in joysticks]
    numeric = [name for name, it in spec.items() if it.is_numeric and not _NOT_DEFAULT.fullmatch(name)]
    sources = {name: topic_of(name, topics) for name in _without_derivatives(numeric)}
    inputs = tuple(name for name, topic in sources.items() if topic and topic not in (*commands, *joysticks))
    outputs = tuple(name for name, topic in sources.items() if topic in commands)
    return inputs, outputs or tuple(it for it in sources if sources[it] in joysticks and it.endswith("/axes"))


def _words(value: object) -> list[str]:
    texts = map(str, value) if isinstance(value, list | tuple) else [str(value)]
    return [word for text in texts for word in re.findall(r"[^\s,;]+", text)]


def _parent(name: str) -> str:
    return name.rpartition("/")[0]


def _is_command(name: str, topic: Topic) -> bool:
    words = set(words_of(name))
    is_named = bool(words & _COMMAND_WORDS) and not words & {"status", "feedback", "result"}
    return not is_camera(topic) and (is_named or topic.type.rpartition("/")[2] in _COMMAND_TYPES)


def _is_default(name: str, topic: Topic) -> bool:
    if not topic.messages or not topic.decode:
        return False
    if _UNSUITED_TYPES.fullmatch(topic.type):
        return topic.type.endswith("/String") and is_instruction(name)
    return topic.rate >= _LEAST_RATE or _is_command(name, topic) or topic.type.endswith("/Joy")


def _without_derivatives(fields: list[str]) -> list[str]:
    """Of joints' positions, velocities and efforts, keep the first that the message has."""
    first: dict[str, str] = {}
    return [
        name
        for name in fields
        if not (match := _JOINT_VALUES.fullmatch(name)) or first.setdefault(match[1], name) == name
    ]
