"""Recording which files were read, so that a cache can tell when its entries are stale."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from streamtrain.storage.remote import describe, is_url

Stamp = tuple[int | str, ...] | None
Stamps = dict[str, Stamp]

_recording: ContextVar[Stamps | None] = ContextVar("recording", default=None)


def stamp(path: str) -> Stamp:
    """A value that changes whenever the file is modified, replaced or removed."""
    try:
        if is_url(path):
            return describe(path)
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def note_file(path: str | os.PathLike[str]) -> None:
    """Record a file's stamp; call this before reading it. Outside a `recording()` block it does nothing."""
    stamps = _recording.get()
    if stamps is not None and (name := os.fspath(path)) not in stamps:
        stamps[name] = stamp(name)


@contextmanager
def recording() -> Iterator[Stamps]:
    stamps: Stamps = {}
    token = _recording.set(stamps)
    try:
        yield stamps
    finally:
        _recording.reset(token)
