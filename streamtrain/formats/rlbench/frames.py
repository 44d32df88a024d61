"""RLBench's folders of PNG frames: colour, depth and masks."""

import os
import re
from collections.abc import Callable

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.errors import StreamtrainError
from streamtrain.formats.filetypes import images
from streamtrain.storage.files import list_folder
from streamtrain.storage.versions import note_listing

_FRAME = re.compile(r"(?P<prefix>(?:rgb|depth|mask)_)?(?P<number>[0-9]+)(?P<suffix>\.png)", re.IGNORECASE)
_DEPTH_STEPS = np.float32(2**24 - 1)
_GREY_DEPTH_STEPS = np.float32(1000)


def frames(episode: str, length: int, name: str) -> Column:
    """The folder `name`, such as `front_rgb`, of an episode with `length` steps."""
    path_of = _paths(os.path.join(episode, name, ""), length)
    if name.endswith("_rgb"):
        return images.PngFiles(path_of, length, (3,), np.dtype(np.uint8), images.decode_rgb)
    if name.endswith("_depth"):
        return images.PngFiles(path_of, length, (), np.dtype(np.float32), _decode_depth)
    return images.PngFiles(path_of, length, (), np.dtype(np.int32), _decode_mask)


def has_frames(folder: str) -> bool:
    try:
        return any(_FRAME.fullmatch(name) for name, _ in list_folder(folder))
    except StreamtrainError:
        return True  # so that the error is reported if the camera is asked for


class Metres(Column):
    """Depth as a distance, from its fraction of the way between each step's clipping planes."""

    def __init__(self, depth: Column, near: Column, far: Column) -> None:
        self.depth = depth
        self.planes = near, far
        self.shape = depth.shape
        self.dtype = depth.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        near, far = (plane.read(start, start + len(out)).reshape(-1, 1, 1) for plane in self.planes)
        self.depth.read_into(out, start)
        out *= far - near
        out += near


def _paths(folder: str, length: int) -> Callable[[int], str]:
    note_listing(folder)
    matches = [match for name, _ in list_folder(folder) if (match := _FRAME.fullmatch(name))]
    matches.sort(key=lambda match: int(match["number"]))
    if len(matches) == length:  # however they are numbered
        return lambda row: folder + matches[row][0]
    if not matches:
        raise StreamtrainError(f"{folder} holds no frames")
    if len(matches) > length:
        raise StreamtrainError(f"{folder} has more frames than the {length} steps of its episode")
    if int(matches[-1]["number"]) >= length:
        raise StreamtrainError(f"{folder} has {len(matches)} frames, but its episode has {length} steps")
    # Some frames are missing. Reading one raises an error that names its file.
    prefix, number, suffix = matches[0].groups("")
    digits = len(number) if number.startswith("0") else 1
    return lambda row: f"{folder}{prefix}{row:0{digits}}{suffix}"


def _decode_depth(data: bytes, out: np.ndarray) -> None:
    """Decode depth: 24 bits with red as the high byte or, before 2021, thousandths in a greyscale image."""
    if images.png_header(data)[1]:
        out[...] = images.decode_grey(data)
        out /= _GREY_DEPTH_STEPS
    else:
        out[...] = images.decode_words(data, ">") >> 8
        out /= _DEPTH_STEPS


def _decode_mask(data: bytes, out: np.ndarray) -> None:
    """Decode a mask: 24 bits with red as the low byte, the reverse of depth."""
    grey = images.png_header(data)[1]
    out[...] = images.decode_grey(data) if grey else images.decode_words(data, "<") & 0xFFFFFF
