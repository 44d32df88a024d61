"""Turning a stored chunk into an array, with codecs from a fixed list and within a known size.

A header may name any codec that numcodecs knows, and one of those is pickle.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError, listing, require

_PURPOSE = "Reading Zarr"
_PREFIX = "imagecodecs_"
# imagecodecs decodes these, since it can be told the most bytes to produce.
_COMPRESSORS: dict[str, dict[str, Any]] = {
    "blosc": {"numthreads": 1},
    "bz2": {},
    "gzip": {},
    "lz4": {"header": True},
    "lzma": {},
    "zlib": {},
    "zstd": {},
}
_IMAGES: dict[str, dict[str, Any]] = {
    "imagecodecs_jpeg": {},
    "imagecodecs_jpeg2k": {"numthreads": 1},
    "imagecodecs_jpegxl": {"numthreads": 1},
    "imagecodecs_png": {},
    "imagecodecs_webp": {},
}
_FILTERS = ("adler32", "astype", "bitround", "crc32", "delta", "fixedscaleoffset", "fletcher32", "packbits",
            "quantize", "shuffle", "vlen-utf8")  # fmt: skip
_ALLOWED = {*_COMPRESSORS, *_IMAGES, *_FILTERS, *(_PREFIX + name for name in ("blosc", "zlib", "zstd"))}
_ALLOWED_V3 = {"blosc", "bytes", "crc32c", "gzip", "sharding_indexed", "transpose", "vlen-utf8", "zstd"}
_MOST_TEXT_BYTES = 64 * 2**20  # in one chunk
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # the sizes, decoded and stored
_JPEG2K_START = b"\xff\x4f\xff\x51"
_JPEG2K_HEADER = struct.Struct(">8xII24xH")  # width, height, channels


def check_codecs(codecs: list[dict[str, Any]], version: int, label: str) -> None:
    names: Iterable[str] = (codec["id"] for codec in codecs) if version == 2 else _v3_names(codecs)
    allowed = _ALLOWED if version == 2 else _ALLOWED_V3
    for name in names:
        if name not in allowed:
            why = "could run code" if "pickle" in str(name) else "is not supported"
            raise StreamtrainError(
                f"{label} asks for the codec {name!r}, which {why}. Allowed: {listing(sorted(allowed), 30)}"
            )


def decode_v2(
    data: Any, codecs: list[dict[str, Any]], shape: tuple[int, ...], dtype: np.dtype, order: Any
) -> np.ndarray:
    """Undo `codecs`, which are listed in the order of encoding."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    # A filter may have widened the items, or added a checksum.
    most = _MOST_TEXT_BYTES if dtype.hasobject else size + 1 if len(codecs) == 1 else 8 * size + 64
    for codec in reversed(codecs):
        name = codec["id"]
        if name in _IMAGES:
            data = _image(name, data, shape if order == "C" else shape[::-1], dtype)
        elif name in _FILTERS:
            if name == "vlen-utf8" and int.from_bytes(bytes(data[:4]), "little") != count:
                raise ValueError(f"it does not hold {count} texts")
            data = require("numcodecs", "zarr", _PURPOSE).get_codec(codec).decode(data)
        else:
            data = _decompress(name.removeprefix(_PREFIX), data, most)
    if dtype.hasobject:
        return np.asarray(data, object).reshape(shape, order=order)
    flat = data.reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
    if len(flat) != size:
        raise ValueError(f"it holds {len(flat):,} bytes, not {size:,}")
    return flat.view(dtype).reshape(shape, order=order)


def decode_v3(data: bytes, header: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    """Decode a Zarr 3 chunk. zarr gets an in-memory array of this one chunk, so it opens no file."""
    match header["codecs"]:  # the usual ones are decoded here, where their output has a limit
        case [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": name}] if (
            name in _COMPRESSORS
        ):
            if isinstance(header["data_type"], str):
                return decode_v2(
                    data, [{"id": name}], shape, np.dtype(header["data_type"]).newbyteorder("<"), "C"
                )
    zarr = require("zarr", "zarr", _PURPOSE)
    alone = {name: header[name] for name in ("data_type", "chunk_grid", "fill_value", "codecs")}
    alone |= {"zarr_format": 3, "node_type": "array", "shape": shape, "chunk_key_encoding": {"name": "v2"}}
    files = {"zarr.json": json.dumps(alone).encode(), ".".join("0" * len(shape)) or "0": data}
    buffer = zarr.core.buffer.default_buffer_prototype().buffer
    store = zarr.storage.MemoryStore({key: buffer.from_bytes(value) for key, value in files.items()})
    return np.asarray(zarr.open_array(store, mode="r", zarr_format=3)[...])


def _v3_names(codecs: list[dict[str, Any]]) -> Iterator[str]:
    for codec in codecs:
        yield codec["name"]
        for nested in ("codecs", "index_codecs"):
            yield from _v3_names(codec.get("configuration", {}).get(nested, []))


def _decompress(name: str, data: Any, most: int) -> Any:
    if name == "blosc":  # it trusts its header, and would read past the end of a truncated chunk
        size, stored = _BLOSC_HEADER.unpack_from(data)
        if stored > len(data) or size > most:
            raise ValueError(f"its header claims {stored:,} bytes that unpack to {size:,}")
        most = size
    decode = getattr(require("imagecodecs", "zarr", _PURPOSE), f"{name}_decode")
    return decode(data, out=most, **_COMPRESSORS[name])


def _image(name: str, data: bytes, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if name == "imagecodecs_jpeg2k":  # the others compare the header with `out` before they decode
        claimed = _JPEG2K_HEADER.unpack_from(data, data.index(_JPEG2K_START))
        if math.prod(claimed) != math.prod(shape):
            raise ValueError(f"its header claims an image of {'x'.join(map(str, claimed))}")
    out = np.empty([side for side in shape if side > 1], dtype)
    decode = getattr(require("imagecodecs", "zarr", _PURPOSE), f"{name.removeprefix(_PREFIX)}_decode")
    return decode(data, out=out, **_IMAGES[name])
