"""The files of a Zarr store, in a folder or in a zip.

The zarr package is not used for this. It reads an absent chunk as zeros, runs whichever codec a file
names, and keeps half a kilobyte in every process for each member of a zip, which is one per frame.
"""

import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from streamtrain.data.limits import check_array_count, check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.folders import children, suffix
from streamtrain.storage.files import ZIP_HEADER, File, as_path, exists, is_folder, read_bytes, unreadable
from streamtrain.storage.versions import note_file

ENDS = "meta/episode_ends"
HEADERS = (".zarray", "zarr.json")  # of Zarr 2 and 3
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError)
_MEMBER = np.dtype([("offset", "i8"), ("packed", "i8"), ("size", "i8"), ("crc", "u4"), ("method", "u2")])
_ROOT = re.compile(rf"((?:.*/)?){ENDS}/(?:\.zarray|zarr\.json)")
_STRAY = re.compile(r"(^|/)(\._|__MACOSX/)")
_LONGEST_NAME = 512  # bytes; every name is padded to the longest


class FolderStore:
    def __init__(self, path: Path) -> None:
        self.path = path

    def name(self, key: str) -> str:
        return f"{self.path}/{key}"

    def version(self, key: str) -> Hashable | None:
        """The cache key for a file's content, or None if the file is absent."""
        note_file(self.name(key))  # an absent chunk may still arrive
        return File.at(self.name(key)) if exists(self.name(key)) else None

    def read(self, key: str) -> bytes:
        check_size(self.name(key), File.at(self.name(key)).size)
        return read_bytes(self.name(key))

    def nodes(self) -> list[str]:
        """The arrays under `data/`, and perhaps groups. An array's many files are never listed."""
        found, pending = [], ["data"] if is_folder(self.path / "data") else []
        for count, node in enumerate(pending):  # the list grows on the way
            check_array_count(self.name("data"), count)
            if self._is_array(node):
                found.append(node)
                continue
            folders, files = children(self.path / node)
            pending += [f"{node}/{folder}" for folder in folders if not self._loops(node, folder)]
            if node != "data" and any(name[0].isdigit() for name in files):
                found.append(node)  # chunks without their header: a copy that skipped hidden files
        return found

    def _is_array(self, node: str) -> bool:
        if self.version(f"{node}/zarr.json"):
            return not re.search(rb'"node_type"\s*:\s*"group"', self.read(f"{node}/zarr.json"))
        return self.version(f"{node}/.zarray") is not None

    def _loops(self, node: str, folder: str) -> bool:
        target = as_path(self.path / node / folder, resolve_links=True)
        return as_path(self.path / node, resolve_links=True).is_relative_to(target)


class ZipStore:
    """A store under `prefix` in a zip. Member offsets are packed into arrays, since the loader is pickled."""

    def __init__(self, file: File, prefix: str, members: dict[str, zipfile.ZipInfo]) -> None:
        self.path = as_path(file.path)
        self.file = file
        self.prefix = prefix
        beside = prefix[: prefix.rfind("/", 0, -1) + 1] + "videos/"  # where a recording keeps its cameras
        self.videos = sum(name.startswith(beside) and suffix(name) == ".mp4" for name in members)
        keys = sorted(name.removeprefix(prefix) for name in members if name.startswith(prefix))
        self._nodes = [node for node, _, leaf in (key.rpartition("/") for key in keys) if leaf in HEADERS]
        self._keys = np.array([key.encode() for key in keys])
        infos = (members[prefix + key] for key in keys)
        places = ((i.header_offset, i.compress_size, i.file_size, i.CRC, i.compress_type) for i in infos)
        self._members = np.fromiter(places, _MEMBER, len(keys))

    def name(self, key: str) -> str:
        return f"{self.path}/{self.prefix}{key}"

    def version(self, key: str) -> Hashable | None:
        if (file := File.at(self.path)) != self.file:  # its members may have moved
            vars(self).update(
                next((vars(it) for it in zip_stores(self.path) if it.prefix == self.prefix), {})
            )
            if file != self.file:
                raise StreamtrainError(f"{self.path} has changed since the dataset was opened")
        return None if self._find(key) is None else (self.file, self.prefix, key)

    def read(self, key: str) -> bytes:
        index = self._find(key)
        if index is None:
            raise StreamtrainError(f"{self.name(key)} is missing")
        info = zipfile.ZipInfo(key)
        offset, info.compress_size, info.file_size, info.CRC, info.compress_type = self._members[index].item()
        check_size(self.name(key), max(info.file_size, info.compress_size))
        try:
            offset += ZIP_HEADER.size + sum(ZIP_HEADER.unpack(self._bytes(offset, ZIP_HEADER.size)))
            packed = io.BytesIO(self._bytes(offset, info.compress_size))
            with zipfile.ZipExtFile(packed, "r", info) as content:  # it verifies the checksum
                return content.read(info.file_size + 1)
        except _ZIP_ERRORS as error:
            raise StreamtrainError(f"{self.name(key)} is truncated or damaged ({error})") from None

    def nodes(self) -> list[str]:
        return [node for node in self._nodes if node.startswith("data/")]

    def _find(self, key: str) -> int | None:
        wanted = key.encode()
        if len(wanted) > self._keys.itemsize:  # NumPy would copy all keys to widen them
            return None
        index = int(self._keys.searchsorted(np.array(wanted, self._keys.dtype)))
        return index if index < len(self._keys) and self._keys[index] == wanted else None

    def _bytes(self, offset: int, count: int) -> bytes:
        if offset + count > self.file.size:
            raise EOFError("it ends past the end of the zip")
        out = np.empty(count, np.uint8)
        self.file.read_into(out, offset)
        return out.tobytes()


Store = FolderStore | ZipStore


def zip_stores(path: Path) -> list[ZipStore]:
    """The replay buffers in a zip: at its root, or in folders if it was zipped by hand."""
    file = File.at(path)
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            # A name can occur twice, since a zip is updated by appending. The last one counts.
            members = {
                info.filename.replace("\\", "/").removeprefix("./"): info
                for info in archive.infolist()
                if len(info.filename) <= _LONGEST_NAME and not _STRAY.search(info.filename)
            }
        prefixes = sorted({match[1] for name in members if (match := _ROOT.fullmatch(name))})
        return [ZipStore(file, prefix, members) for prefix in prefixes]
    except (*_ZIP_ERRORS, OverflowError) as error:
        raise unreadable(file.path, "a zip file", error, b"PK") from None
