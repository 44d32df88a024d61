"""The columns of a TFDS record, decoded as its features declare."""

import math
import zlib
from abc import abstractmethod

import numpy as np
import simplejpeg

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.limits import MAX_PIXELS, check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.columns import as_text
from streamtrain.formats.filetypes.images import (
    JPEG_START,
    ROWS_AT_ONCE,
    as_frames,
    decode_grey,
    decode_rgb,
    decode_words,
    png_header,
)
from streamtrain.formats.filetypes.tfrecord import Example, Kind
from streamtrain.formats.rlds.features import Feature

_JPEG_COLOURS = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_VALUES_AT_ONCE = 2**20  # integers are 8 bytes each until they are given their dtype
_MOST_INFLATED = 1032  # zlib cannot shrink anything by a larger factor


def count_items(example: Example, key: str, feature: Feature) -> int | None:
    """The length of a feature's sequence; None where the record alone does not tell it."""
    if feature.sequences != 1 or key not in example.lists or min(feature.shape, default=1) < 1:
        return None
    if feature.encoding != "none":
        return example.values(key, Kind.BYTES).shape[0]
    return example.values(key, _stored_kind(feature)).shape[0] // math.prod(feature.shape)


def feature_column(example: Example, key: str, feature: Feature, rows: int, per_step: bool) -> Column:
    """A feature as `rows` rows: the steps, or a single row for a value of the whole episode."""
    label = f"{example.record.label}, field {key!r}"
    if feature.sequences < 2:
        if per_step or not feature.sequences:
            return _items(example, key, feature, rows, label)
        count = count_items(example, key, feature) or 0
        return _Grouped(_items(example, key, feature, count, label), 1, (count,))
    # Nested sequences are stored flat, with the length of each inner one.
    sides, items = [], None
    for level in range(feature.sequences - 1):
        lengths = example.values(f"{key}/ragged_row_lengths_{level}", Kind.INTEGERS).read()
        if items is None:
            items = rows if per_step else len(lengths)
            sides += [] if per_step else [items]
        if len(lengths) != items or len(set(lengths.tolist())) > 1 or (lengths < 0).any():
            raise StreamtrainError(
                f"{label} holds sequences of differing lengths, so its steps differ in shape"
            )
        sides.append(int(lengths[0]) if items else 0)
        items *= sides[-1]
    flat = _items(example, key, feature, items or 0, label, "/ragged_flat_values")
    return _Grouped(flat, rows, tuple(sides))


def _items(example: Example, key: str, feature: Feature, count: int, label: str, ending: str = "") -> Column:
    if feature.encoding not in ("none", "bytes", "zlib", "image"):
        raise StreamtrainError(f"{label} is stored as {feature.encoding}, which cannot be read")
    if feature.encoding == "none":
        values = example.values(key + ending, _stored_kind(feature))
        shape = _resolved_shape(feature.shape, values.shape[0], count, label)
        if feature.dtype != "string":
            return _Grouped(values, count, shape, _dtype(feature, label))
        frames = as_frames(values, label, False) if count and not shape else None
        return frames or _Grouped(as_text(values), count, shape)
    shape, has_shapes = feature.shape, feature.encoding != "image" and feature.shape.count(-1) > 1
    values = example.values(f"{key}/value{ending}" if has_shapes else key + ending, Kind.BYTES)
    if values.shape[0] != count:
        raise StreamtrainError(f"{label} has {values.shape[0]} rows where {count} are expected")
    if not count:
        return ArrayColumn(np.zeros((0, *(max(side, 0) for side in shape)), _dtype(feature, label)))
    if has_shapes:
        shapes = example.values(f"{key}/shape{ending}", Kind.INTEGERS).read()
        shape = tuple(shapes[: len(shape)].tolist())
        if shapes.tolist() != list(shape) * count:
            raise StreamtrainError(f"the steps of {label} differ in shape")
    dtype = _dtype(feature, label)
    if feature.encoding == "image":
        return _Images(values, shape, dtype, label)
    return _Tensors(values, shape, dtype, label, feature.encoding == "zlib")


def _stored_kind(feature: Feature) -> Kind:
    if feature.dtype == "string":
        return Kind.BYTES
    return Kind.FLOATS if "float" in feature.dtype else Kind.INTEGERS


def _dtype(feature: Feature, label: str) -> np.dtype:
    if feature.dtype == "bfloat16" and feature.encoding == "none":
        return np.dtype(np.float32)
    if feature.dtype not in np.sctypeDict or np.dtype(feature.dtype).kind not in "biuf":
        raise StreamtrainError(f"{label} has the dtype {feature.dtype}, which cannot be read")
    return np.dtype(feature.dtype)


