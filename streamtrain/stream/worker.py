"""The main loop of a loader process. It handles the parent's messages until the socket closes:

("register", number, data, count)   keep a pickled function; `count` slot descriptors follow
("drop", number)                    forget that function
("call", number, argument, traced)  call it, and reply (True, result, loads) or (False, exception, loads)
"""

import contextlib
import fcntl
import os
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from itertools import pairwise
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

from streamtrain.errors import StreamtrainError, show_warnings_plainly
from streamtrain.storage.faults import allow_open_files, naming_the_open_files_limit
from streamtrain.stream import pickling
from streamtrain.stream.platform import use_linux_calls
from streamtrain.stream.slots import Slot

_PARENT_CHECK_SECONDS = 0.5
_OPEN_FILES = 10_240  # a batch may hold one for each episode


class Activity:
    """The episode that a process is reading, and since when, in shared memory that outlasts a crash."""

    _HEADER = struct.Struct("dI")
    _BYTES = 1 << 14

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._page = slot.view(self._BYTES).data

    def write(self, key: str | None) -> None:
        text = b"" if key is None else key.encode(errors="surrogateescape")[: self._BYTES - self._HEADER.size]
        self._page[self._HEADER.size : self._HEADER.size + len(text)] = text
        self._HEADER.pack_into(self._page, 0, 0.0 if key is None else time.monotonic(), len(text))

    def read(self) -> tuple[str | None, float]:
        """Return the episode's key, or None when idle, and the seconds spent on it."""
        since, size = self._HEADER.unpack_from(self._page)
        text = bytes(self._page[self._HEADER.size : self._HEADER.size + size])
        return (text.decode(errors="surrogateescape"), time.monotonic() - since) if since else (None, 0.0)


class Load(NamedTuple):
    process: int
    key: str
    time: float  # since 1970
    seconds: float


_activity: Activity | None = None
_announced: list[tuple[str, float]] | None = None  # during a traced call


def announce(key: str) -> None:
    """Tell the parent which episode is being read, so that it can name the cause of a crash or a hang."""
    if _activity is not None:
        _activity.write(key)
    if _announced is not None and (not _announced or _announced[-1][0] != key):
        _announced.append((key, time.time()))


@contextlib.contextmanager
def tracing(enabled: bool) -> Iterator[list[Load]]:
    """Yield a list, which after the block holds the episodes that were announced in it."""
    global _announced
    loads: list[Load] = []
    _announced = [] if enabled else None
    try:
        yield loads
    finally:
        marks, _announced = [*(_announced or ()), ("", time.time())], None
        loads += (Load(os.getpid(), key, began, end - began) for (key, began), (_, end) in pairwise(marks))


class _TensorFlowImportBlocker:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in pickling.TENSORFLOW_PACKAGES:
            raise ModuleNotFoundError(f"the loader imports {name}. {pickling.ADVICE}", name=name)


def main(socket: int, page: int, parent_pipe: int, parent: int) -> None:
    global _activity
    _exit_with_parent(parent, parent_pipe)
    # A job scheduler signals every process, but the parent needs its loaders until it has saved the run.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    allow_open_files(_OPEN_FILES)
    show_warnings_plainly()
    sys.meta_path.insert(0, _TensorFlowImportBlocker)
    for descriptor in (socket, page, parent_pipe):
        os.set_inheritable(descriptor, False)
    _activity = Activity(Slot(page))
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(socket), _activity)


def _serve(connection: Connection, activity: Activity) -> None:
    packed: dict[int, tuple[bytes, list[Slot]]] = {}
    functions: dict[int, Callable[[Any], Any]] = {}
    while True:
        verb, number, *rest = connection.recv()
        if verb == "register":
            packed[number] = rest[0], [Slot(recv_handle(connection)) for _ in range(rest[1])]
        elif verb == "drop":
            packed.pop(number, None)
            functions.pop(number, None)
        else:
            reply: tuple[bool, Any]
            try:
                with tracing(rest[1]) as loads, naming_the_open_files_limit():
                    if number not in functions:
                        functions[number] = _unpickle(*packed[number])
                        del packed[number]
                    reply = True, functions[number](rest[0])
            except StreamtrainError as error:
                reply = False, error
            except Exception:
                reply = False, RuntimeError(f"a loader process failed:\n{traceback.format_exc()}")
            activity.write(None)
            connection.send((*reply, loads))


def _unpickle(data: bytes, slots: list[Slot]) -> Any:
    try:
        return pickling.unpack(data, slots)
    except Exception as error:
        raise StreamtrainError(
            f"a loader process could not rebuild the loader: {error}\n\n{traceback.format_exc()}"
        ) from None


def _exit_with_parent(parent: int, parent_pipe: int) -> None:
    """Kill this process, and any programs that a load has started, when the parent dies.

    Only the parent holds the other end of `parent_pipe`. Linux can kill the process group when that end
    closes, which works even if a load is stuck while holding the GIL. A thread also polls, for other systems.
    """
    if use_linux_calls():
        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        os.killpg(os.getpgrp(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
