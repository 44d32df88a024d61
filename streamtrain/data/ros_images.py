"""Decodes ROS's Image and CompressedImage messages, for bags and for a live node alike."""

import struct
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError, import_package

# By encoding: the type of a value, the stored channels, and those to keep.
_PIXEL_FORMATS: dict[str, tuple[str, int, slice]] = {
    "rgb8": ("u1", 3, np.s_[:]),
    "rgba8": ("u1", 4, np.s_[:3]),
    **dict.fromkeys(("bgr8", "8uc3"), ("u1", 3, np.s_[::-1])),
    **dict.fromkeys(("bgra8", "8uc4"), ("u1", 4, np.s_[2::-1])),
    **dict.fromkeys(("mono8", "8uc1"), ("u1", 1, np.s_[:])),
    **dict.fromkeys(("mono16", "16uc1"), ("u2", 1, np.s_[:])),
    "32fc1": ("f4", 1, np.s_[:]),
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, np.s_[::-1])),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, np.s_[:])),
}
_RGB_OF_YUV = ((1.164, 1.164, 1.164), (0, -0.392, 2.017), (1.596, -0.813, 0))  # BT.601, video range
_DEPTH_HEADER = struct.Struct("<4xff")  # compressedDepth: how inverse depth was quantised
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MOST_IMAGE_PIXELS = 2**26


def decoded_ros_image(message: Any) -> np.ndarray:
    """The frame as `[H, W, C]`: RGB, or one channel. Depth keeps its unit, and is 0 where it is unknown."""
    try:
        return _raw_frame(message) if hasattr(message, "encoding") else _compressed_frame(message)
    except (ValueError, RuntimeError, KeyError, IndexError, struct.error) as error:
        raise StreamtrainError(f"an image cannot be decoded ({error})") from None


def _raw_frame(message: Any) -> np.ndarray:
    if message.encoding.lower() not in _PIXEL_FORMATS:
        raise ValueError(
            f"its encoding {message.encoding!r} is not supported. Record what image_proc makes of it"
        )
    kind, channels, kept = _PIXEL_FORMATS[message.encoding.lower()]
    dtype = np.dtype(kind).newbyteorder(">" if message.is_bigendian else "<")
    _check_pixels(message.height, message.width)
    rows = np.frombuffer(message.data, np.uint8).reshape(message.height, -1)  # each may end in padding
    pixels = np.ascontiguousarray(rows[:, : message.width * channels * dtype.itemsize]).view(dtype)
    frame = pixels.reshape(message.height, message.width, channels)[..., kept].astype(kind, copy=False)
    if channels == 2:
        colours = frame[..., 1].reshape(message.height, -1, 2).repeat(2, axis=1)
        yuv = np.dstack([frame[..., 0], colours]) - np.array([16, 128, 128], np.float32)
        return (yuv @ np.array(_RGB_OF_YUV, np.float32) + 0.5).clip(0, 255).astype(np.uint8)
    return np.where(np.isfinite(frame), frame, 0) if kind == "f4" else frame


def _compressed_frame(message: Any) -> np.ndarray:
    data, stated = bytes(message.data), message.format.lower()
    if data.startswith(b"\xff\xd8"):
        simplejpeg = import_package("simplejpeg", "simplejpeg", "a JPEG frame")
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        _check_pixels(height, width)
        frame = simplejpeg.decode_jpeg(data, "GRAY" if colours == "Gray" else "RGB")
    elif data.startswith(_PNG_SIGNATURE):
        frame = _png_frame(data)
    elif data.startswith(_PNG_SIGNATURE, _DEPTH_HEADER.size):
        frame = _png_frame(data[_DEPTH_HEADER.size :])
        if stated.startswith("32fc1"):
            scale, offset = _DEPTH_HEADER.unpack_from(data)
            with np.errstate(divide="ignore", invalid="ignore"):
                return np.where(frame > 0, scale / (frame.astype(np.float32) - offset), 0)
    else:
        raise ValueError(f"it is {message.format!r}, and neither a JPEG nor a PNG")
    # Such a publisher has given RGB to OpenCV, which takes it for BGR.
    return frame[..., ::-1] if "compressed rgb" in stated else frame


def _png_frame(data: bytes) -> np.ndarray:
    _check_pixels(*struct.unpack_from(">II", data, 16))
    frame = np.atleast_3d(import_package("pyspng", "pyspng", "a PNG frame").load(data))
    return frame[..., : 1 if frame.shape[2] < 3 else 3]  # without alpha


def _check_pixels(*sides: int) -> None:
    if not 0 < sides[0] * sides[1] <= _MOST_IMAGE_PIXELS:
        raise ValueError(f"it claims {sides[0] * sides[1]:,} pixels, and the limit is {_MOST_IMAGE_PIXELS:,}")
