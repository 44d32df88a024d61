"""Links between files: which symbolic ones a walk follows, and where a stored reference leads."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from streamtrain.errors import listing, warn
from streamtrain.storage.files import File, exists


class Links:
    """The links met in one walk under `root`. `is_hidden` says which names the walk leaves out."""

    def __init__(self, root: Path, is_hidden: Callable[[str], object]) -> None:
        self._root = root
        self._is_hidden = is_hidden
        self._followed: set[Path] = set()  # the real paths of the linked folders
        self._repeats: list[str] = []
        self._loops: list[str] = []

    def follows(self, link: str, is_folder: bool) -> bool:
        if not is_folder and _suffix(os.readlink(link)) != _suffix(link):
            return True  # the target does not count as the same kind of file, like Hugging Face's blobs
        if is_loop(link):
            self._loops.append(link)
            return True  # if it is named like an episode, reading it gives an error
        target, root = _real(link), _real(self._root)
        if is_folder and _real(os.path.dirname(link)).is_relative_to(target):
            self._loops.append(link)
            return False
        # Files elsewhere may be shared on purpose, as in a store that keeps equal files once.
        walked = (
            it for it in (target, *target.parents) if it == root or (is_folder and it in self._followed)
        )
        if os.path.exists(link) and any(self._is_listed(target, folder) for folder in walked):
            self._repeats.append(link)
            return False
        if is_folder:
            self._followed.add(target)
        return True

    def enters(self, folder: str) -> bool:
        """Whether to walk an ordinary folder, which an earlier link may have led to."""
        return not self._followed or _real(folder) not in self._followed

    def warn_of_skipped(self) -> None:
        if self._repeats:
            warn(f"left out links to what is listed under another name: {listing(self._repeats, 5)}")
        if self._loops:
            warn(f"not followed, since these symbolic links form a loop: {listing(self._loops, 5)}")

    def _is_listed(self, target: Path, folder: Path) -> bool:
        return not any(map(self._is_hidden, target.relative_to(folder).parts))


def referenced_file(file: File, stated: str, variable: str) -> File:
    """Look for a file that `file` names, as HDF5 does: as stated, under `$variable`, beside it, and here."""
    folder = os.path.dirname(file.path)
    prefixes = filter(None, os.environ.get(variable, "").replace("${ORIGIN}", folder).split(os.pathsep))
    name = os.path.basename(stated) if os.path.isabs(stated) else stated
    folders = [*prefixes, folder, "", os.path.dirname(os.path.realpath(file.path))]
    places = [os.path.join(folder, stated), *(os.path.join(it, name) for it in folders)]
    return File.at(next(filter(exists, places), places[0]))


def is_loop(path: str | Path) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def leads_to_link(link: str) -> bool:
    return os.path.islink(os.path.join(os.path.dirname(link), os.readlink(link)))


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()
