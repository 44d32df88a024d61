"""Reads the messages of a bag's files through the rosbags library."""

import heapq
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

from streamtrain.data.ros_messages import NANOSECONDS
from streamtrain.errors import StreamtrainError, printable, require, shell_word
from streamtrain.formats.common.folders import find_files, suffix
from streamtrain.formats.common.spill import temporary_name
from streamtrain.storage.faults import is_from_the_system
from streamtrain.storage.files import File, as_path, read_bytes, unreadable
from streamtrain.storage.lru import Lru
from streamtrain.storage.text import decode

MAGIC = {".bag": b"#ROSBAG", ".mcap": b"\x89MCAP", ".db3": b"SQLite format 3"}
COMPRESSED = ".zstd"  # after the suffix of a file that ROS 2 has compressed whole

_ZSTD_START = b"\x28\xb5\x2f\xfd"  # no message in CDR starts so
_REPAIRS = {".bag": "rosbag reindex {0}", ".mcap": "mcap recover {0} -o recovered.mcap"}
_IDL_SEPARATOR = re.compile(r"(?m)^={80}\nIDL: .*\n")

Definitions = tuple[tuple[str, str, str], ...]  # each with its type's name, `MSG` or `IDL`, and its text

_open = Lru(4)


class Topic(NamedTuple):
    type: str
    messages: int
    rate: float  # its messages over the bag's duration
    is_latched: bool  # a message holds until the next, however late that comes
    decode: Callable[[bytes], Any] | None  # None if the type is unknown


class Bag:
    """The open files of one recording."""

    def __init__(self, files: Sequence[File], definitions: Definitions) -> None:
        self.label = files[0].path
        self._readers = {file: _opened(file) for file in files}
        self._lock = threading.RLock()  # a reader has one position in its file
        filled = [it for it in self._readers.values() if it.message_count]
        self.start = min((it.start_time for it in filled), default=0)
        self.end = max((it.end_time for it in filled), default=0)
        self.topics: dict[str, Topic] = {}
        for file, reader in self._readers.items():
            for connection in reader.connections:
                self._add_topic(connection, storage_kind(file.path) == ".bag", definitions)
        self.topics = dict(sorted(self.topics.items()))

    @classmethod
    def of(cls, files: tuple[File, ...], definitions: Definitions = ()) -> "Bag":
        key = files, definitions, os.getpid()  # a forked child would share the position with its parent
        return _open.get(key) or _open.put(key, cls(files, definitions))

    @contextmanager
    def messages(
        self, topics: Collection[str], start: int | None = None, stop: int | None = None
    ) -> Iterator[Iterator[tuple[str, int, bytes]]]:
        """The topic, the recorder's time and the bytes of each message, in the order of that time."""
        with self._lock:
            streams = [_stream(*it, topics, start, stop) for it in self._readers.items()]
            yield heapq.merge(*streams, key=lambda message: message[1])

    def decoded(self, topic: str, data: bytes) -> Any:
        own = self.topics[topic]
        try:
            return own.decode and own.decode(data)
        except Exception as error:  # damaged bytes can raise nearly anything
            raise StreamtrainError(
                f"{self.label}: a message of {topic} is damaged, or is no {own.type} as defined ({error})"
            ) from None

    def _add_topic(self, connection: Any, is_ros1: bool, definitions: Definitions) -> None:
        name, details = _topic_name(connection), connection.ext
        known = self.topics.get(name)
        count = connection.msgcount + (known.messages if known else 0)
        if is_ros1:
            is_latched = bool(details.latching)
        else:
            is_latched = any(it.durability.name == "TRANSIENT_LOCAL" for it in details.offered_qos_profiles)
        stored = connection.msgdef
        own = ((connection.msgtype, stored.format.name, stored.data),) * bool(stored.data.strip())
        decoder = _decoder(connection.msgtype, own, is_ros1) if own else None
        decoder = decoder or _decoder(connection.msgtype, definitions, is_ros1, with_standard=True)
        kind = printable(connection.msgtype)
        if known and known.type != kind:
            kind, decoder = f"{known.type} and {kind}", None
        elif not is_ros1 and details.serialization_format != "cdr":
            decoder = None
        rate = count * NANOSECONDS / max(self.end - self.start, 1)
        self.topics[name] = Topic(kind, count, rate, is_latched, decoder)


