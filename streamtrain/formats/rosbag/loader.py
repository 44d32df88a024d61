"""ROS 1 and ROS 2 bags, one per episode."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from streamtrain import __version__
from streamtrain.data.columns import ArrayColumn, Column, LazyEpisode
from streamtrain.data.defaults import Defaults
from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.health.kinds import LATE_TOPIC, STALE
from streamtrain.data.health.problems import Problem
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata, as_rate
from streamtrain.data.sample import evenly_spaced
from streamtrain.errors import DataError, StreamtrainError, listing, printable
from streamtrain.formats.base import FileLoader, choice, switch
from streamtrain.formats.common.columns import Deferred, Repeated, broken
from streamtrain.formats.common.default_fields import no_action_note
from streamtrain.formats.common.folders import Survey, existing, may_be_episodes
from streamtrain.formats.common.timestamps import rate_in_episode
from streamtrain.formats.rosbag import topics as choices
from streamtrain.formats.rosbag.frames import BagFrames
from streamtrain.formats.rosbag.reader import MAGIC, Bag, Topic, read_definitions, storage_kind
from streamtrain.formats.rosbag.recordings import find_recordings
from streamtrain.formats.rosbag.steps import Alignment, Frames, Steps, aligned, filled
from streamtrain.storage.cache import DatasetCache
from streamtrain.storage.cache_home import cache_folder, digest
from streamtrain.storage.files import File, Location
from streamtrain.storage.lru import Lru
from streamtrain.storage.versions import stamp

_PROBED_BAGS = 3
_TIME = "timestamp"
_FEW = 0.15  # dropped steps for each that is kept
_LAYOUT = 2  # of the cached steps

_aligned = Lru(64 * 2**20)


class RosbagLoader(FileLoader):
    """ROS bags in any depth of folders. A key is the path of a ROS 2 bag's folder, or of a bag's first file.

    Args:
        topics: those to read, separated by commas. Default: all that carry steady measurements or commands.
        clock: a topic, each of whose messages makes one step. Default: the slowest camera or steady topic.
        rate: the steps per second of a regular grid, in place of a clock.
        time: `recorder` for when a message was received, or `header` for its stamp.
        on_change: the topics that are published only on a change, each as `TOPIC:VALUE` with its first value.
        definitions: a folder of .msg or .idl files, for types that the bags do not define.
        join_files: whether numbered files are the parts of one bag. `auto`: if no time lies between them.
    """

    format_name = "rosbag"
    _listing = "_bags"

    def __init__(
        self,
        path: Location,
        *,
        topics: str | Sequence[str] | None = None,
        clock: str | None = None,
        rate: float | str | None = None,
        time: str = "recorder",
        on_change: str | Sequence[str] = (),
        definitions: Location | None = None,
        join_files: bool | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        if rate is not None and clock is not None:
            raise StreamtrainError("the options clock and rate each say when the steps are. Give only one.")
        if rate is not None and not as_rate(rate):
            raise StreamtrainError(f"the option rate is a number of steps per second above 0, not {rate!r}")
        self._definitions = read_definitions(str(existing(definitions))) if definitions else ()
        self._root, self._bags = find_recordings(self.path, switch("join_files", join_files))
        if not self._bags:
            raise StreamtrainError(f"there are no .bag, .db3 or .mcap files in {self.path} or below it")
        probed = self._probed_topics()
        present = {name: it for own in reversed(probed) for name, it in own.items()}
        chosen = (
            choices.default_topics(probed)
            if topics is None
            else choices.named_topics("topics", topics, present)
        )
        if not chosen:
            raise StreamtrainError(
                f"no topic in {self.path} has steady measurements or commands. Choose with --format-options "
                f"topics=A,B from: {listing((f'{name} ({it.type})' for name, it in present.items()), 30)}. "
                + " ".join(choices.unknown_type(*it) for it in present.items() if not it[1].decode)
            )
        initial = choices.initial_values(on_change, present)
        if not (steady := [name for name in chosen if name not in initial]) and clock is None:
            raise StreamtrainError("every topic is in the option on_change, so give one as the clock")
        chosen = sorted({*chosen, *initial}) if topics is None else chosen
        if clock is not None:
            clock, *others = choices.named_topics("clock", clock, present)
            if others:
                raise StreamtrainError(f"the option clock takes one topic, not also {listing(others)}")
            chosen = sorted({*chosen, clock}) if topics is None else chosen
        elif rate is None:
            clock = choices.default_clock({name: present[name] for name in steady})
        time = choice("time", time, ("recorder", "header"))
        changing = tuple(it for it in initial.items() if it[0] in chosen)
        self._alignment = Alignment(tuple(chosen), clock, as_rate(rate), time, changing)
        self._learn_fields()
        self._find_instructions(list(self._bags))

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        return bool(may_be_episodes(survey, [it for it in survey.files if storage_kind(it.name) in MAGIC]))

    def list_episodes(self) -> list[str]:
        return list(self._bags)

    def load(self, key: str) -> Episode:
        files = self._files(key)
        steps = self._steps(files)
        columns: dict[str, Column] = {}
        for name, value in steps.values.items():
            if isinstance(value, StreamtrainError):
                columns[name] = broken(str(value))
            elif isinstance(value, Frames):
                columns[name] = BagFrames(partial(Bag.of, files, self._definitions), value)
            elif (own := steps.columns.get(name, ())) != self._columns.get(name, own):
                columns[name] = Deferred(partial(_reordered, name, own, self._columns[name]), value)
            else:
                columns[name] = ArrayColumn(value)
        for name, row in self._initial.items():  # for a bag in which the topic has no message
            columns.setdefault(name, Repeated(ArrayColumn(row), len(steps.times)))
        columns.setdefault(_TIME, ArrayColumn(steps.times))
        return LazyEpisode(self._with_instruction(key, columns))

    def default_fields(self, spec: Spec) -> Defaults:
        topics = self._topics()
        inputs, outputs = choices.default_roles(spec, {it: topics[it] for it in self._alignment.topics})
        notes = [self._alignment_note()]
        notes += (f"Left out: {choices.unknown_type(*it)}" for it in topics.items() if not it[1].decode)
        if not outputs:
            notes.append(no_action_note(name for name in inputs if not image_layout(name, spec[name])))
        return Defaults(inputs, outputs, notes=tuple(notes))

    def _learn_fields(self) -> None:
        """Take the order of the columns, and the fields of each `on_change` topic, from the first bags."""
        self._columns: dict[str, tuple[str, ...]] = {}
        self._initial: dict[str, np.ndarray] = {}
        initial = dict(self._alignment.on_change)
        for _, steps in self._readable(len(self._bags)):
            self._columns = steps.columns | self._columns
            for name, rows in steps.values.items():
                if (topic := self._topic_of(name) or "") in initial and isinstance(rows, np.ndarray):
                    self._initial.setdefault(name, filled(rows[0], initial[topic], 1))
            if initial.keys() <= set(map(self._topic_of, self._initial)):
                return

    def _stated_metadata(self, part: str) -> Metadata:
        rate = self._alignment.rate
        for _, steps in self._readable():
            rate = rate or rate_in_episode({_TIME: steps.times}, Metadata(units={_TIME: "s"}))
            break
        return Metadata(rate, self._columns, {_TIME: "s"})

    def _episode_problems(self, key: str) -> Iterator[Problem]:
        steps = self._steps(self._files(key))
        for topic, found in steps.staleness.items():
            if found.steps:
                message = (
                    f"{topic} is more than {found.limit:.2g} s old at {found.steps:,} of "
                    f"{len(steps.times):,} steps, from step {found.first} on, and up to {found.oldest:.3g} s"
                )
                field = next((it for it in steps.values if self._topic_of(it) == topic), None)
                yield Problem(key, STALE, field, message, step=found.first)
        if steps.dropped:
            message = f"the first {steps.dropped:,} step(s) are dropped, before {steps.slowest} has spoken"
            yield Problem(key, LATE_TOPIC, None, message, handled=steps.dropped <= _FEW * len(steps.times))

    def _topic_table(self) -> list[dict[str, Any]]:
        """The topics of the first bag, for `inspect`."""
        return [
            {"topic": name, "type": it.type, "messages": it.messages, "rate": it.rate}
            | {"read": name in self._alignment.topics, "known_type": bool(it.decode)}
            for name, it in self._topics().items()
        ]

    def _options_for(self, fields: Collection[str]) -> dict[str, str]:
        """The format options that give these fields, with the steps as they are now."""
        clock, rate = self._alignment.clock, self._alignment.rate
        used = {self._topic_of(name) for name in fields}
        options = {"topics": ",".join(it for it in self._alignment.topics if it in used)}
        return options | ({"clock": clock} if clock else {"rate": f"{rate:g}"})

    def _live_alignment(self, fields: Collection[str], order: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        """What `RosInputs` needs to make these fields from live messages, with their columns in `order`."""
        types, bags = self._topics(), [steps for _, steps in self._readable(_PROBED_BAGS)]
        topics: dict[str, Any] = {}
        for name in fields:
            if topic := self._topic_of(name):
                found = [it.staleness.get(topic) for it in bags]
                # A topic that falls silent in the demonstrations may do so on the robot too.
                limit = (
                    None if any(not it or it.steps for it in found) else max(it.limit for it in found if it)
                )
                topics.setdefault(topic, {"type": types[topic].type, "stale_after": limit, "fields": {}})
                topics[topic]["fields"][name] = list(order.get(name) or self._columns.get(name, ()))
                if name in self._initial:
                    topics[topic].setdefault("initial", {})[name] = self._initial[name][0].tolist()
        _, clock, rate, time, _ = self._alignment
        return {"clock": clock, "rate": rate, "time": time, "topics": topics}

    def _topic_of(self, field: str) -> str | None:
        return choices.topic_of(field, self._alignment.topics)

    def _alignment_note(self) -> str:
        _, clock, rate, time, _ = self._alignment
        when = f"A step is each message of {printable(clock)}" if clock else f"Steps are at {rate:g} Hz"
        whose = "the recorder's time" if time == "recorder" else "the header's time, where a message has one"
        return f"{when}, with the latest message of every topic up to then, by {whose}."

    def _files(self, key: str) -> tuple[File, ...]:
        if key not in self._bags:
            raise StreamtrainError(f"{self.path} has no bag {key!r}")
        return tuple(File.at(self._root / name) for name in self._bags[key])

    def _steps(self, files: tuple[File, ...]) -> Steps:
        """A bag is aligned once: other processes and later runs find the result in the cache."""
        key = files, self._alignment, self._definitions
        if steps := _aligned.get(key):
            return steps
        cache = _cache_of(str(self.path), str(cache_folder("")))
        name = f"{digest((_LAYOUT, __version__, [it.path for it in files], key[1:]))}.steps"
        if not (steps := cache.read(name)):
            stamps = {file.path: stamp(file.path) for file in files}
            steps = aligned(Bag.of(files, self._definitions), self._alignment, sum(it.size for it in files))
            cache.write(name, 0, lambda _: (stamps, steps))
        return _aligned.put(key, steps, min(steps.size, _aligned.capacity))

    def _readable(self, count: int = 1) -> Iterator[tuple[str, Steps]]:
        """The first bags that can be aligned. The others are reported when they are read."""
        for key in self._bags:
            with suppress(StreamtrainError):
                steps = self._steps(self._files(key))
                yield key, steps
                if not (count := count - 1):
                    return

    def _probed_topics(self) -> list[dict[str, Topic]]:
        found, errors, keys = [], [], list(self._bags)
        for key in dict.fromkeys([*evenly_spaced(keys, _PROBED_BAGS), *keys]):
            try:
                found.append(Bag.of(self._files(key), self._definitions).topics)
            except StreamtrainError as error:
                errors.append(error)
            if len(found) == _PROBED_BAGS:
                break
        if not found:
            raise errors[0]
        return found

    def _topics(self) -> dict[str, Topic]:
        return dict(
            sorted({name: it for own in reversed(self._probed_topics()) for name, it in own.items()}.items())
        )


@lru_cache(maxsize=16)
def _cache_of(path: str, home: str) -> DatasetCache:
    return DatasetCache([path])


def _reordered(field: str, own: Sequence[str], wanted: Sequence[str], rows: Any) -> Column:
    if set(own) != set(wanted):
        raise DataError(
            "column order",
            f"field {field!r} has the columns {listing(own)} here, but {listing(wanted)} in the first bag",
        )
    return ArrayColumn(rows[:, [own.index(name) for name in wanted]])
