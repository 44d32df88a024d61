"""Which files under a path count as data, and in what order."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from streamtrain.errors import StreamtrainError, listing
from streamtrain.storage.files import (
    Location,
    as_path,
    check_reachable,
    exists,
    is_folder,
    list_folder,
    list_with_links,
)
from streamtrain.storage.links import Links, is_loop, leads_to_link

CSV_SUFFIXES = (".csv", ".tsv")
HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf", ".he5")

_NUMBER = re.compile(r"([0-9]+)")
_STRAY = re.compile(
    r"^(\.|~\$|__MACOSX$|__pycache__$|lost\+found$)|\.(tmp|temp|part|partial|incomplete)(\.|$)", re.IGNORECASE
)
_SAMPLED_FOLDERS = 2000
_SAMPLED_PER_KIND = 8  # in each folder: files of one suffix, or folders whose names differ only by number
_SPLIT_FOLDERS = {
    "training": "train",
    **{name: name for name in ("train", "valid", "val", "validation", "test")},
}


def existing(path: Location) -> Path:
    """Make `path` absolute. If it does not exist, raise an error that suggests similar names."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise StreamtrainError(f"expected the path of a folder or a file, not {path!r}")
    check_reachable(path)
    whole = as_path(path)
    if ".." in whole.parts:
        whole = as_path(whole, resolve_links=True)
    if exists(whole):
        return whole
    if is_loop(whole):
        link = next(part for part in (*reversed(whole.parents), whole) if is_loop(part))
        raise StreamtrainError(f"{link} is a loop of symbolic links")
    if exists(whole, follow_links=False):
        target = as_path(whole, resolve_links=True)
        raise StreamtrainError(f"{whole} is a link to {target}, which does not exist")
    if (absent := _first_absent(whole)) is None:
        raise StreamtrainError(f"{whole} does not exist")
    try:
        siblings = in_order(name for name, _ in list_folder(absent.parent) if not _STRAY.search(name))
    except StreamtrainError as error:
        raise StreamtrainError(f"cannot reach {whole}: {error}") from None
    near = [str(absent.parent / name) for name in difflib.get_close_matches(absent.name, siblings)]
    if near:
        raise StreamtrainError(f"{whole} does not exist. Did you mean {' or '.join(near)}?")
    raise StreamtrainError(f"{whole} does not exist. {absent.parent} holds {listing(siblings) or 'nothing'}")


def _first_absent(path: Path) -> Path | None:
    """The part of `path` that is missing from a folder. Above a bucket or a repository, nothing is listed."""
    with suppress(StreamtrainError):
        for part in (path, *path.parents):
            if str(part.parent).endswith("://"):
                break
            check_reachable(part.parent)
            if exists(part.parent):
                return part
    return None


def in_order(names: Iterable[str]) -> list[str]:
    """Sort names with their numbers compared by value, so that 2 comes before 10."""

    def rank(name: str) -> tuple[list[str | int], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(name))], name

    return sorted(names, key=rank)


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def children(folder: Path) -> tuple[list[str], list[str]]:
    """The folders, in numeric order, and the files in one folder, without hidden or half-written ones."""
    entries = [entry for entry in list_folder(folder) if not _STRAY.search(entry[0])]
    return in_order(name for name, is_sub in entries if is_sub), [
        name for name, is_sub in entries if not is_sub
    ]


def walk(root: Path, quiet: bool = False) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield (`""` or `"sub/folder/"`, folders, files) like `os.walk`, without hidden or half-written ones.

    Folders come in numeric order and may be pruned in place; files come in any order. Links are
    followed, unless they form a loop or lead to something that is listed anyway. That gives a warning,
    unless the walk is `quiet`.
    """
    links, pending = Links(root, _STRAY.search), [""]
    while pending:
        prefix = pending.pop()
        folder = os.path.join(root, prefix, "")
        folders: list[str] = []
        files: list[str] = []
        linked = {}
        for name, is_subfolder, is_link in list_with_links(folder):
            if _STRAY.search(name):
                continue
            if is_link:
                linked[name] = is_subfolder
            elif not is_subfolder or links.enters(folder + name):
                (folders if is_subfolder else files).append(name)
        # Of `run` and `latest`, which leads to it, the first is kept.
        for name in sorted(in_order(linked), key=lambda name: linked[name] and leads_to_link(folder + name)):
            if links.follows(folder + name, linked[name]):
                (folders if linked[name] else files).append(name)
        folders = in_order(folders)
        yield prefix, folders, files
        pending.extend(f"{prefix}{name}/" for name in reversed(folders))
    if not quiet:
        links.warn_of_skipped()


def find_files(path: Path, suffixes: tuple[str, ...]) -> tuple[Path, list[str]]:
    """Return a root folder and the files with these suffixes, relative to it and in numeric order.

    If `path` is a file, it is the only result.
    """
    if not is_folder(path):
        return path.parent, [path.name]
    found = (prefix + name for prefix, _, files in walk(path) for name in files if suffix(name) in suffixes)
    return path, in_order(found)


def splits_by_folder(keys: Iterable[str]) -> dict[str, list[str]]:
    """The splits of a dataset that consists of a `train` folder and `valid`, `val` or `test`.

    The folders may be nested, as in `lift/train/`, or be files of many episodes, as in `train.npz/7`.
    """
    keys = list(keys)
    shared = os.path.commonprefix(keys).rfind("/") + 1  # noqa: RUF071 (cut back to a whole folder)
    splits: dict[str, list[str]] = {}
    for key in keys:
        stems = (os.path.splitext(part)[0] for part in key[shared:].lower().split("/")[:-1])
        split = next(filter(None, map(_SPLIT_FOLDERS.get, stems)), None)
        if split is None:
            return {}
        splits.setdefault(split, []).append(key)
    return splits if "train" in splits and len(splits) > 1 else {}


@dataclass(frozen=True)
class Survey:
    """A bounded sample of the files under a path. It is taken once, and passed to every format's `detect`."""

    path: Path
    files: tuple[Path, ...]

    @classmethod
    def of(cls, path: Path) -> "Survey":
        if not is_folder(path):
            return cls(path, (path,))
        found: list[Path] = []
        for prefix, folders, files in islice(walk(path, quiet=True), _SAMPLED_FOLDERS):
            folders[:] = _sampled(folders, (_NUMBER.sub("0", name) for name in folders))
            files.sort()
            found += (path / prefix / name for name in _sampled(files, map(suffix, files)))
        return cls(path, tuple(found))

    def ending(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if suffix(file.name) in suffixes]


def may_be_episodes(survey: Survey, logs: list[Path]) -> list[Path]:
    """Arrays or tables beside logs count as made from them, unless only the logs are numbered."""

    def numbered(files: list[Path]) -> list[Path]:
        return [it for it in files if _NUMBER.search(os.path.splitext(os.path.relpath(it, survey.path))[0])]

    others = survey.ending(*HDF5_SUFFIXES, ".npz", *CSV_SUFFIXES)
    return [] if numbered(others) else numbered(logs) if others else logs


def _sampled(names: list[str], kinds: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    kept = []
    for name, kind in zip(names, kinds, strict=True):
        seen[kind] += 1
        if seen[kind] <= _SAMPLED_PER_KIND:
            kept.append(name)
    return kept
