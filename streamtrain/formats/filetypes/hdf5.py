"""HDF5 datasets as columns.

The HDF5 library is asked once for a dataset's offset. Uncompressed rows are then read by offset, which
is tens of times faster for small arrays. Everything else goes through h5py.
"""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5p, h5s, h5t

from streamtrain.data.columns import Column
from streamtrain.data.limits import check_size
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.attributes import from_attributes, is_metadata
from streamtrain.formats.common.columns import Deferred, RawColumn
from streamtrain.storage.files import COLUMN_BYTES, File, known, unreadable
from streamtrain.storage.index import Index
from streamtrain.storage.lru import Lru

_MAGIC = b"\x89HDF\r\n\x1a\n"
_LIBRARY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError)
_METADATA_CACHE_BYTES = 2**19  # as stored; the library needs many times that in memory
_GROUP_BYTES = 700

_handles = Lru(8)
# A forked child would share each handle's file position with its parent.
os.register_at_fork(before=_handles.clear)


class Group:
    """The datasets under one group, by their `/`-joined names. Each is located on first use."""

    __slots__ = ("_located", "file", "names", "prefix")

    def __init__(self, file: File, prefix: str) -> None:
        self.file = file
        self.prefix = prefix
        # A file of one episode is opened by the library once anyway, so it gains nothing from an index.
        facts = Index.of(file).facts(prefix) if prefix != "/" else {}
        self._located = {name: _indexed(file, text) for name, text in facts.items() if name}
        if "" in facts:
            self.names = _listed(facts[""])
            return
        with _opened(file, prefix) as handle:
            group = h5g.open(handle, _bytes(prefix))
            self.names = _shared(
                tuple(_dataset_names(group, "", ((group.fileno, h5g.get_objinfo(group).objno),)))
            )
        if prefix != "/":
            Index.of(file).add(prefix, "", json.dumps(self.names))

    @classmethod
    def at(cls, file: File, prefix: str = "/") -> "Group":
        """The cached group at `prefix`, which must end with a slash."""
        return known.get((file, prefix)) or cls(file, prefix)._cached()

    def columns(self, make: Callable[[str], Column]) -> dict[str, Column]:
        """A column for every dataset: the cached one if there is one, otherwise a deferred `make(name)`."""
        located = self._located
        return {name: located.get(name) or Deferred(make, name) for name in self.names}

    def column(self, name: str) -> Column:
        """Locate a dataset, and cache its column if it holds plain numbers, which need no decoding."""
        if name in self._located:
            return self._located[name]
        column = self.locate(name)
        if column.dtype.kind in "biuf":
            self._located[name] = column
            self._cached()
            if self.prefix != "/" and type(column) is RawColumn and not column.swapped:
                numbers = " ".join(map(str, (column.offset, *column.shape)))
                Index.of(self.file).add(self.prefix, name, f"{column.dtype.str} {numbers}")
        return column

    def locate(self, name: str) -> Column:
        """A dataset's column as it is stored, without caching. It may be a scalar, or hold byte strings."""
        with _opened(self.file, self.prefix + name) as handle:
            return _locate(self.file, handle, self.prefix + name)

    def metadata(self) -> Metadata:
        """What the attributes say: those of the datasets, of this group and of the groups above it."""
        general: dict[str, Any] = {}
        parts = self.prefix.split("/")[:-1]
        for depth in range(len(parts) + 1):
            general |= _metadata_attributes(self.file, "/".join(parts[:depth]) or "/")
        by_field = {name: _metadata_attributes(self.file, self.prefix + name) for name in self.names}
        return from_attributes(general, by_field)

    def _cached(self) -> "Group":
        return known.put((self.file, self.prefix), self, _GROUP_BYTES + COLUMN_BYTES * len(self._located))


def members(file: File, group: str) -> list[str]:
    """The names directly under `group`; none if there is no such group."""
    with _opened(file, group) as handle:
        try:
            opened = h5g.open(handle, _bytes(group))
        except (KeyError, ValueError):
            return []
        return [_text(name) for name in _links(opened)]


