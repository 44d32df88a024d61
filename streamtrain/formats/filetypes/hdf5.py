"""HDF5 datasets as columns.

The HDF5 library is asked once for a dataset's offset. Uncompressed rows are then read by offset, which
is tens of times faster for small arrays. Everything else goes through h5py.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import deflate
import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5o, h5s, h5t, h5z

from streamtrain.data.columns import Column
from streamtrain.data.health.failures import Mark, is_outcome, stored_mark
from streamtrain.data.limits import check_array_count, check_claim, check_depth, check_size
from streamtrain.data.metadata import Metadata
from streamtrain.data.text import text_of
from streamtrain.data.text_columns import is_instruction, stated_instruction
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.attributes import from_attributes, is_metadata
from streamtrain.formats.common.columns import Deferred, RawColumn
from streamtrain.formats.filetypes.hdf5_handles import LIBRARY_ERRORS, name_bytes, name_text, open_handle
from streamtrain.formats.filetypes.hdf5_sources import check_link, check_sources, has_sources
from streamtrain.storage.files import COLUMN_BYTES, File, known
from streamtrain.storage.index import Index

_GROUP_BYTES = 700
_LEAST_INFLATED_BYTES = 4096  # in a chunk; for smaller ones, a loop in Python costs more than it saves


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
        with open_handle(file, prefix) as handle:
            group = h5g.open(handle, name_bytes(prefix))
            self.names = _shared(tuple(_Walk(f"{file.path}: {prefix.strip('/') or '/'!r}").names(group)))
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
        with open_handle(self.file, self.prefix + name) as handle:
            return _locate(self.file, handle, self.prefix + name)

    def metadata(self) -> Metadata:
        """What the attributes say: those of the datasets, of this group and of the groups above it."""
        general: dict[str, Any] = {}
        parts = self.prefix.split("/")[:-1]
        for depth in range(len(parts) + 1):
            general |= _attributes(self.file, "/".join(parts[:depth]) or "/", is_metadata)
        by_field = {name: _attributes(self.file, self.prefix + name, is_metadata) for name in self.names}
        return from_attributes(general, by_field)

    def _cached(self) -> "Group":
        return known.put((self.file, self.prefix), self, _GROUP_BYTES + COLUMN_BYTES * len(self._located))


def members(file: File, group: str) -> list[str]:
    """The names directly under `group`; none if there is no such group."""
    with open_handle(file, group) as handle:
        try:
            opened = h5g.open(handle, name_bytes(group))
        except (KeyError, ValueError):
            return []
        return [name_text(name) for name in _links(opened)]


def attribute(file: File, group: str, name: str) -> Any:
    """An attribute of a group, with bytes as text; None if it is absent."""
    with open_handle(file, group) as handle:
        value = h5py.Group(h5g.open(handle, name_bytes(group))).attrs.get(name)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def group_mark(file: File, group: str) -> Mark | None:
    """How the episode in a group ended, according to the group's attributes."""
    return stored_mark(_attributes(file, group, is_outcome), "its attributes")


def group_instruction(file: File, group: str) -> str | None:
    """The instruction in a group's attributes. RoboCasa's is within the JSON of `ep_meta`."""
    found = _attributes(file, group, lambda name: name == "ep_meta" or is_instruction(name))
    texts = {name: text_of(value) for name, value in found.items()}
    with suppress(ValueError, TypeError):
        texts |= json.loads(texts.pop("ep_meta", None) or "{}")
    return stated_instruction(texts)


