"""A loader process, and the page on which it says what it is working on.

It waits for a message from the parent, acts on it, and waits again:

    ("learn", job, data, count)   unpickle a function; `count` slot descriptors follow
    ("forget", job)               drop it
    ("run", job, argument)        call it, and reply (True, result) or (False, exception)

It ends when the parent closes the socket or dies.
"""

import contextlib
import fcntl
import os
import resource
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.stream import pickling
from streamtrain.stream.platform import is_tuned
from streamtrain.stream.slots import Slot

_PARENT_CHECK_SECONDS = 0.5


class Activity:
    """The episode in hand and when it was taken up. The parent can still read it after a crash."""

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
        """The key, or None when idle, and the seconds spent on it."""
        since, size = self._HEADER.unpack_from(self._page)
        text = bytes(self._page[self._HEADER.size : self._HEADER.size + size])
        return (text.decode(errors="surrogateescape"), time.monotonic() - since) if since else (None, 0.0)


_activity: Activity | None = None


def announce(key: str) -> None:
    """Say which episode is being read, so that a crash or a hang can be put down to it."""
    if _activity is not None:
        _activity.write(key)


class _NoTensorFlow:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in pickling.HEAVY_PACKAGES:
            raise ModuleNotFoundError(f"the loader imports {name}. {pickling.ADVICE}", name=name)


def main(socket: int, page: int, lifeline: int, parent: int) -> None:
    global _activity
    _follow(parent, lifeline)
    # A scheduler signals every process of a job. The parent needs its loaders until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    with contextlib.suppress(ValueError, OSError):  # a batch may hold one open file per episode
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    sys.meta_path.insert(0, _NoTensorFlow)
    for descriptor in (socket, page, lifeline):
        os.set_inheritable(descriptor, False)
    _activity = Activity(Slot(page))
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(socket), _activity)


def _serve(connection: Connection, activity: Activity) -> None:
    packed: dict[int, tuple[bytes, list[Slot]]] = {}
    functions: dict[int, Callable[[Any], Any]] = {}
    while True:
        verb, job, *rest = connection.recv()
        if verb == "learn":
            packed[job] = rest[0], [Slot(recv_handle(connection)) for _ in range(rest[1])]
        elif verb == "forget":
            packed.pop(job, None)
            functions.pop(job, None)
        else:
            reply: tuple[bool, Any]
            try:
                if job not in functions:
                    functions[job] = _unpacked(*packed[job])
                    del packed[job]
                reply = True, functions[job](rest[0])
            except StreamtrainError as error:
                reply = False, error
            except Exception:
                reply = False, RuntimeError(f"a loader process failed:\n{traceback.format_exc()}")
            activity.write(None)
            connection.send(reply)


def _unpacked(data: bytes, slots: list[Slot]) -> Any:
    try:
        return pickling.unpack(data, slots)
    except Exception as error:
        raise StreamtrainError(
            f"a loader process could not rebuild the loader: {error}\n\n{traceback.format_exc()}"
        ) from None


def _follow(parent: int, lifeline: int) -> None:
    """Die with the parent, together with any programs that a load has started.

    `lifeline` is a pipe that only the parent could write to. Linux can be told to kill the process group
    when it closes, which works even if a load is stuck while it holds the interpreter's lock.
    """
    if is_tuned():
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        os.killpg(os.getpgrp(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