def attribute(file: File, group: str, name: str) -> Any:
    """An attribute of a group, with bytes as text; None if it is absent."""
    with _opened(file, group) as handle:
        value = h5py.Group(h5g.open(handle, _bytes(group))).attrs.get(name)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _metadata_attributes(file: File, name: str) -> dict[str, Any]:
    found = {}
    with suppress(StreamtrainError), _opened(file, name) as handle:
        stored = h5py.Group(h5g.open(handle, b"/"))[_bytes(name)].attrs
        for key in stored:
            if isinstance(key, str) and is_metadata(key):
                found[key] = stored[key]
    return found


class _LibraryColumn(Column):
    """A dataset that only the library can read: compressed, tiled, of variable length or unwritten."""

    def __init__(self, file: File, name: str, shape: tuple[int, ...], stored: np.dtype) -> None:
        self.file = file
        self.name = name
        self.shape = shape
        self.dtype = stored if stored.isnative else stored.newbyteorder("=")

    def read_into(self, out: np.ndarray, start: int) -> None:
        with _opened(self.file, self.name) as handle:
            dataset = h5d.open(handle, _bytes(self.name))
            if self.dtype.kind in "biuf" and self.shape and self.dtype.metadata is None:
                rows = dataset.get_space()
                rows.select_hyperslab((start,) + (0,) * (out.ndim - 1), out.shape)
                dataset.read(h5s.create_simple(out.shape), rows, out)
            else:
                out[...] = h5py.Dataset(dataset)[slice(start, start + len(out)) if self.shape else ()]


