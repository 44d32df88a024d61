"""The members of an npz file as columns. Object arrays are pickles, and are never read."""

import math
import struct
import tokenize
import zipfile
import zlib
from typing import IO

import numpy as np
from numpy.lib import format as npy

from streamtrain.data.columns import Column
from streamtrain.errors import StreamtrainError
from streamtrain.formats.disk import File, RawColumn, unreadable
from streamtrain.formats.wrappers import broken

_MAGIC = b"PK"
_ERRORS = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError, ValueError)
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_BLOCK_BYTES = 2**20
_MOST_INFLATION = 1032  # the best ratio that deflate can reach


def read_members(file: File) -> dict[str, Column]:
    """Each array as stored, from its header alone. A damaged one raises only when it is asked for."""
    columns: dict[str, Column] = {}
    try:
        with open(file.path, "rb") as stream, zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                if not member.filename.endswith(".npy"):
                    continue
                name = member.filename.removesuffix(".npy")
                try:
                    columns[name] = _locate(file, stream, archive, member)
                except _ERRORS as error:
                    columns[name] = broken(_damaged(file, member.filename, error))
    except _ERRORS as error:
        raise unreadable(file.path, "an npz file", error, _MAGIC) from None
    return columns


def _locate(file: File, stream: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Column:
    with archive.open(member) as content:
        old = npy.read_magic(content) == (1, 0)
        shape, fortran, stored = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(content)
        header_bytes = content.tell()
    if stored.hasobject:
        return _ZippedColumn(file, member.filename, header_bytes, shape, np.dtype("V1"), False)
    available = min(member.file_size, file.size * _MOST_INFLATION) - header_bytes
    if min(shape, default=0) < 0 or math.prod(shape) * stored.itemsize > available:
        raise ValueError(f"its header claims {stored}{list(shape)}, but it holds {available} bytes at most")
    fortran = fortran and len(shape) > 1
    if fortran or member.compress_type != zipfile.ZIP_STORED:
        return _ZippedColumn(file, member.filename, header_bytes, shape, stored, fortran)
    stream.seek(member.header_offset)
    zip_header_bytes = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size)))
    return RawColumn(file, member.header_offset + zip_header_bytes + header_bytes, shape, stored)


class _ZippedColumn(RawColumn):
    """A member read through zipfile, with `offset` counted inside it. Inflating stops at the last row."""

    def __init__(
        self, file: File, member: str, offset: int, shape: tuple[int, ...], stored: np.dtype, fortran: bool
    ) -> None:
        super().__init__(file, offset, shape, stored)
        self.member = member
        self.fortran = fortran

    def read_into(self, out: np.ndarray, start: int) -> None:
        if self.fortran:  # every row is spread over the whole member
            transposed = np.empty(self.shape[::-1], self.dtype)
            self._fill(transposed, self.offset)
            out[...] = transposed.T[start : start + len(out)]
        else:
            self._fill(out, self.offset + start * self.row_bytes)
        if self.swapped:
            out.byteswap(inplace=True)

    def _fill(self, out: np.ndarray, offset: int) -> None:
        target = out.reshape(-1).view(np.uint8)
        try:
            with zipfile.ZipFile(self.file.path) as archive, archive.open(self.member) as content:
                for skipped in range(0, offset, _BLOCK_BYTES):
                    content.read(min(_BLOCK_BYTES, offset - skipped))
                for done in range(0, len(target), _BLOCK_BYTES):
                    block = target[done : done + _BLOCK_BYTES]
                    data = content.read(len(block))
                    if len(data) < len(block):
                        raise EOFError("it ends early")
                    block[:] = np.frombuffer(data, np.uint8)
                # The checksum is verified at the member's end, and a dropped final row must not hide it.
                content.read(self.row_bytes)
        except (*_ERRORS, KeyError) as error:
            raise StreamtrainError(_damaged(self.file, self.member, error)) from None


def _damaged(file: File, member: str, error: Exception) -> str:
    return f"{file.path}: array {member.removesuffix('.npy')!r} is truncated or damaged ({error})"
