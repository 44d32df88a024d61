"""The members of an npz file as columns. Object arrays are pickles, and are never read."""

import io
import math
import struct
import tokenize
import zipfile
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from streamtrain.data.columns import Column
from streamtrain.data.limits import check_claim, check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.columns import RawColumn, broken
from streamtrain.formats.common.spill import Store, unpacked
from streamtrain.formats.filetypes.pickles import read_pickle
from streamtrain.storage.checksums import verify_once
from streamtrain.storage.files import COLUMN_BYTES, ZIP_HEADER, File, known, unreadable

_MAGIC = b"PK"
_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    SyntaxError,
    TypeError,
    struct.error,
)
_DEEP_BYTES, _MOST_DEEP_READS = 2**20, 2
_BLOCK_BYTES = 2**20
_HEADER_BYTES = 2**14  # more than NumPy accepts


def read_members(file: File, names: Collection[str] | None = None) -> dict[str, Column]:
    """A column for each array, from its header alone. A damaged array raises only when it is used."""
    columns: dict[str, Column] = {}
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                if name == member.filename or (names is not None and name not in names):
                    continue
                try:
                    columns[name] = _locate(file, stream, archive, member)
                except _ERRORS as error:
                    columns[name] = broken(_damaged(file, member.filename, error))
                except StreamtrainError as error:
                    columns[name] = broken(str(error))
    except _ERRORS as error:
        raise unreadable(file.path, "an npz file", error, _MAGIC) from None
    return columns


def read_npy(file: File) -> np.ndarray:
    """Read a whole `.npy` file of plain values."""
    try:
        with file.open() as stream:
            shape, fortran, stored = _header(stream)
            size = _checked_size(shape, stored, file.size - stream.tell())
            check_size(file.path, size)
            return np.frombuffer(stream.read(size), stored).reshape(shape, order="F" if fortran else "C")
    except _ERRORS as error:
        raise unreadable(file.path, "an npy file", error, npy.MAGIC_PREFIX) from None


def read_object_npy(file: File) -> Any:
    """Read a `.npy` file that holds one pickled value, such as a dict, without running any code."""
    try:
        with file.open() as stream:
            _header(stream)
            start = stream.tell()
        return np.asarray(read_pickle(file, start=start)).item()
    except _ERRORS as error:
        raise unreadable(file.path, "an npy file", error, npy.MAGIC_PREFIX) from None


def inflated_once(column: Column) -> Column:
    """Make a compressed member decompress only once. Otherwise each read decompresses all earlier rows."""
    return _Inflated(column) if isinstance(column, _ZippedColumn) and column.shape else column


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    start = stream.read(npy.MAGIC_LEN)
    length = stream.read(2 if start.endswith(b"\x01\x00") else 4)
    return _parsed_header(start + length + stream.read(min(int.from_bytes(length, "little"), _HEADER_BYTES)))


