"""The folder in which streamtrain caches files on this machine, and the limit on its size."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from streamtrain.errors import StreamtrainError
from streamtrain.units import parse_bytes

LIMIT_VARIABLE = "STREAMTRAIN_CACHE_LIMIT"

_DEFAULT_LIMIT = "20GiB"
_DIGESTS = re.compile("[0-9a-f]{24}(-[0-9a-f]{24})?")


def cache_folder(name: str) -> Path:
    """A folder within streamtrain's cache on this machine. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "streamtrain")
    return Path(os.environ.get("STREAMTRAIN_CACHE_HOME") or default, name)


def digest(value: object) -> str:
    """A short hash of `repr(value)`, to name a file in the cache."""
    return hashlib.blake2b(repr(value).encode(errors="surrogateescape"), digest_size=12).hexdigest()


def size_limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise StreamtrainError(f"{LIMIT_VARIABLE} must be {error}, not {text!r}") from None


class StoredFile(NamedTuple):
    used: float  # the time at which it was last read or written
    size: int
    path: Path


def own_parts(folder: Path) -> list[Path]:
    """What streamtrain has put in a folder of the cache home. The user may keep other things there too."""
    with contextlib.suppress(OSError):
        return [folder / name for name in os.listdir(folder) if _DIGESTS.fullmatch(name)]
    return []


def stored_files(*parts: Path) -> Iterator[StoredFile]:
    """Every file at or under the paths, which other processes may be changing."""
    for part in parts:
        inner = (Path(parent, name) for parent, _, names in os.walk(part) for name in names)
        for path in inner if part.is_dir() and not part.is_symlink() else [part]:
            with contextlib.suppress(OSError):
                status = path.lstat()
                yield StoredFile(status.st_mtime, status.st_size, path)
