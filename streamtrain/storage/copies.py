"""A copy of a folder's files, in another folder or at a URL. Each file appears whole or not at all."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.storage import remote
from streamtrain.storage.atomic import atomic_file, remove_temporary_files, writing

_PATIENCE_SECONDS = 10.0  # training waits for an upload, and the next checkpoint tries again
_WHOLE_BYTES = 32 << 20  # a smaller file is read at once, since it may be a log that is still growing


def files_in(folder: Path) -> set[str]:
    """The relative path of each file that is not hidden."""
    with writing(folder):
        return {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()}


class FolderCopy:
    def __init__(self, place: Path) -> None:
        self.place = place

    def names(self) -> set[str]:
        return files_in(self.place)

    def read(self, name: str) -> bytes:
        return (self.place / name).read_bytes()

    def store(self, name: str, source: Path) -> None:
        _copy_changed(source, self.place / name)

    def fetch(self, name: str, target: Path) -> None:
        _copy_changed(self.place / name, target)

    def remove(self, name: str) -> None:
        with writing(self.place / name):
            (self.place / name).unlink()

    def tidy(self) -> None:
        with writing(self.place):
            remove_temporary_files(self.place)


class RemoteCopy:
    def __init__(self, url: str) -> None:
        self.place = remote.checked_url(url).rstrip("/")
        self._stored: dict[str, tuple[int, int]] = {}  # the stamp of each file that this process has sent

    def names(self) -> set[str]:
        def listed(system: Any, url: str) -> list[str]:
            start = len(system._strip_protocol(url).rstrip("/")) + 1
            return [path[start:] for path in system.find(url)]

        with contextlib.suppress(FileNotFoundError):
            found = remote.request(self.place, lambda system: listed(system, self.place), _PATIENCE_SECONDS)
            # Without hidden files, folder markers, and names that would lead out of a folder.
            return {name for name in found if all(part and part[0] != "." for part in name.split("/"))}
        return set()

    def check_writable(self) -> None:
        self._call(".probe", lambda system, url: system.pipe_file(url, b""))
        self.remove(".probe")

    def read(self, name: str) -> bytes:
        return self._call(name, lambda system, url: system.cat_file(url))

    def store(self, name: str, source: Path) -> None:
        with writing(source):
            found = _stamp(source)
        if found != self._stored.get(name):
            if found[0] <= _WHOLE_BYTES:
                self._call(name, lambda system, url: system.pipe_file(url, source.read_bytes()))
            else:
                self._call(name, lambda system, url: system.put_file(str(source), url))
            self._stored[name] = found

    def fetch(self, name: str, target: Path) -> None:
        with atomic_file(target) as temporary:
            self._call(name, lambda system, url: system.get_file(url, str(temporary)), None)

    def remove(self, name: str) -> None:
        self._call(name, lambda system, url: system.rm_file(url))
        self._stored.pop(name, None)

    def tidy(self) -> None:
        """An upload that was cut off leaves no file."""

    def _call(
        self, name: str, call: Callable[[Any, str], Any], patience: float | None = _PATIENCE_SECONDS
    ) -> Any:
        url = f"{self.place}/{name}"
        try:
            return remote.request(url, lambda system: call(system, url), patience)
        except FileNotFoundError:
            raise StreamtrainError(f"{url} is missing, or its bucket does not exist") from None


def _copy_changed(source: Path, target: Path) -> None:
    with writing(target):
        if not target.exists() or _stamp(source) != _stamp(target):
            with atomic_file(target) as temporary:
                shutil.copy2(source, temporary)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