@lru_cache(maxsize=1024)
def _parsed_header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing takes longer than reading a small array, and episodes of one length have equal headers."""
    stream = io.BytesIO(data)
    old = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)


def _checked_size(shape: tuple[int, ...], stored: np.dtype, available: int) -> int:
    size = math.prod(shape) * stored.itemsize
    if min(shape, default=0) < 0 or size > available:
        raise ValueError(f"its header claims {stored}{list(shape)}, but it holds {available} bytes at most")
    return size


def _locate(file: File, stream: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Column:
    # zipfile would verify a small member now. Its shape must be known, so that it is not left out unnoticed.
    checksum, member.CRC = member.CRC, None  # type: ignore[assignment]
    with archive.open(member) as content:
        shape, fortran, stored = _header(content)
        header_bytes = content.tell()
    if stored.hasobject:
        return _ZippedColumn(file, member.filename, header_bytes, shape, np.dtype("V1"), False)
    compressed = member.compress_type != zipfile.ZIP_STORED
    available = member.file_size if compressed else min(member.file_size, file.size)
    size = _checked_size(shape, stored, available - header_bytes)
    fortran = fortran and len(shape) > 1
    # A row is the least that is ever read, and in Fortran order it is spread over the whole member.
    least = size if fortran else math.prod(shape[1:]) * stored.itemsize
    check_size(_label(file, member.filename), least)
    check_claim(_label(file, member.filename), shape, stored.itemsize, file.size)
    if fortran or compressed:
        return _ZippedColumn(file, member.filename, header_bytes, shape, stored, fortran)
    stream.seek(member.header_offset)
    zip_header_bytes = ZIP_HEADER.size + sum(ZIP_HEADER.unpack(stream.read(ZIP_HEADER.size)))
    start = member.header_offset + zip_header_bytes
    span = range(start, start + available)
    return _StoredColumn(file, member.filename, span, checksum, start + header_bytes, shape, stored)


class _StoredColumn(RawColumn):
    """An uncompressed member, which takes the bytes of `span`. Its first read verifies the checksum."""

    def __init__(
        self,
        file: File,
        member: str,
        span: range,
        checksum: int,
        offset: int,
        shape: tuple[int, ...],
        stored: np.dtype,
    ) -> None:
        super().__init__(file, offset, shape, stored)
        self.member, self.span, self.checksum = member, span, checksum
        self.is_verified = False

    def read_into(self, out: np.ndarray, start: int) -> None:
        super().read_into(out, start)
        if self.is_verified:
            return
        if self.offset + out.nbytes == self.span.stop and not self.swapped:  # all values are at hand
            self._verify(chain(self.file.blocks(self.span.start, self.offset), [out]))
        else:
            verify_once(
                self.file,
                self.member,
                lambda: self._verify(self.file.blocks(self.span.start, self.span.stop)),
            )
        self.is_verified = True

    def _verify(self, blocks: Iterable[Any]) -> None:
        checksum = 0
        for block in blocks:
            checksum = zlib.crc32(block, checksum)
        if checksum != self.checksum:
            raise StreamtrainError(_damaged(self.file, self.member, "it fails its checksum"))


class _ZippedColumn(RawColumn):
    """A member read through zipfile, with `offset` counted inside it. Inflating stops at the last row."""

    def __init__(
        self, file: File, member: str, offset: int, shape: tuple[int, ...], stored: np.dtype, fortran: bool
    ) -> None:
        super().__init__(file, offset, shape, stored)
        self.member = member
        self.fortran = fortran
        self.is_plain = False

    def read_into(self, out: np.ndarray, start: int) -> None:
        if self.shape and start + len(out) < self.shape[0] - 1:  # the read ends before the checksum
            verify_once(self.file, self.member, self._verify)
        if start * self.row_bytes > _DEEP_BYTES:
            # Each read inflates all that lies before it, so windows would take quadratic time.
            key = self.file, self.member, "deep reads"
            if known.put(key, (known.get(key) or 0) + 1, COLUMN_BYTES) > _MOST_DEEP_READS:
                return _Inflated(self).read_into(out, start)
        if self.fortran:  # every row is spread over the whole member
            transposed = np.empty(self.shape[::-1], self.dtype)
            self._fill(transposed, self.offset)
            out[...] = transposed.T[start : start + len(out)]
        else:
            self._fill(out, self.offset + start * self.row_bytes)
        if self.swapped:
            out.byteswap(inplace=True)

    def blocks(self, offset: int, size: int) -> Iterator[bytes]:
        """Yield `size` decompressed bytes in blocks, starting at `offset`."""
        try:
            with (
                self.file.open() as stream,
                zipfile.ZipFile(stream) as archive,
                archive.open(self.member) as content,
            ):
                for skipped in range(0, offset, _BLOCK_BYTES):
                    content.read(min(_BLOCK_BYTES, offset - skipped))
                for done in range(0, size, _BLOCK_BYTES):
                    wanted = min(_BLOCK_BYTES, size - done)
                    data = content.read(wanted)
                    if len(data) < wanted:
                        raise EOFError("it ends early")
                    yield data
                # The checksum is verified at the member's end, and a dropped final row must not hide it.
                if offset + size + self.row_bytes >= self.offset + math.prod(self.shape[:1]) * self.row_bytes:
                    while content.read(_BLOCK_BYTES):
                        pass
        except (*_ERRORS, KeyError) as error:
            raise StreamtrainError(_damaged(self.file, self.member, error)) from None

    def _verify(self) -> None:
        deque(self.blocks(self.offset, self.shape[0] * self.row_bytes), 0)

    def _fill(self, out: np.ndarray, offset: int) -> None:
        target = out.reshape(-1).view(np.uint8)
        for index, data in enumerate(self.blocks(offset, len(target))):
            target[index * _BLOCK_BYTES :][: len(data)] = np.frombuffer(data, np.uint8)


class _Inflated(Column):
    """A compressed member that is decompressed whole, once per process, on the first read."""

    def __init__(self, source: _ZippedColumn) -> None:
        self.source = source
        self.shape = source.shape
        self.dtype = source.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        unpacked(self.source.file, self.source.member, self._unpack).read_into(out, start)

    def _unpack(self, store: Store) -> Column:
        source, size = self.source, self.shape[0] * self.source.row_bytes
        check_size(f"{_label(source.file, source.member)}, which is compressed as a whole,", size)
        if source.fortran or source.swapped:
            return store.keep(source.read())
        return store.keep_bytes(source.blocks(source.offset, size), self.shape, self.dtype)


def _label(file: File, member: str) -> str:
    return f"{file.path}: array {member.removesuffix('.npy')!r}"


def _damaged(file: File, member: str, error: object) -> str:
    return f"{_label(file, member)} is truncated or damaged ({error})"
