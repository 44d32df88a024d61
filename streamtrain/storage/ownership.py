"""Notices that a folder in use has been deleted or moved, so that nothing is written to its successor.

A lock cannot show that, since it stays with the old folder. So the owner keeps a marker file in it.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamtrain.errors import StreamtrainError

_PREFIX = ".owner-"

_markers: list[Path] = []


class LostFolderError(StreamtrainError):
    """The folder that this process was writing to is no longer there, or belongs to another."""


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Take the folder from any earlier owner. On a file system without locks, that one may still run."""
    for earlier in folder.glob(f"{_PREFIX}*"):
        earlier.unlink(missing_ok=True)
    marker = folder.absolute() / f"{_PREFIX}{uuid.uuid4().hex}"
    marker.touch()
    _markers.append(marker)
    try:
        yield
    finally:
        _markers.remove(marker)
        with suppress(OSError):
            marker.unlink()


def check_owned(path: Path) -> None:
    """Raise if `path` is in a folder that this process has owned and lost."""
    for marker in list(_markers):
        if path.absolute().is_relative_to(marker.parent) and _is_gone(marker):
            raise LostFolderError(
                f"the folder {marker.parent} was deleted, moved or taken by another run. "
                "This run has stopped, and writes nothing more there."
            )


def _is_gone(marker: Path) -> bool:
    try:
        marker.stat()
    except OSError as error:  # other errors are the disk's, and a write will report them
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
