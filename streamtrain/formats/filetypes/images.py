"""Columns of encoded frames. Only the frames that are asked for are read and decoded."""

import struct
import zlib
from collections.abc import Callable

import numpy as np
import pyspng
import simplejpeg

from streamtrain.data.columns import Column
from streamtrain.data.limits import check_size
from streamtrain.errors import StreamtrainError
from streamtrain.storage.files import read_bytes, unreadable

JPEG_START = b"\xff\xd8\xff"
ROWS_AT_ONCE = 32  # encoded rows held in memory

_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER = struct.Struct(">8s8xIIBB")
_PNG_GREY = 0
_PIXEL_BYTES = 8  # the most that a decoder takes: four channels of 16 bits

PngDecoder = Callable[[bytes, np.ndarray], None]


def png_header(data: bytes) -> tuple[tuple[int, int], int]:
    """Return a PNG's (height, width), and its bits per pixel if it is greyscale or else 0."""
    if len(data) < _PNG_HEADER.size or not data.startswith(_PNG_START):
        raise ValueError("no PNG header")
    _, width, height, bits, colour_type = _PNG_HEADER.unpack_from(data)
    return _checked_size(height, width), bits if colour_type == _PNG_GREY else 0


def decode_rgb(data: bytes, out: np.ndarray) -> None:
    out[...] = _decode_png(data, "RGB")


def decode_grey(data: bytes) -> np.ndarray:
    """The stored 8-bit or 16-bit values of a greyscale PNG."""
    pixels = _decode_png(data)
    return pixels if pixels.ndim == 2 else pixels[..., 0]  # 16-bit grey comes with an alpha channel


def decode_words(data: bytes, order: str) -> np.ndarray:
    """Each pixel's R, G, B and A bytes as one 32-bit integer of byte `order`, `<` or `>`."""
    return _decode_png(data, "RGBA").view(f"{order}u4")[..., 0]


class PngFiles(Column):
    """One PNG file per row. `path_of(row)` names it and `decode(data, out)` fills that row."""

    def __init__(
        self,
        path_of: Callable[[int], str],
        length: int,
        channels: tuple[int, ...],
        dtype: np.dtype,
        decode: PngDecoder,
    ) -> None:
        self.path_of = path_of
        self.decode = decode
        self.dtype = dtype
        try:
            size, _ = png_header(read_bytes(path_of(0), _PNG_HEADER.size))
        except ValueError as error:
            raise unreadable(path_of(0), "a PNG file", error, _PNG_START) from None
        self.shape = (length, *size, *channels)

    def read_into(self, out: np.ndarray, start: int) -> None:
        for row, frame in enumerate(out, start):
            path = self.path_of(row)
            data = read_bytes(path)
            try:
                _check_same_size(png_header(data)[0], frame, path)
                self.decode(data, frame)
            except (ValueError, RuntimeError) as error:
                raise unreadable(path, "a PNG file", error, _PNG_START) from None


class EncodedRows(Column):
    """Frames from a column whose rows each hold a JPEG or a PNG, perhaps followed by padding."""

    def __init__(self, source: Column, first: bytes, label: str, swap_jpeg: bool) -> None:
        self.source = source
        self.label = label
        self.colours = "BGR" if swap_jpeg else "RGB"
        try:
            size, grey_bits = _header(first)
        except ValueError as error:
            raise self._damaged(0, error) from None
        self.shape = (source.shape[0], *size, *(() if grey_bits else (3,)))
        self.dtype = np.dtype(np.uint16 if grey_bits == 16 else np.uint8)

    def read_into(self, out: np.ndarray, start: int) -> None:
        for first in range(0, len(out), ROWS_AT_ONCE):
            frames = out[first : first + ROWS_AT_ONCE]
            encoded = self.source.read(start + first, start + first + len(frames))
            for row, (data, frame) in enumerate(zip(encoded, frames, strict=True), start + first):
                try:
                    self._decode(bytes(data), frame, row)
                except (ValueError, RuntimeError) as error:
                    raise self._damaged(row, error) from None

    def _decode(self, data: bytes, frame: np.ndarray, row: int) -> None:
        _check_same_size(_header(data)[0], frame, self._label_of(row))
        if data.startswith(JPEG_START):
            simplejpeg.decode_jpeg(data, self.colours if frame.ndim == 3 else "GRAY", buffer=frame)
        elif frame.ndim == 3:
            decode_rgb(data, frame)
        else:
            frame[...] = decode_grey(data)

    def _damaged(self, row: int, error: Exception) -> StreamtrainError:
        return StreamtrainError(f"{self._label_of(row)} cannot be decoded ({error})")

    def _label_of(self, row: int) -> str:
        return f"{self.label}, frame {row}"


def as_frames(column: Column, label: str, swap_jpeg: bool) -> Column | None:
    """The decoded frames, if the first row of this column of bytes is a JPEG or a PNG."""
    first = bytes(column.read(0, 1)[0])
    if first.startswith((JPEG_START, _PNG_START)):
        return EncodedRows(column, first, label, swap_jpeg)
    return None


def _decode_png(data: bytes, layout: str | None = None) -> np.ndarray:
    """Verify a PNG's checksums and decode it. pyspng skips them, and would return wrong pixels."""
    png_header(data)  # checks the size that it claims
    view, start, kind = memoryview(data), len(_PNG_START), b""
    while kind != b"IEND":
        stop = start + 8 + int.from_bytes(view[start : start + 4])
        kind = data[start + 4 : start + 8]
        if stop + 4 > len(data):
            raise ValueError("it ends early")
        if zlib.crc32(view[start + 4 : stop]) != int.from_bytes(view[stop : stop + 4]):
            raise ValueError("a checksum is wrong")
        start = stop + 4
    return pyspng.load(data, layout)


def _header(data: bytes) -> tuple[tuple[int, int], int]:
    if data.startswith(_PNG_START):
        return png_header(data)
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    return _checked_size(height, width), 8 if colours == "Gray" else 0


def _checked_size(height: int, width: int) -> tuple[int, int]:
    """Check the size in an image's header. Callers turn the ValueError into an error that names the file."""
    if not height * width:
        raise ValueError(f"its header claims {width}x{height} pixels")
    try:
        check_size(f"a frame of {width}x{height} pixels", height * width * _PIXEL_BYTES)
    except StreamtrainError as error:
        raise ValueError(str(error)) from None
    return height, width


def _check_same_size(size: tuple[int, int], frame: np.ndarray, label: str) -> None:
    if size != frame.shape[:2]:
        raise StreamtrainError(
            f"{label} has {size[1]}x{size[0]} pixels, but the first frame {frame.shape[1]}x{frame.shape[0]}"
        )
