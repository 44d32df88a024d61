"""Columns of a table whose cells name image files, and finding those files under the dataset's folder."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.limits import check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.columns import Deferred
from streamtrain.formats.filetypes.images import EncodedRows
from streamtrain.storage.faults import is_from_the_system
from streamtrain.storage.files import File, as_path, list_folder, read_bytes
from streamtrain.storage.lru import Lru
from streamtrain.storage.versions import Stamp, stamp

ELSEWHERE = "If the images are elsewhere, give their folder with --format-options images=PATH."

_IMAGE_NAME = re.compile(r".+\.(jpe?g|png)", re.IGNORECASE)
_PROBED_CELLS = 32

Parts = tuple[str, ...]

_listings = Lru(200_000)  # weighed in names


class _Match(NamedTuple):
    folder: Path
    depth: int  # how many of the stated folders agree with it


def names_images(column: object) -> bool:
    if not isinstance(column, np.ndarray) or column.dtype.kind != "U" or column.ndim != 1:
        return False
    cells = column[column != ""][:_PROBED_CELLS].tolist()
    return 2 * sum(bool(_IMAGE_NAME.fullmatch(cell.strip())) for cell in cells) > len(cells)


class ImageFinder:
    """Finds the files that one table names. The longest end of a stated path that exists here counts.

    Args:
        root: the dataset's folder.
        other: a folder that the user has given. Nothing is read outside these two.
    """

    def __init__(self, table: Path, root: Path, other: Path | None) -> None:
        self._table = table
        self._stamps: dict[Path, Stamp] = {}
        self._roots = [root, *filter(None, [other])]
        above = [it for it in table.parents if it.is_relative_to(root)]
        self._bases = [*filter(None, [other]), *above]
        # In a download cache, each file is a link into one folder.
        real = [as_path(it, resolve_links=True) for it in (table, *self._roots)]
        self._allowed = [real[0].parent, *real[1:]]

    def columns(self, table: Mapping[str, np.ndarray]) -> dict[str, Column]:
        """The frames of each column of names. One with no image at all is left out."""
        cells = {field: list(map(_split, column.tolist())) for field, column in table.items()}
        names: dict[Parts, set[str]] = {}
        for parts, name in (cell for own in cells.values() for cell in own):
            names.setdefault(parts, set()).add(name.casefold())
        matches = _unambiguous({it: match for it in names if (match := self._match(it, names[it]))}, names)
        listed = {parts: self._listing(match.folder) for parts, match in matches.items()}
        found: dict[str, Column] = {}
        for field, own in cells.items():
            paths, missing = table[field].tolist(), []
            for row, (parts, name) in enumerate(own):
                present = listed.get(parts, {})
                if real := present.get(name) or present.get(name.casefold()):
                    paths[row] = f"{matches[parts].folder}/{real}"
                else:
                    missing.append(row)
            if len(missing) < len(paths):
                found[field] = Deferred(_ImageFiles, _Files(self, field, paths, frozenset(missing)))
        return found

    def read(self, path: str) -> bytes:
        if not any(as_path(path, resolve_links=True).is_relative_to(it) for it in self._allowed):
            raise StreamtrainError(f"{path} leads out of the dataset's folder. {ELSEWHERE}")
        check_size(path, File.at(path).size)
        return read_bytes(path)

    def missing(self, field: str, row: int, cell: str, count: int) -> StreamtrainError:
        problem = f"the image {cell} is missing" if cell.strip() else "it names no image"
        more = f", as in {count - 1:,} more step(s)" * (count > 1)
        return StreamtrainError(f"{self._table}, column {field!r}, step {row}: {problem}{more}")

    def is_outdated(self) -> bool:
        """Whether a file was added to, or removed from, a folder in which it has looked."""
        return any(stamp(str(folder)) != seen for folder, seen in self._stamps.items())

    def _listing(self, folder: Path) -> dict[str, str]:
        """Each name in a folder, by itself and in lower case, since Windows does not tell the two apart."""
        if folder not in self._stamps:
            self._stamps[folder] = stamp(str(folder))
        if (found := _listings.get(key := (folder, self._stamps[folder]))) is None:
            try:
                names = sorted(name for name, _ in list_folder(folder))
            except StreamtrainError as error:
                if is_from_the_system(error):
                    raise
                names = []
            found = {name.casefold(): name for name in names} | {name: name for name in names}
            _listings.put(key, found, min(len(found) + 1, _listings.capacity // 2))
        return found

    def _match(self, parts: Parts, names: set[str]) -> _Match | None:
        tries = [(base, parts[start:]) for start in range(len(parts) + 1) for base in self._bases]
        tries += [(self._table.parent, (name,)) for name in (self._table.stem, "images", "img")]
        for base, tail in tries:
            folder = self._descended(base, tail)
            if folder is not None and not self._listing(folder).keys().isdisjoint(names):
                return _Match(folder, len(tail) if tail == parts[len(parts) - len(tail) :] else 0)
        return None

    def _descended(self, folder: Path, parts: Parts) -> Path | None:
        for part in parts:
            if part == "..":
                folder = folder.parent
            elif name := self._listing(folder).get(part) or self._listing(folder).get(part.casefold()):
                folder /= name
            else:
                return None
            if not any(folder.is_relative_to(root) for root in self._roots):
                return None
        return folder


class _Files(Column):
    """The bytes of one file per row."""

    def __init__(
        self, finder: ImageFinder, field: str, paths: Sequence[str], missing: frozenset[int]
    ) -> None:
        self.finder, self.field, self.paths, self.missing = finder, field, paths, missing
        self.shape, self.dtype = (len(paths),), np.dtype(object)

    def read_into(self, out: np.ndarray, start: int) -> None:
        if self.missing:  # any read fails, so that the scan reports it, and not a batch in mid-run
            row = min(self.missing)
            raise self.finder.missing(self.field, row, self.paths[row], len(self.missing))
        for row in range(len(out)):
            out[row] = self.finder.read(self.paths[start + row])


class _ImageFiles(EncodedRows):
    def __init__(self, files: _Files) -> None:
        self._paths = files.paths
        self._first = next(row for row in range(len(files.paths)) if row not in files.missing)
        super().__init__(files, files.finder.read(files.paths[self._first]), files.field, swap_jpeg=False)

    def _label_of(self, row: int) -> str:
        return self._paths[row or self._first]


def _split(cell: str) -> tuple[Parts, str]:
    cell = cell.strip()
    *folders, name = re.split(r"[/\\]+", unquote(cell[7:]) if cell.startswith("file://") else cell)
    return tuple(it for it in folders if it not in ("", ".")), name


def _unambiguous(matches: dict[Parts, _Match], names: Mapping[Parts, set[str]]) -> dict[Parts, _Match]:
    """Of `left/0.jpg` and `right/0.jpg`, at most one is the `0.jpg` of a given folder."""
    sharing: dict[Path, list[Parts]] = {}
    for parts, match in matches.items():
        sharing.setdefault(match.folder, []).append(parts)
    doubtful = set()
    for pair in (pair for own in sharing.values() for pair in combinations(own[:_PROBED_CELLS], 2)):
        if names[pair[0]] & names[pair[1]]:
            least = min(matches[it].depth for it in pair)
            doubtful |= {it for it in pair if matches[it].depth == least}
    return {parts: match for parts, match in matches.items() if parts not in doubtful}
