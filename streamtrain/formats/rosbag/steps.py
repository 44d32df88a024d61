"""Aligns the topics of a bag into steps. Each step has the latest message at or before its time."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np

from streamtrain.data.limits import check_claim, check_size
from streamtrain.data.ros_images import decoded_ros_image
from streamtrain.data.ros_messages import (
    NANOSECONDS,
    LatestMessages,
    header_time,
    in_column_order,
    names_in_message,
)
from streamtrain.errors import DataError, StreamtrainError, listing
from streamtrain.formats.common.spill import scratch_file
from streamtrain.formats.rosbag.reader import Bag
from streamtrain.formats.rosbag.topics import is_camera, unknown_type

# Values are stale once they are this many of their topic's usual intervals old, within these seconds.
_STALE_INTERVALS, _STALE_SECONDS = 5, (0.1, 1.0)
_MOST_OFFSET_SECONDS = 10  # a header that is further from the recorder's time is on another clock
_MOST_NAME_SETS = 256


class Alignment(NamedTuple):
    topics: tuple[str, ...]
    clock: str | None  # the topic that has a message for each step
    rate: float | None  # of a regular grid, if there is no clock
    time: str  # `recorder` or `header`
    on_change: tuple[tuple[str, float], ...]  # topics that only announce changes, with their first values


class Frames(NamedTuple):
    """Which messages hold a camera's frames. They are read only when they are needed."""

    topic: str
    recorded: np.ndarray  # the recorder's time of each message
    numbers: np.ndarray  # of each step's message
    shape: tuple[int, ...]
    dtype: np.dtype


class Staleness(NamedTuple):
    limit: float  # in seconds
    steps: int  # that have older values
    first: int
    oldest: float


@dataclass
class Steps:
    times: np.ndarray  # in seconds from the first
    dropped: int  # steps before the first
    slowest: str  # the topic that they were waiting for
    values: dict[str, np.ndarray | Frames | StreamtrainError] = field(default_factory=dict)
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    staleness: dict[str, Staleness] = field(default_factory=dict)  # of the topics that can be stale

    @property
    def size(self) -> int:
        arrays = (it.recorded if isinstance(it, Frames) else it for it in self.values.values())
        return sum(getattr(it, "nbytes", 0) + 2 * self.times.nbytes for it in arrays)


