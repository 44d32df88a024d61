"""Log files, whose first lines are written before their folder exists."""

import threading
from contextlib import suppress
from pathlib import Path

from streamtrain.errors import StreamtrainError
from streamtrain.storage.atomic import writing


class LogFile:
    """Lines wait in memory until `open`. A failure to write loses them, since a log must not end a run."""

    def __init__(self, header: str = "") -> None:
        self._header = header
        self._path: Path | None = None
        self._waiting: list[str] = []
        self._lock = threading.Lock()

    def open(self, path: Path) -> None:
        """Append to this file from now on."""
        self._path = path
        self.add("")

    def close(self) -> None:
        self._path = None

    def add(self, text: str) -> None:
        with self._lock:
            self._waiting.append(text)
            if path := self._path:
                text, self._waiting = "".join(self._waiting), []
                with suppress(StreamtrainError), writing(path), path.open("ab") as file:
                    file.write((self._header * (not file.tell()) + text).encode(errors="surrogateescape"))
