"""The base class for formats whose files hold many numbered episodes."""

import os

from streamtrain.errors import StreamtrainError
from streamtrain.formats.base import FileLoader
from streamtrain.storage.files import File


class ShardsLoader(FileLoader):
    """A loader of multi-episode files. A key is `<N>` if there is one file, and `<file>/<N>` otherwise.

    A file whose count is None is listed under its own name. It is either one episode, or unreadable, and
    then it is reported or skipped like any other bad episode.
    """

    _root: str
    _counts: dict[str, int | None]  # the number of episodes, by the file's relative path

    def list_episodes(self) -> list[str]:
        keys: list[str] = []
        for name, count in self._counts.items():
            prefix = f"{name}/" if len(self._counts) > 1 else ""
            keys += [name] if count is None else (f"{prefix}{index}" for index in range(count))
        return keys

    def _file(self, name: str) -> File:
        return File.at(os.path.join(self._root, name))

    def _place(self, key: str) -> tuple[str, int | None]:
        """Split a key into the file's name and the episode's number in that file, if it has one."""
        if self._counts.get(key, 0) is None:
            return key, None
        name, _, number = key.rpartition("/")
        name = name or next(iter(self._counts))
        if not number.isdecimal() or int(number) >= (self._counts.get(name) or 0):
            raise StreamtrainError(f"{self.path} has no episode {key!r}")
        return name, int(number)