class _Messages:
    """The times of one topic's messages. Except for a camera's, their bytes are put in `scratch`."""

    def __init__(self, bag: Bag, topic: str, by_header: bool, scratch: IO[bytes]) -> None:
        self.bag, self.topic, self._by_header, self._scratch = bag, topic, by_header, scratch
        self.is_camera = is_camera(bag.topics[topic])
        self.recorded, self._stamps, self._places = array("q"), array("q"), array("q")
        self._name_sets: dict[frozenset[str], Any] = {}  # the numbers of the messages with each
        self.joints: dict[str, None] = {}  # in the order in which they first occur
        self._has_names = False
        self.first: Any = None

    def add(self, time: int, data: bytes) -> None:
        if self.first is None:
            self.first = self.bag.decoded(self.topic, data)
            self._has_names = any(
                hasattr(self.first, it) for it in ("name", "names", "joint_names", "transforms")
            )
        if self._by_header or self._has_names:
            message = self.bag.decoded(self.topic, data)
            self._stamps.append(header_time(message) if self._by_header else 0)
            if (names := frozenset(own := names_in_message(message))) not in self._name_sets:
                self._name_sets[names] = array("q")
                self.joints |= dict.fromkeys(own)
            self._name_sets[names].append(len(self.recorded))
        if not self.is_camera:
            self._places.extend((self._scratch.tell(), self._scratch.write(data)))
        self.recorded.append(time)

    def finish(self) -> None:
        """Find the order of the messages, and when each of the topic's joints had first been given."""
        if len(self._name_sets) > _MOST_NAME_SETS:
            raise StreamtrainError(
                f"{self.bag.label}: the messages of {self.topic} name more than {_MOST_NAME_SETS} "
                "different sets of joints or frames. Leave it out with --format-options topics=..."
            )
        recorded = np.array(self.recorded)
        stamps = np.array(self._stamps) if self._by_header else np.zeros_like(recorded)
        self.times = np.where(stamps != 0, stamps, recorded)
        self.offset = float(np.median(self.times - recorded)) / NANOSECONDS
        sets = self._name_sets or {frozenset(): np.arange(len(recorded))}
        self.orders = [np.array(it)[np.argsort(self.times[it], kind="stable")] for it in sets.values()]
        starts = [(int(self.times[order[0]]), names) for order, names in zip(self.orders, sets, strict=True)]
        firsts = {name: time for time, names in sorted(starts, key=lambda it: -it[0]) for name in names}
        self.ready = max(firsts.values(), default=int(self.times.min()))

    def held_at(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The messages that any step needs, in order, and how many of them have come by each step."""
        needed = []
        for order in self.orders:
            counts = np.unique(np.searchsorted(self.times[order], times, side="right"))
            needed.append(order[counts[counts > 0] - 1])
        numbers = np.sort(np.concatenate(needed))
        numbers = numbers[np.argsort(self.times[numbers], kind="stable")]
        return numbers, np.searchsorted(self.times[numbers], times, side="right")

    def message(self, number: int) -> Any:
        self._scratch.seek(self._places[2 * number])
        return self.bag.decoded(self.topic, self._scratch.read(self._places[2 * number + 1]))

    def stale_after(self) -> float:
        intervals = [np.median(np.diff(self.times[order])) for order in self.orders if len(order) > 1]
        return float(np.clip(_STALE_INTERVALS * max(intervals, default=0) / NANOSECONDS, *_STALE_SECONDS))


def aligned(bag: Bag, alignment: Alignment, file_bytes: int) -> Steps:
    """Read the bag once, and decode only the messages that a step uses."""
    names = list(dict.fromkeys([*alignment.topics, *filter(None, [alignment.clock])]))
    initial = {name: value for name, value in alignment.on_change if name != alignment.clock}
    names = [it for it in names if it not in initial or (it in bag.topics and bag.topics[it].messages)]
    _check_topics(bag, names)
    with scratch_file() as scratch:
        topics = {name: _Messages(bag, name, alignment.time == "header", scratch) for name in names}
        with bag.messages(topics) as messages:
            for name, time, data in messages:
                topics[name].add(time, data)
        for name, own in topics.items():
            if not own.recorded:
                raise StreamtrainError(f"{bag.label} is damaged: it lists messages of {name}, but has none")
            own.finish()
        _check_clocks(bag, topics)
        times = (
            np.sort(topics[alignment.clock].times)
            if alignment.clock
            else _grid(bag, topics, alignment, file_bytes)
        )
        slowest = max((it for it in topics if it not in initial), key=lambda name: topics[name].ready)
        dropped = int(np.searchsorted(times, topics[slowest].ready))
        if not len(times := times[dropped:]):
            raise StreamtrainError(
                f"{bag.label} has no step after the first message of {slowest}. Choose other topics, or "
                "another clock, with --format-options."
            )
        steps = Steps((times - times[0]) / NANOSECONDS, dropped, slowest)
        for name in alignment.topics:
            if name not in initial:
                _add_topic(steps, topics[name], times)
            elif name in topics and topics[name].ready <= times[-1]:
                _add_changes(steps, topics[name], times, initial[name])
        for name, _ in alignment.on_change:
            steps.staleness.pop(name, None)
        return steps


def _check_topics(bag: Bag, names: list[str]) -> None:
    for name in names:
        if name not in bag.topics or not bag.topics[name].messages:
            present = listing((name for name, it in bag.topics.items() if it.messages), 30) or "none"
            raise DataError(
                "missing field",
                f"{bag.label} has no message of {name}. Its topics: {present}. Choose among them with "
                f"--format-options topics=A,B. "
                f"If it is published only on a change, give on_change={name}:VALUE.",
            )
        if not bag.topics[name].decode:
            raise StreamtrainError(f"{bag.label}: {unknown_type(name, bag.topics[name])}")


def _check_clocks(bag: Bag, topics: dict[str, _Messages]) -> None:
    behind, ahead = (pick(topics.values(), key=lambda it: it.offset) for pick in (min, max))
    if ahead.offset - behind.offset > _MOST_OFFSET_SECONDS:
        raise StreamtrainError(
            f"{bag.label}: the times of {behind.topic} and {ahead.topic} are on different clocks, "
            f"{ahead.offset - behind.offset:,.0f} s apart. Use --format-options time=recorder."
        )


def _grid(bag: Bag, topics: dict[str, _Messages], alignment: Alignment, file_bytes: int) -> np.ndarray:
    start = min(int(it.times.min()) for it in topics.values())
    span = max(int(it.times.max()) for it in topics.values()) - start
    period = NANOSECONDS / (alignment.rate or 1)
    count = int((span + 0.5) / period) + 1
    check_claim(f"{bag.label}, which lasts {span / NANOSECONDS:,.0f} s,", (count,), 8, file_bytes // 8)
    return start + np.rint(np.arange(count) * period).astype(np.int64)


def _add_topic(steps: Steps, messages: _Messages, times: np.ndarray) -> None:
    numbers, counts = messages.held_at(times)
    if messages.is_camera:
        _add_camera(steps, messages, numbers[counts - 1])
        held, is_text = messages.times[numbers[counts - 1]], False
    else:
        distinct, rows = np.unique(counts, return_inverse=True)
        table, held = _Table(messages, len(distinct)), np.empty(len(distinct), np.int64)
        for row, latest in enumerate(_states(messages, numbers, distinct)):
            table.put(row, latest.fields())
            held[row] = latest.time or 0
        steps.values |= dict(table.spread(rows))
        steps.columns |= table.columns
        held, is_text = held[rows], table.is_text
    if not is_text and not messages.bag.topics[messages.topic].is_latched:
        ages, limit = (times - held) / NANOSECONDS, messages.stale_after()
        steps.staleness[messages.topic] = Staleness(
            limit, int((ages > limit).sum()), int((ages > limit).argmax()), float(ages.max())
        )


def _add_changes(steps: Steps, messages: _Messages, times: np.ndarray, initial: float) -> None:
    known, before = set(steps.values), int(np.searchsorted(times, messages.ready))
    _add_topic(steps, messages, times[before:])
    for name in steps.values.keys() - known:
        if isinstance(rows := steps.values[name], np.ndarray):
            steps.values[name] = np.concatenate([filled(rows[0], initial, before), rows])


def filled(like: np.ndarray, value: float, count: int) -> np.ndarray:
    """The rows of a field before its topic's first message. A text is empty."""
    return np.full((count, *like.shape), "" if like.dtype.kind == "U" else value).astype(like.dtype)


def _add_camera(steps: Steps, messages: _Messages, numbers: np.ndarray) -> None:
    name = f"{messages.topic.strip('/')}/data"
    try:
        frame = decoded_ros_image(messages.first)
    except StreamtrainError as error:
        steps.values[name] = StreamtrainError(f"{messages.bag.label}, {messages.topic}: {error}")
    else:
        steps.values[name] = Frames(
            messages.topic, np.array(messages.recorded), numbers, frame.shape, frame.dtype
        )


def _states(messages: _Messages, numbers: np.ndarray, counts: np.ndarray) -> Iterator[LatestMessages]:
    """Yield what a live node would hold after each of these counts of messages."""
    latest, wanted = LatestMessages(messages.topic), set(counts.tolist())
    for count, (number, time) in enumerate(
        zip(numbers.tolist(), messages.times[numbers].tolist(), strict=True), 1
    ):
        latest.add(time, messages.message(number))
        if count in wanted:
            yield latest


class _Table:
    """The fields of a topic, with a row for each of its distinct states. The first row gives their shapes."""

    def __init__(self, messages: _Messages, length: int) -> None:
        self._label, self._length = f"{messages.bag.label}, {messages.topic}", length
        self._arrays: dict[str, np.ndarray] = {}
        self._joints = messages.joints
        self._uneven: set[str] = set()
        self.columns: dict[str, tuple[str, ...]] = {}

    @property
    def is_text(self) -> bool:
        return all(it.dtype == object for it in self._arrays.values())

    def put(self, row: int, fields: dict[str, Any]) -> None:
        if not row:
            self._allocate(fields)
        if len(fields) > len(self._arrays):
            self._uneven |= fields.keys() - self._arrays.keys()
        for name, rows in self._arrays.items():
            try:
                value = in_column_order(name, fields[name], self.columns.get(name, ()))
                if rows.ndim > 1 and len(value) != rows.shape[1]:  # NumPy would repeat a single value
                    raise ValueError
                rows[row] = value
            except (KeyError, ValueError, OverflowError, StreamtrainError):
                self._uneven.add(name)

    def spread(self, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray | StreamtrainError]]:
        for name in [*self._arrays, *sorted(self._uneven - self._arrays.keys())]:
            if name in self._uneven:
                yield (
                    name,
                    StreamtrainError(
                        f"{self._label}: {name!r} is absent from some messages, or differs in size"
                    ),
                )
            else:
                own = self._arrays[name]
                own = own.astype(str) if own.dtype == object else own
                check_size(f"{self._label}: field {name!r}", own[:1].nbytes * len(rows))
                yield name, own[rows]

    def _allocate(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if isinstance(value, dict):
                is_joints = value.keys() <= self._joints.keys()
                self.columns[name] = tuple(it for it in (self._joints if is_joints else value) if it in value)
            first = np.asarray(in_column_order(name, value, self.columns.get(name, ())))
            check_size(f"{self._label}: field {name!r}", first.nbytes * self._length)
            dtype = object if isinstance(value, str) else first.dtype.newbyteorder("=")
            self._arrays[name] = np.zeros((self._length, *first.shape), dtype)
