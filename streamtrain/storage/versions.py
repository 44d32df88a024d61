"""Recording which files were read, so that a cache can tell when its entries are stale."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from streamtrain.storage.remote import describe, entries, is_url

Stamp = tuple[int | str, ...] | None
Stamps = dict[str, Stamp]

LISTING = "/*"  # after a folder's path, in place of a file's

_recording: ContextVar[Stamps | None] = ContextVar("recording", default=None)


def stamp(path: str) -> Stamp:
    """A value that changes whenever the file is modified, replaced or removed; see also `note_listing`."""
    try:
        if path.endswith(LISTING):
            return (zlib.crc32(repr(sorted(_file_names(path.removesuffix(LISTING)))).encode()),)
        if is_url(path):
            return describe(path)
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def shows_changes(found: Stamp) -> bool:
    """False for a remote file whose server gives nothing but its size."""
    return not found or found[-1] != ""


def _file_names(folder: str) -> list[str]:
    if is_url(folder):
        return [name for name, it in entries(folder).items() if it.kind != "directory"]
    with os.scandir(folder) as found:
        return [it.name for it in found if not it.is_dir(follow_symlinks=False)]


def note_file(path: str | os.PathLike[str]) -> None:
    """Record a file's stamp; call this before reading it. Outside a `recording()` block it does nothing."""
    stamps = _recording.get()
    if stamps is not None and (name := os.fspath(path)) not in stamps:
        stamps[name] = stamp(name)


def note_listing(folder: str | os.PathLike[str]) -> None:
    """Record which files a folder has. Its own stamp would also change with each new run folder in it."""
    note_file(os.fspath(folder) + LISTING)


def note_stamps(stamps: Stamps) -> None:
    """Record files that were read earlier, for a result that is being reused."""
    if (outer := _recording.get()) is not None:
        for name, saved in stamps.items():
            outer.setdefault(name, saved)


@contextmanager
def recording() -> Iterator[Stamps]:
    stamps: Stamps = {}
    token = _recording.set(stamps)
    try:
        yield stamps
    finally:
        _recording.reset(token)
        note_stamps(stamps)