class _ChunkedColumn(_LibraryColumn):
    """Uncompressed chunks of whole rows, such as one frame each. They are read by offset."""

    is_plain = True

    def __init__(self, file: File, name: str, shape: tuple[int, ...], stored: np.dtype, rows: int) -> None:
        super().__init__(file, name, shape, stored)
        self.chunk_rows = rows

    def read_into(self, out: np.ndarray, start: int) -> None:
        rows, row_bytes, stop = self.chunk_rows, out[:1].nbytes, start + len(out)
        offsets = self._offsets()[start // rows : (stop - 1) // rows + 1]
        if offsets.min() < 0:  # never written, so the library supplies the fill value
            return super().read_into(out, start)
        # Chunks that follow each other in the file are read in one call.
        breaks = (np.flatnonzero(np.diff(offsets) != rows * row_bytes) + 1).tolist()
        for first, last in zip([0, *breaks], [*breaks, len(offsets)], strict=True):
            top = (start // rows + first) * rows
            low, high = max(top, start), min(top + (last - first) * rows, stop)
            self.file.read_into(
                out[low - start : high - start], int(offsets[first]) + (low - top) * row_bytes
            )

    def _offsets(self) -> np.ndarray:
        key = self.file, self.name, "chunks"
        if (offsets := known.get(key)) is not None:
            return offsets
        count = -(-self.shape[0] // self.chunk_rows)
        check_size(f"{self.file.path}: the index of the chunks of {self.name.strip('/')!r}", 8 * count)
        offsets = np.full(count, -1, np.int64)

        def note(chunk: Any) -> None:
            offsets[chunk.chunk_offset[0] // self.chunk_rows] = chunk.byte_offset

        with _opened(self.file, self.name) as handle:
            h5d.open(handle, _bytes(self.name)).chunk_iter(note)
        return known.put(key, offsets, COLUMN_BYTES + offsets.nbytes)


def _locate(file: File, handle: Any, name: str) -> Column:
    dataset = h5d.open(handle, _bytes(name))
    shape = dataset.shape
    stored, plain = _dtype(dataset.get_type().encode())
    if shape is None:  # h5py.Empty
        return _LibraryColumn(file, name, (0,), np.dtype("V1"))
    if stored.subdtype:  # an array type, whose axes h5py appends to the dataset's
        return _LibraryColumn(file, name, shape + stored.shape, np.dtype(stored.base, metadata={"array": 1}))
    label = f"{file.path}: field {name.strip('/')!r}"
    check_size(f"{label}: one row", math.prod(shape[1:]) * stored.itemsize)
    if not plain or dataset.fileno != handle.fileno:  # behind an external link, offsets are another file's
        return _LibraryColumn(file, name, shape, stored)
    offset = dataset.get_offset()
    # After a user block, a dataset that was never written reports an offset too.
    if offset is not None and dataset.get_storage_size() == math.prod(shape) * stored.itemsize:
        return RawColumn(file, offset, shape, stored)
    settings = dataset.get_create_plist()
    chunk = settings.get_chunk() if settings.get_layout() == h5d.CHUNKED else None
    if chunk and settings.get_nfilters():  # the library inflates a whole chunk to read any part of it
        check_size(f"{label}: one chunk", math.prod(chunk) * stored.itemsize)
    elif chunk and stored.isnative:
        # Releases of the library disagree on whether a chunk's offset counts the user block.
        reliable = hasattr(dataset, "chunk_iter") and not handle.get_create_plist().get_userblock()
        if reliable and chunk[1:] == shape[1:]:
            return _ChunkedColumn(file, name, shape, stored, chunk[0])
    return _LibraryColumn(file, name, shape, stored)


@lru_cache(maxsize=256)
def _dtype(encoded: bytes) -> tuple[np.dtype, bool]:
    """The NumPy type of an HDF5 type, and whether the stored bytes are exactly NumPy's."""
    stored = h5t.decode(encoded)
    dtype = stored.dtype
    if dtype.kind not in "biuf":
        return dtype, False
    return np.dtype(dtype.str), stored.equal(h5t.py_create(dtype, logical=True))


def _dataset_names(group: Any, prefix: str, ancestors: tuple[Any, ...]) -> Iterator[str]:
    for link in _links(group):
        try:
            status = h5g.get_objinfo(group, link)
        except _LIBRARY_ERRORS:  # a dangling link or a damaged header matters only if it is asked for
            yield prefix + _text(link)
            continue
        if status.type == h5g.DATASET:
            yield prefix + _text(link)
        elif status.type == h5g.GROUP and (identity := (status.fileno, status.objno)) not in ancestors:
            yield from _dataset_names(
                h5g.open(group, link), f"{prefix}{_text(link)}/", (*ancestors, identity)
            )


def _links(group: Any) -> list[bytes]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return names


@lru_cache(maxsize=64)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """Intern a tuple of names, so that all episodes with these names share one copy."""
    return names


@lru_cache(maxsize=64)
def _listed(text: str) -> tuple[str, ...]:
    return tuple(json.loads(text))


def _indexed(file: File, facts: str) -> Column:
    dtype, offset, *shape = facts.split()
    return RawColumn(file, int(offset), tuple(map(int, shape)), np.dtype(dtype))


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


@contextmanager
def _opened(file: File, name: str) -> Iterator[Any]:
    """Yield the HDF5 handle of `file`. The library's errors become ones that name the object `name`."""
    handle = _handle(file)
    try:
        yield handle
    except _LIBRARY_ERRORS as error:
        raise StreamtrainError(f"{file.path}: cannot read {name.strip('/') or '/'!r} ({error})") from None


def _handle(file: File) -> Any:
    version, handle = _handles.get(file.identity) or (None, None)
    if version == file:
        return handle
    # While any handle on a file lives, the library returns what it read before the file changed.
    del handle
    _handles.put(file.identity, None)
    try:
        handle = h5f.open(os.fsencode(file.local_path()), h5f.ACC_RDONLY, _access())
    except OSError as error:
        raise unreadable(file.path, "an HDF5 file", error, _MAGIC) from None
    return _handles.put(file.identity, (file, handle))[1]


@cache
def _access() -> Any:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_file_locking(False, True)  # a recorder may hold the lock, and some file systems have none
    # Within a process, handles of one driver must agree on mode and locking. With a driver that is not
    # h5py's default, the user's own h5py.File on the same path neither fails nor makes ours fail.
    access.set_fapl_stdio()
    config = access.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    access.set_mdc_config(config)
    return access
