"""A Zarr array as a column. A chunk is decoded once for all the episodes that share it."""

import json
import math
from itertools import product
from typing import Any

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.limits import check_claim, check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.spill import spill, spills
from streamtrain.formats.zarr.codecs import check_codecs, decode_v2, decode_v3
from streamtrain.formats.zarr.store import HEADERS, Store
from streamtrain.storage.files import LFS_START
from streamtrain.storage.lru import Lru

_LARGEST_IN_MEMORY = 24 * 2**20  # Push-T's chunks of images take 18 MB
_ENTRY_BYTES = 600  # of the key and the array object
_TEXT_BYTES = 100  # a guess, for weighing

_chunks = Lru(64 * 2**20)


class ZarrArray(Column):
    """All rows of an array. It holds only its header, so it can be pickled.

    Args:
        fill_missing: whether an absent chunk stands for the fill value, rather than being an error.
    """

    def __init__(self, store: Store, node: str, header: dict[str, Any], fill_missing: bool) -> None:
        self.store = store
        self.node = node
        self.header = header
        self.fill_missing = fill_missing
        self.version = header["zarr_format"]
        self.shape = _sizes(header["shape"], 0)
        if self.version == 2:
            self.chunks = _sizes(header["chunks"], 1)
            self.stored = np.dtype(header["dtype"] if isinstance(header["dtype"], str) else "V")
            self.codecs = [codec for codec in (*(header.get("filters") or ()), header["compressor"]) if codec]
            self.separator, self.key_start = header.get("dimension_separator") or ".", []
        else:
            self.chunks = _sizes(header["chunk_grid"]["configuration"]["chunk_shape"], 1)
            self.stored = _v3_dtype(header["data_type"])
            self.codecs = header["codecs"]
            encoding = header["chunk_key_encoding"]
            self.key_start = ["c"] if encoding["name"] == "default" else []
            self.separator = encoding.get("configuration", {}).get(
                "separator", "/" if self.key_start else "."
            )
        label = store.name(node)
        check_codecs(self.codecs, self.version, label)
        if len(self.chunks) != len(self.shape) or self.separator not in (".", "/"):
            raise ValueError("its chunks do not fit its shape")
        if self.stored.kind not in "biufSUO" or not self.stored.itemsize:
            raise StreamtrainError(f"{label} holds neither numbers nor text")
        check_size(f"a chunk of {label}", math.prod(self.chunks) * self.stored.itemsize)
        if not math.prod(self.shape):  # otherwise its chunks must be there
            check_claim(label, self.shape, self.stored.itemsize, 0)
        self.dtype = self.stored.newbyteorder("=")

    def read_into(self, out: np.ndarray, start: int) -> None:
        if not self.shape:
            out[...] = self._rows((), 0, 1)
            return
        height, stop = self.chunks[0], start + len(out)
        across = [range(0, side, step) for side, step in zip(self.shape[1:], self.chunks[1:], strict=True)]
        for top in range(start - start % height, stop, height):
            low, high = max(start, top), min(stop, top + height)
            for corner in product(*across):
                place = [slice(at, at + step) for at, step in zip(corner, self.chunks[1:], strict=True)]
                target = out[low - start : high - start, *place]
                index = tuple(at // step for at, step in zip((top, *corner), self.chunks, strict=True))
                # Chunks at the edges are stored at full size.
                target[...] = self._rows(index, low - top, high - top)[*map(slice, target.shape)]

    def _rows(self, index: tuple[int, ...], start: int, stop: int) -> np.ndarray:
        """Rows of one chunk."""
        key = f"{self.node}/{self.separator.join([*self.key_start, *map(str, index)]) or '0'}"
        shape = (stop - start, *self.chunks[1:])
        version = self.store.version(key)
        if version is None:
            return np.broadcast_to(self._fill(key), shape)
        identity = version, self.chunks, self.stored
        if (chunk := _chunks.get(identity)) is not None:
            return chunk[start:stop]
        if spilled := spills.get(identity):
            row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
            return spilled.read(start * row_bytes, stop * row_bytes).view(self.dtype).reshape(shape)
        chunk = np.atleast_1d(self._decode(key))
        if stop - start == len(chunk):  # read whole, like a single frame; caching it would evict shared ones
            return chunk
        if self.stored.hasobject:
            _chunks.put(identity, chunk, chunk.size * _TEXT_BYTES)
        elif chunk.nbytes <= _LARGEST_IN_MEMORY:
            _chunks.put(identity, chunk, chunk.nbytes + _ENTRY_BYTES)
        else:
            spill(identity, [np.ascontiguousarray(chunk, self.dtype).data])
        return chunk[start:stop]

    def _decode(self, key: str) -> np.ndarray:
        data = _read(self.store, key)
        try:
            if self.version == 2:
                return decode_v2(data, self.codecs, self.chunks, self.stored, self.header.get("order", "C"))
            return decode_v3(data, self.header, self.chunks).astype(self.stored, copy=False)
        except StreamtrainError:
            raise
        except Exception as error:  # every codec has exceptions of its own
            raise StreamtrainError(
                f"the chunk {self.store.name(key)} is truncated or damaged ({error})"
            ) from None

    def _fill(self, key: str) -> np.ndarray:
        if not self.fill_missing:
            raise StreamtrainError(
                f"the chunk {self.store.name(key)} is missing, so the copy seems incomplete. If its writer "
                "left out chunks that hold only the fill value, use --format-options missing_chunks=fill."
            )
        value = self.header.get("fill_value")
        return np.array(value or 0 if self.dtype.kind in "biuf" else "").astype(self.dtype)


def open_array(store: Store, node: str, fill_missing: bool = False) -> ZarrArray | None:
    """The array at `node`, or None if that is a group."""
    key = next((f"{node}/{name}" for name in HEADERS if store.version(f"{node}/{name}")), None)
    if key is None:
        raise StreamtrainError(
            f"{store.name(node)}/.zarray is missing. Were hidden files left out of the copy?"
        )
    try:
        header = json.loads(_read(store, key))
        return None if header.get("node_type") == "group" else ZarrArray(store, node, header, fill_missing)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, SyntaxError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StreamtrainError(
            f"{store.name(key)} is truncated or damaged, or not a Zarr header ({cause})"
        ) from None


def _read(store: Store, key: str) -> bytes:
    data = store.read(key)
    if data.startswith(LFS_START):
        raise StreamtrainError(
            f"{store.name(key)} is a Git LFS pointer, not the data. Fetch it with: git lfs pull"
        )
    if not data:
        raise StreamtrainError(f"{store.name(key)} is empty (0 bytes)")
    return data


def _sizes(listed: Any, least: int) -> tuple[int, ...]:
    if not all(type(size) is int and least <= size < 2**62 for size in listed):
        raise ValueError(f"{listed} is not a shape")
    return tuple(listed)


def _v3_dtype(kind: Any) -> np.dtype:
    if isinstance(kind, str):
        return np.dtype(object if kind == "string" else kind)
    if kind["name"] == "fixed_length_utf32":
        return np.dtype(f"U{kind['configuration']['length_bytes'] // 4}")
    return np.dtype("V")
