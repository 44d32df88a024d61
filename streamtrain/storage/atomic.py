"""Writing files so that a crash or a full disk never leaves half of one."""

import fcntl
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError

_DRAFT_PREFIX = ".draft-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write `path` as something that the user can mend."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise StreamtrainError(f"cannot write {path}: {cause}. What was written before is intact.") from error


@contextmanager
def publishing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a draft path with the same suffix. After the block it is flushed and renamed to `path`.

    Unless `durable`, it is left to the caller to `flush` it before relying on it after a power cut.
    """
    draft = path.with_name(f"{_DRAFT_PREFIX}{os.getpid()}-{path.name}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            if durable:
                flush(draft)
            draft.replace(path)
            if durable:
                flush(path.parent)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def publishing_folder(path: Path, last: str) -> Iterator[Path]:
    """As `publishing`. A folder that exists stays, since it may be mounted, and `last` enters it last."""
    path = path.absolute()
    made = [place for place in path.parents if not place.exists()]
    draft = (path if path.is_dir() else path.parent) / f"{_DRAFT_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}"
    with writing(path):
        try:
            _remove_abandoned(path)
            draft.mkdir(parents=True)
            with locking(draft, wait=True):
                yield draft
                for entry in (*draft.rglob("*"), draft):
                    flush(entry)
                _move_in(draft, path, last)
            flush(draft.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            for place in made:
                with suppress(OSError):  # it holds the published folder
                    place.rmdir()


def _move_in(draft: Path, path: Path, last: str) -> None:
    is_inside = draft.parent == path
    with locking(path, wait=True) if is_inside else nullcontext():  # one rename needs no lock
        if (path / last).exists():
            raise StreamtrainError(f"another process has written {path} meanwhile, and that is left as it is")
        if is_inside:
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == last):
                entry.replace(path / entry.name)
        else:
            draft.replace(path)


@contextmanager
def locking(path: Path, wait: bool) -> Iterator[bool | None]:
    """Hold a file or a folder against other processes, until the block or this process ends.

    Yields True if it is held; False if another has it and this is not to `wait`; and None if the file system
    has no locks, as on some clusters.
    """
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        is_held: bool | None = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            is_held = False if isinstance(error, BlockingIOError) else None
        yield is_held
    finally:
        os.close(descriptor)


def _remove_abandoned(path: Path) -> None:
    """The drafts of the folder `path` whose writers were killed."""
    for place in filter(Path.is_dir, (path, path.parent)):
        for draft in place.glob(f"{_DRAFT_PREFIX}*"):
            if draft.is_dir() and draft.name.split("-", 2)[-1] == path.name:
                with locking(draft, wait=False) as is_held:
                    if is_held:
                        shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Those that a killed process left. Only for a folder that nobody else is writing to."""
    for draft in list(folder.rglob(f"{_DRAFT_PREFIX}*")):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish_text(path: Path, text: str) -> None:
    with publishing(path) as draft:
        draft.write_text(text, "utf-8", "surrogateescape", newline="")


def publish_arrays(path: Path, arrays: Mapping[str, Any], durable: bool = True) -> None:
    """As an npz. `np.savez` refuses a field called `file`, and in NumPy 2.0 leaves a failed file open."""
    with publishing(path, durable) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