def _attributes(file: File, name: str, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    keys: list[bytes] = []
    with suppress(StreamtrainError), open_handle(file, name) as handle:
        h5a.iterate(h5o.open(handle, name_bytes(name)), keys.append)
        if wanted := [key for key in map(name_text, keys) if is_wanted(key)]:
            stored = h5py.Group(h5g.open(handle, b"/"))[name_bytes(name)].attrs
            return {key: stored[key] for key in wanted}
    return {}


class _LibraryColumn(Column):
    """A dataset that only the library can read: compressed, tiled, of variable length or unwritten."""

    def __init__(self, file: File, name: str, shape: tuple[int, ...], stored: np.dtype) -> None:
        self.file = file
        self.name = name
        self.shape = shape
        self.dtype = stored if stored.isnative else stored.newbyteorder("=")

    def read_into(self, out: np.ndarray, start: int) -> None:
        with open_handle(self.file, self.name) as handle:
            dataset = h5d.open(handle, name_bytes(self.name))
            if self.dtype.kind in "biuf" and self.shape and self.dtype.metadata is None:
                rows = dataset.get_space()
                rows.select_hyperslab((start,) + (0,) * (out.ndim - 1), out.shape)
                dataset.read(h5s.create_simple(out.shape), rows, out)
            else:
                out[...] = h5py.Dataset(dataset)[slice(start, start + len(out)) if self.shape else ()]


class _BorrowedColumn(_LibraryColumn):
    """A dataset whose values are in other files, which may vanish or change at any time."""

    def read_into(self, out: np.ndarray, start: int) -> None:
        check_sources(self.file, self.name)
        super().read_into(out, start)


class _GzipColumn(_LibraryColumn):
    """Chunks with no filter but gzip. libdeflate inflates them about twice as fast as the library does."""

    def __init__(
        self, file: File, name: str, shape: tuple[int, ...], stored: np.dtype, chunk: tuple[int, ...]
    ) -> None:
        super().__init__(file, name, shape, stored)
        self.chunk = chunk

    def read_into(self, out: np.ndarray, start: int) -> None:
        try:
            with open_handle(self.file, self.name) as handle:
                self._inflate(h5d.open(handle, name_bytes(self.name)), out, start)
        except (StreamtrainError, deflate.DeflateError):  # the library fills a gap, or names the damage
            super().read_into(out, start)

    def _inflate(self, dataset: Any, out: np.ndarray, start: int) -> None:
        size = math.prod(self.chunk) * self.dtype.itemsize
        buffer, origin = np.empty(2 * size, np.uint8), (start, *[0] * (out.ndim - 1))
        axes = list(zip(origin, out.shape, self.chunk, strict=True))
        for corner in itertools.product(
            *(range(at - at % side, at + count, side) for at, count, side in axes)
        ):
            is_unfiltered, stored = dataset.read_direct_chunk(corner, out=buffer)
            values = stored if is_unfiltered else deflate.zlib_decompress(stored, size)
            first = corner[0] - start
            part = np.frombuffer(values, self.dtype).reshape(self.chunk)[max(0, -first) :]
            target = out[tuple(map(slice, (max(0, first), *corner[1:]), [None] * out.ndim))]
            shared = tuple(map(slice, map(min, part.shape, target.shape)))
            target[shared] = part[shared]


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

        with open_handle(self.file, self.name) as handle:
            h5d.open(handle, name_bytes(self.name)).chunk_iter(note)
        return known.put(key, offsets, COLUMN_BYTES + offsets.nbytes)


def _locate(file: File, handle: Any, name: str) -> Column:
    try:
        dataset = h5d.open(handle, name_bytes(name))
    except LIBRARY_ERRORS:
        check_link(file, handle, name)
        raise
    shape = dataset.get_space().shape
    stored, plain = _dtype(dataset.get_type().encode())
    if shape is None:  # h5py.Empty
        return _LibraryColumn(file, name, (0,), np.dtype("V1"))
    if stored.subdtype:  # an array type, whose axes h5py appends to the dataset's
        return _LibraryColumn(file, name, shape + stored.shape, np.dtype(stored.base, metadata={"array": 1}))
    label = f"{file.path}: field {name.strip('/')!r}"
    check_size(f"{label}: one row", math.prod(shape[1:]) * stored.itemsize)
    if dataset.fileno != handle.fileno:  # behind an external link, offsets are another file's
        return _BorrowedColumn(file, name, shape, stored)
    offset = dataset.get_offset() if plain else None
    # After a user block, a dataset that was never written reports an offset too.
    if offset is not None and dataset.get_storage_size() == math.prod(shape) * stored.itemsize:
        return RawColumn(file, offset, shape, stored)
    settings = dataset.get_create_plist()
    if has_sources(settings):
        return _BorrowedColumn(file, name, shape, stored)
    check_claim(label, shape, stored.itemsize, file.size)
    if not plain:
        return _LibraryColumn(file, name, shape, stored)
    chunk = settings.get_chunk() if settings.get_layout() == h5d.CHUNKED else None
    if chunk and settings.get_nfilters():  # the library inflates a whole chunk to read any part of it
        check_size(f"{label}: one chunk", math.prod(chunk) * stored.itemsize)
        is_gzip = settings.get_nfilters() == 1 and settings.get_filter(0)[0] == h5z.FILTER_DEFLATE
        if is_gzip and stored.isnative and math.prod(chunk) * stored.itemsize >= _LEAST_INFLATED_BYTES:
            return _GzipColumn(file, name, shape, stored, chunk)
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


class _Walk:
    """Lists the datasets under a group. Links can lead to one group by countless paths."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._visited: set[Any] = set()
        self._repeats = 0

    def names(self, group: Any, prefix: str = "", ancestors: tuple[Any, ...] = ()) -> Iterator[str]:
        own, links = (group.fileno, h5g.get_objinfo(group).objno), _links(group)
        if own in ancestors:
            return
        self._repeats += len(links) * (own in self._visited)
        self._visited.add(own)
        check_array_count(f"{self._label}, in shared groups,", self._repeats)
        check_depth(self._label, len(ancestors))
        for link in links:
            try:
                kind = h5g.get_objinfo(group, link).type
            except LIBRARY_ERRORS:  # a dangling link or a damaged header matters only if it is asked for
                kind = h5g.DATASET
            if kind == h5g.DATASET:
                yield prefix + name_text(link)
            elif kind == h5g.GROUP:
                yield from self.names(h5g.open(group, link), f"{prefix}{name_text(link)}/", (*ancestors, own))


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