def storage_kind(name: str) -> str:
    """The suffix of a bag's file, also if the file is compressed."""
    return suffix(name.lower().removesuffix(COMPRESSED))


def read_definitions(path: str) -> Definitions:
    """The user's .msg and .idl files, each as `PACKAGE/msg/NAME.msg`, at or under `path`."""
    root, names = find_files(as_path(path), (".msg", ".idl"))
    found = []
    for file in (root / name for name in names):
        package = file.parent.parent if file.parent.name == "msg" else file.parent
        try:
            text = decode(read_bytes(file)).removeprefix("\ufeff").replace("\r\n", "\n")
            found.append((f"{package.name}/msg/{file.stem}", suffix(file.name)[1:].upper(), text))
            _parsed(*found[-1])
        except StreamtrainError:
            raise
        except Exception as error:
            raise StreamtrainError(f"{file} is not a message definition: {str(error)[:200]}") from None
    if not found:
        raise StreamtrainError(f"the option definitions: there are no .msg or .idl files in {path}")
    return tuple(found)


def _library(module: str) -> Any:
    return require(module if "." in module else f"rosbags.{module}", "ros", "a ROS bag")


def _topic_name(connection: Any) -> str:
    return "/" + connection.topic.strip("/")


def _opened(file: File) -> Any:
    kind = storage_kind(file.path)
    reader_class = _library("rosbag1" if kind == ".bag" else "rosbag2").Reader
    unpack = _library("backports.zstd").open if suffix(file.path) == COMPRESSED else None
    # The library goes by the exact suffix, and SQLite takes a ? or a # in the path for a part of a URL.
    with _reading(file), temporary_name(file, f"bag{kind}", unpack) as path:
        (reader := reader_class(path)).open()
    return reader


def _stream(
    file: File, reader: Any, topics: Collection[str], start: int | None, stop: int | None
) -> Iterator[tuple[str, int, bytes]]:
    names = {it.id: name for it in reader.connections if (name := _topic_name(it)) in topics}
    if names and (start is None or start < reader.end_time) and (stop is None or reader.start_time < stop):
        with _reading(file):
            chosen = [it for it in reader.connections if it.id in names]
            for connection, time, data in reader.messages(chosen, start, stop):
                yield names[connection.id], time, data


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can raise nearly anything
        if isinstance(error, StreamtrainError) or is_from_the_system(error):
            raise
        kind = suffix(file.path)
        failure = unreadable(file.path, "a ROS bag", error, MAGIC.get(kind, _ZSTD_START))
        if kind in _REPAIRS and "truncated" in str(failure):
            repair = _REPAIRS[kind].format(shell_word(file.path))
            failure = StreamtrainError(f"{failure}. If the recorder was cut off, repair it with: {repair}")
        raise failure from None


def _parsed(name: str, language: str, text: str) -> Mapping[str, Any]:
    typesys = _library("typesys")
    if language == "MSG":
        return typesys.get_types_from_msg(text, name)
    parts = filter(str.strip, _IDL_SEPARATOR.split(text))
    return {name: fields for part in parts for name, fields in typesys.get_types_from_idl(part).items()}


@lru_cache(maxsize=256)
def _decoder(
    name: str, definitions: Definitions, is_ros1: bool, with_standard: bool = False
) -> Callable[[bytes], Any] | None:
    """None unless the type, and every type within it, has a definition that can be parsed."""
    typesys = _library("typesys")
    # Later releases of ROS 2 than Humble store the definitions in the bag.
    standard = typesys.Stores.ROS1_NOETIC if is_ros1 else typesys.Stores.ROS2_HUMBLE
    store = typesys.get_typestore(standard if with_standard else typesys.Stores.EMPTY)
    try:
        types = {name: fields for it in definitions for name, fields in _parsed(*it).items()}
        if new := {name: fields for name, fields in types.items() if name not in store.fielddefs}:
            store.register(new)
        store.get_msgdef(name)
    except (typesys.TypesysError, KeyError, SyntaxError, RecursionError):
        return None
    return partial(store.deserialize_ros1, typename=name) if is_ros1 else partial(_from_cdr, store, name)


def _from_cdr(store: Any, name: str, data: bytes) -> Any:
    if data.startswith(_ZSTD_START):  # the recorder has compressed each message
        data = _library("backports.zstd").decompress(data)
    return store.deserialize_cdr(data, name)
