"""Brings a camera's frame to the form that was recorded: from JPEG, BGR, or another size."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from streamtrain.data.resizing import is_mask, resized
from streamtrain.errors import StreamtrainError, import_package
from streamtrain.runtime.signature import InputPort

Crop = str | Sequence[int]  # `center`, or the left, top, width and height in pixels

_ASPECT_TOLERANCE = 0.01  # such as between 848x480 and 1280x720
_LONGEST_SIDE = 4096


def is_encoded(value: object) -> bool:
    """Whether a frame is a file's bytes. OpenCV and ROS give those as a flat uint8 array."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype == np.uint8
    return isinstance(value, bytes | bytearray | memoryview)


def has_colours(port: InputPort) -> bool:
    return port.layout in ("HWC", "CHW") and port.shape[port.layout.index("C")] == 3


def check_crop(port: InputPort, crop: Any) -> None:
    if isinstance(crop, str) and crop == "center":
        return
    is_box = (
        isinstance(crop, tuple | list) and len(crop) == 4 and all(isinstance(it, Integral) for it in crop)
    )
    if not is_box or min(crop[:2]) < 0 or min(crop[2:]) < 1:
        raise StreamtrainError(
            f"the crop of {port.name!r} must be 'center' or (left, top, width, height), not {crop!r}"
        )
    if not _same_aspect(port, crop[3], crop[2]):
        raise StreamtrainError(
            f"the crop of {port.name!r} is {crop[2]}x{crop[3]}, and must have the aspect ratio of the "
            f"recorded {_recorded_text(port)} frames"
        )


def decoded_jpeg(port: InputPort, data: Any) -> np.ndarray:
    """Decode a JPEG as training does, into the port's layout."""
    is_grey = port.layout == "HW" or port.shape[str(port.layout).index("C")] == 1
    if not (has_colours(port) or (is_grey and port.dtype == "uint8")) or is_mask(port.name):
        raise StreamtrainError(f"field {port.name!r} holds no photos, so give it as an array, not as bytes")
    simplejpeg = import_package("simplejpeg", "simplejpeg", "a JPEG frame")
    try:
        _check_sides(port, *simplejpeg.decode_jpeg_header(data := bytes(data))[:2])
        frame = simplejpeg.decode_jpeg(data, "GRAY" if is_grey else "RGB")
    except (ValueError, KeyError, IndexError) as error:
        raise StreamtrainError(
            f"field {port.name!r} holds bytes that are not a whole JPEG: {error}"
        ) from None
    if port.dtype != "uint8":
        if not port.high:
            raise StreamtrainError(f"the scale of {port.name!r} is not stored, so give it as an array")
        if port.low[0] < 0 or not 0 < port.high[0] <= 255:
            raise StreamtrainError(
                f"field {port.name!r} was from {port.low[0]:g} to {port.high[0]:g} in training, which a "
                "JPEG cannot be. Give it as an array."
            )
        frame = (frame / (255 if port.high[0] <= 1 else 1)).astype(port.dtype)
    return (
        frame[..., 0] if port.layout == "HW" else np.moveaxis(frame, 2, 0) if port.layout == "CHW" else frame
    )


def is_frame_of(port: InputPort, value: np.ndarray) -> bool:
    """Whether the value differs from the port's shape in its height and width at most."""
    axes = zip(port.layout or "", port.shape, value.shape, strict=False)
    return (
        bool(port.layout) and value.ndim == len(port.shape) and all(a == b for it, a, b in axes if it == "C")
    )


def fitted(port: InputPort, frame: np.ndarray, crop: Crop | None) -> np.ndarray:
    """Crop a frame as asked, and resize it to the recorded size. The model then shrinks it as in training."""
    layout, wanted = str(port.layout), _recorded_size(port)
    height, width = (frame.shape[layout.index(axis)] for axis in "HW")
    _check_sides(port, height, width)
    if crop is not None:
        left, top, width, height = _box(port, crop, height, width)
        frame = frame[(slice(None),) * layout.index("H") + np.s_[top : top + height, left : left + width]]
    elif not _same_aspect(port, height, width):
        raise StreamtrainError(
            f"field {port.name!r} has shape {frame.shape}, but one step of it is {port.shape}. A frame of "
            f"{width}x{height} has another aspect ratio than the recorded {_recorded_text(port)}, so it must "
            "be cropped to the same view. Give the policy crop='center', or a box."
        )
    if (height, width) == wanted:
        return frame
    return resized(frame, layout, wanted, is_mask(port.name)).astype(port.dtype, copy=False)


def _box(port: InputPort, crop: Crop, height: int, width: int) -> Sequence[int]:
    if isinstance(crop, str):
        rows, columns = _recorded_size(port)
        scale = min(height / rows, width / columns)
        rows, columns = max(1, round(rows * scale)), max(1, round(columns * scale))
        return (width - columns) // 2, (height - rows) // 2, columns, rows
    if crop[0] + crop[2] > width or crop[1] + crop[3] > height:
        raise StreamtrainError(
            f"the crop {tuple(crop)} of {port.name!r} does not fit in its frame of {width}x{height}"
        )
    return crop


def _check_sides(port: InputPort, height: int, width: int) -> None:
    longest = max(_LONGEST_SIDE, *port.shape)
    if not 0 < min(height, width) <= max(height, width) <= longest:
        raise StreamtrainError(
            f"field {port.name!r} is {width}x{height} pixels, and a side must be from 1 to {longest}"
        )


def _recorded_size(port: InputPort) -> tuple[int, int]:
    at = str(port.layout).index("H")
    return port.shape[at], port.shape[at + 1]


def _recorded_text(port: InputPort) -> str:
    return "{1}x{0}".format(*_recorded_size(port))


def _same_aspect(port: InputPort, height: int, width: int) -> bool:
    rows, columns = _recorded_size(port)
    return abs(width * rows / (height * columns) - 1) <= _ASPECT_TOLERANCE
