"""Data at a URL, reached through fsspec. Formats do not call this module: `storage.files` does."""

import importlib
import os
import re
from pathlib import PurePosixPath
from typing import Any

from streamtrain.errors import StreamtrainError

_SCHEME = re.compile(r"([a-z][a-z0-9+]*)://")
_VERSION_KEYS = ("ETag", "etag", "mtime", "created")  # each file system reports its own


class Url(PurePosixPath):
    """A URL with the name operations of a path, such as `/` and `parent`. It does no I/O."""

    def __str__(self) -> str:
        url = re.sub(r"^([a-z0-9+]+):(/|$)", r"\1://", super().__str__())  # pathlib merges the slashes
        return re.sub(r"^file://", "file:///", url)


def is_url(location: str | os.PathLike[str]) -> bool:
    return _SCHEME.match(os.fspath(location)) is not None


def filesystem(url: str) -> Any:
    """The fsspec file system that serves `url`."""
    try:
        return importlib.import_module("fsspec").core.url_to_fs(url)[0]
    except (ImportError, ValueError) as error:
        raise StreamtrainError(
            f"cannot open {url} ({error}). A URL needs fsspec and its driver for that protocol."
        ) from None


def describe(url: str) -> tuple[str, int, str]:
    """The type (`file` or `directory`), size and version of what is at `url`. Raises OSError."""
    info = filesystem(url).info(url)
    return info["type"], info["size"], next((str(info[key]) for key in _VERSION_KEYS if key in info), "")
