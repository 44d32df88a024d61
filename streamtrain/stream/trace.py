"""The trace of a pool: which process read which episode, when, and how far the loaders were ahead."""

import threading
import weakref
from concurrent.futures import Future
from typing import Any

from streamtrain.storage.logs import LogFile
from streamtrain.storage.tables import csv_text
from streamtrain.stream.worker import Load

_COLUMNS = ("time", "process", "episode", "seconds", "queue_depth")


class LoaderTrace:
    """`queue_depth` counts the finished calls, such as batches, that the consumer has yet to take."""

    def __init__(self) -> None:
        self.file = LogFile(csv_text(_COLUMNS, ()))
        self._untaken: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._lock = threading.Lock()

    def note_finished(self, future: "Future[Any]", loads: list[Load]) -> None:
        with self._lock:
            depth = len(self._untaken)
            self._untaken.add(future)
        rows = ((f"{it.time:.4f}", it.process, it.key, f"{it.seconds:.6f}", depth) for it in loads)
        self.file.add(csv_text(_COLUMNS, (dict(zip(_COLUMNS, it, strict=True)) for it in rows), header=False))

    def note_taken(self, future: "Future[Any]") -> None:
        with self._lock:
            self._untaken.discard(future)