def _resolved_shape(shape: tuple[int, ...], values: int, items: int, label: str) -> tuple[int, ...]:
    """The shape of one item, with an unknown side worked out from the number of values."""
    others = items * math.prod(side for side in shape if side >= 0)
    resolved = tuple(side if side >= 0 else values // max(others, 1) for side in shape)
    if items * math.prod(resolved) != values:
        raise StreamtrainError(f"{label} holds {values} values, which are not {items} of shape {list(shape)}")
    return resolved


class _Grouped(Column):
    """A column whose rows are taken `sides` at a time, and perhaps given another dtype."""

    def __init__(
        self, flat: Column, rows: int, sides: tuple[int, ...], dtype: np.dtype | None = None
    ) -> None:
        self.flat = flat
        self.per_row = math.prod(sides)
        self.shape = (rows, *sides, *flat.shape[1:])
        self.dtype = flat.dtype if dtype is None else dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        items, first = out.reshape(-1, *self.flat.shape[1:]), start * self.per_row
        if self.dtype == self.flat.dtype:
            return self.flat.read_into(items, first)
        for top in range(0, len(items), _VALUES_AT_ONCE):
            part = items[top : top + _VALUES_AT_ONCE]
            with np.errstate(all="ignore"):  # a signalling NaN is reported later, as any NaN is
                part[...] = self.flat.read(first + top, first + top + len(part))


class _Encoded(Column):
    """Rows that are each stored as one byte string."""

    def __init__(self, source: Column, shape: tuple[int, ...], dtype: np.dtype, label: str) -> None:
        self.source = source
        self.dtype = dtype
        self.label = label
        if -1 in shape:
            try:
                shape = self.measure(source.read(0, 1)[0], shape)
            except (ValueError, zlib.error) as error:
                raise self._damaged(0, error) from None
        check_size(f"one step of {label}", math.prod(shape) * dtype.itemsize)
        self.shape = (source.shape[0], *shape)

    @abstractmethod
    def measure(self, data: bytes, declared: tuple[int, ...]) -> tuple[int, ...]:
        """The declared shape, with its unknown sides taken from one row."""

    @abstractmethod
    def decode(self, data: bytes, out: np.ndarray) -> None:
        """Fill one row, or raise ValueError."""

    def read_into(self, out: np.ndarray, start: int) -> None:
        for top in range(0, len(out), ROWS_AT_ONCE):
            stop = min(top + ROWS_AT_ONCE, len(out))
            for row, data in enumerate(self.source.read(start + top, start + stop), top):
                try:
                    self.decode(data, out[row, ...])
                except (ValueError, RuntimeError, zlib.error) as error:
                    raise self._damaged(start + row, error) from None

    def _damaged(self, row: int, error: Exception) -> StreamtrainError:
        return StreamtrainError(f"{self.label}, step {row} cannot be decoded ({error})")


class _Tensors(_Encoded):
    def __init__(
        self, source: Column, shape: tuple[int, ...], dtype: np.dtype, label: str, packed: bool
    ) -> None:
        self.packed = packed
        super().__init__(source, shape, dtype, label)

    def measure(self, data: bytes, declared: tuple[int, ...]) -> tuple[int, ...]:
        size = len(data)
        if self.packed:  # a slice at a time, so that the limit is checked before memory is allocated
            inflater, size, step = zlib.decompressobj(), 0, 2**24 // _MOST_INFLATED
            for top in range(0, len(data), step):
                size += len(inflater.decompress(data[top : top + step]))
                check_size(f"one step of {self.label}", size)
        return _resolved_shape(declared, size // self.dtype.itemsize, 1, self.label)

    def decode(self, data: bytes, out: np.ndarray) -> None:
        if self.packed:
            inflater = zlib.decompressobj()
            data = inflater.decompress(data, out.nbytes + 1)
            if len(data) <= out.nbytes and not inflater.eof:
                raise ValueError("it ends early")
        if len(data) != out.nbytes:
            raise ValueError(f"it does not hold the {out.nbytes} bytes of {self.dtype}{list(out.shape)}")
        out[...] = np.frombuffer(data, self.dtype.newbyteorder("<")).reshape(out.shape)


class _Images(_Encoded):
    """JPEGs and PNGs, with the declared number of channels whatever each of them stores."""

    def measure(self, data: bytes, declared: tuple[int, ...]) -> tuple[int, ...]:
        size, grey = self._header(data)
        return (*size, *(side if side > 0 else 1 if grey else 3 for side in declared[2:]))

    def decode(self, data: bytes, out: np.ndarray) -> None:
        size, grey = self._header(data)
        if size != out.shape[:2]:
            raise ValueError(f"it has {size[1]}x{size[0]} pixels, not those of the shape {list(out.shape)}")
        out = out.reshape(*size, -1)
        channels = out.shape[2]
        if self.dtype == np.float32 and channels == 1:  # the four bytes of a pixel are one float
            out[..., 0] = decode_words(data, "<").view("<f4")
        elif data.startswith(JPEG_START) and self.dtype == np.uint8 and channels in _JPEG_COLOURS:
            simplejpeg.decode_jpeg(data, _JPEG_COLOURS[channels], buffer=out)
        elif self.dtype == np.uint8 and channels == 3:
            decode_rgb(data, out)
        elif self.dtype == np.uint8 and channels == 4:
            out[...] = decode_words(data, "<")[..., None].view(np.uint8)
        elif grey and channels == 1:
            out[..., 0] = decode_grey(data)
        else:
            raise ValueError(f"this image cannot be read as {channels} channel(s) of {self.dtype}")

    @staticmethod
    def _header(data: bytes) -> tuple[tuple[int, int], bool]:
        if not data.startswith(JPEG_START):
            size, grey_bits = png_header(data)
            return size, bool(grey_bits)
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if height * width > MAX_PIXELS:
            raise ValueError(f"its header claims {width}x{height} pixels; the limit is {MAX_PIXELS:,}")
        return (height, width), colours == "Gray"
