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
from streamtrain.storage.faults import retried
from streamtrain.storage.ownership import check_owned

_TEMPORARY_PREFIX = ".draft-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError while writing `path` into an error message for the user."""
    try:
        check_owned(path)
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise StreamtrainError(f"cannot write {path}: {cause}. What was written before is intact.") from error


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path with the same suffix. After the block, it is flushed and renamed to `path`.

    Without `durable` nothing is flushed, and the file survives a power cut only once the caller flushes it.
    """
    temporary = path.with_name(f"{_TEMPORARY_PREFIX}{os.getpid()}-{path.name}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            if durable:
                flush(temporary)
            temporary.replace(path)
            if durable:
                flush(path.parent)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, last: str) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path` after the block.

    An existing `path` may be a mount point, so the entries are moved into it, and the one named `last` last.
    """
    path = path.absolute()
    new_parents = [folder for folder in path.parents if not folder.exists()]
    parent = path if path.is_dir() else path.parent
    temporary = parent / f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}"
    with writing(path):
        try:
            _remove_abandoned(path)
            temporary.mkdir(parents=True)
            with locking(temporary, wait=True):
                yield temporary
                for entry in (*temporary.rglob("*"), temporary):
                    flush(entry)
                _move_in(temporary, path, last)
            flush(temporary.parent)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
            for folder in new_parents:
                with suppress(OSError):  # after a success it is not empty, and stays
                    folder.rmdir()


def _move_in(temporary: Path, path: Path, last: str) -> None:
    is_inside = temporary.parent == path
    with locking(path, wait=True) if is_inside else nullcontext():  # one rename needs no lock
        if (path / last).exists():
            raise StreamtrainError(f"another process has written {path} meanwhile, and that is left as it is")
        if is_inside:
            for entry in sorted(temporary.iterdir(), key=lambda entry: entry.name == last):
                entry.replace(path / entry.name)
        else:
            temporary.replace(path)


@contextmanager
def locking(path: Path, wait: bool, create: bool = True) -> Iterator[bool | None]:
    """Lock a file or a folder against other processes, until the block or this process ends.

    Yields True if the lock was taken, False if another process has it and `wait` is false, and None if the
    file system has no locks, as on some clusters.
    """
    with writing(path):
        descriptor = os.open(
            path, os.O_RDONLY if path.is_dir() or not create else os.O_RDWR | os.O_CREAT, 0o666
        )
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
    """Delete the temporary folders that killed processes left while writing the folder `path`."""
    for place in filter(Path.is_dir, (path, path.parent)):
        for temporary in place.glob(f"{_TEMPORARY_PREFIX}*"):
            if temporary.is_dir() and temporary.name.split("-", 2)[-1] == path.name:
                with locking(temporary, wait=False) as is_held:
                    if is_held:
                        shutil.rmtree(temporary, ignore_errors=True)


def is_temporary(path: Path) -> bool:
    return path.name.startswith(_TEMPORARY_PREFIX)


def remove_temporary_files(folder: Path) -> None:
    """Delete the temporary files that killed processes left. No other process may be writing to `folder`."""
    for temporary in list(folder.rglob(f"{_TEMPORARY_PREFIX}*")):
        if temporary.is_dir():
            shutil.rmtree(temporary)
        else:
            temporary.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@retried
def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as temporary:
        temporary.write_text(text, "utf-8", "surrogateescape", newline="")


@retried
def write_arrays(path: Path, arrays: Mapping[str, Any], durable: bool = True) -> None:
    """Write an npz file. `np.savez` rejects a field called `file`, and NumPy 2.0 leaves failed files open."""
    with atomic_file(path, durable) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
