"""The messages of openpi's websocket protocol: msgpack maps, in which an array is a map of its own."""

import array
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamtrain.data.text import text_of
from streamtrain.errors import StreamtrainError, import_package

OWN_KEY = "streamtrain"  # in a message, for what our client and our server add to the protocol
PROTOCOL_VERSION = 1  # of those additions
TOKEN_SCHEME = "Api-Key"

_DTYPE = re.compile(r"[<>|=]?\w{1,16}")
_MOST_ITEMS = 200_000  # in all lists and maps of a message, each of which takes far more memory than bytes


class Codec:
    def __init__(self) -> None:
        self._msgpack = import_package("msgpack", "msgpack", "a remote policy")

    def pack(self, message: Mapping[str, Any]) -> bytes:
        try:
            return self._msgpack.packb(message, default=_packed)
        except (TypeError, ValueError, OverflowError) as error:
            raise StreamtrainError(f"cannot send the observation: {error}") from None

    def unpack(self, data: bytes | str) -> dict[Any, Any]:
        if isinstance(data, str):
            raise StreamtrainError("a message must be binary msgpack, not text")
        room = _MOST_ITEMS

        def counted(items: Any) -> Any:
            nonlocal room
            if (room := room - len(items) - 1) < 0:
                raise ValueError(f"it has more than {_MOST_ITEMS:,} items. Send numbers as arrays")
            return _unpacked(items) if isinstance(items, dict) else items

        limits = {"max_array_len": _MOST_ITEMS, "max_map_len": _MOST_ITEMS, "max_ext_len": 0}
        try:
            message = self._msgpack.unpackb(data, object_hook=counted, list_hook=counted, **limits)
        except (ValueError, TypeError, KeyError, OverflowError, self._msgpack.UnpackException) as error:
            raise StreamtrainError(f"cannot read the message: {str(error) or 'it is not msgpack'}") from None
        if not isinstance(message, dict):
            raise StreamtrainError(f"a message must be a map of fields, not {type(message).__name__}")
        return message


def _packed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, array.array) and not hasattr(value, "__array__"):
        return None  # such as a ROS header, which the policy would ignore
    values = np.asarray(value)
    if values.dtype.kind not in "biuf":
        return text_of(values)
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    return {b"__ndarray__": True, b"data": data, b"dtype": values.dtype.str, b"shape": values.shape}


def _unpacked(items: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in items and b"__npgeneric__" not in items:
        return items
    if not isinstance(name := items.get(b"dtype"), str) or not _DTYPE.fullmatch(name) or b"data" not in items:
        raise ValueError("an array needs its data, and a dtype such as '<f4'")
    if (dtype := np.dtype(name)).kind in "SU":  # such as a prompt
        if b"__npgeneric__" in items:
            return text_of(items[b"data"])
        if not (isinstance(text := items[b"data"], bytes) and len(text) == dtype.itemsize):
            return None
        codec = "utf-8" if dtype.kind == "S" else "utf-32-be" if name[0] == ">" else "utf-32-le"
        return text.decode(codec, "replace").rstrip("\0")
    if dtype.kind not in "biuf":
        raise ValueError(f"an array must hold numbers, not {dtype}")
    if b"__npgeneric__" in items:
        return dtype.type(items[b"data"])
    shape, data = items.get(b"shape"), items[b"data"]
    is_shape = (
        isinstance(shape, list) and len(shape) <= 32 and all(type(it) is int and it >= 0 for it in shape)
    )
    if not (is_shape and isinstance(data, bytes)) or math.prod(shape or ()) * dtype.itemsize != len(data):
        raise ValueError(f"the data of an array of {dtype} does not fit its shape")
    return np.frombuffer(data, dtype).reshape(shape or ())
