"""Shrinks images in a loader, to the very pixels that the model's own layer gives."""

import copy
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import Columns, check_against
from streamtrain.data.fields import FieldSpec, Spec, image_layout, shrunk
from streamtrain.data.resizing import is_mask, resized
from streamtrain.storage.versions import Stamps

_BLOCK_BYTES = 4 << 20  # of full-size frames that are held at a time


@dataclass(frozen=True)
class Shrinking:
    """How one image field is shrunk. It keeps its layout, and its dtype apart from floats, which are float32.

    Attributes:
        nearest: take the nearest pixel, for segmentation masks, whose ids must not be averaged.
    """

    source: FieldSpec
    layout: str
    size: tuple[int, int]
    nearest: bool

    @property
    def result(self) -> FieldSpec:
        sides = dict(zip(self.layout, self.source.shape, strict=True)) | {
            "H": self.size[0],
            "W": self.size[1],
        }
        dtype = np.dtype(np.float32) if self.source.dtype.kind == "f" else self.source.dtype
        return FieldSpec(tuple(sides.values()), dtype)

    @property
    def changes_size(self) -> bool:
        return self.result.shape != self.source.shape

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        return resized(frame, self.layout, self.size, self.nearest)


def shrinkings(spec: Spec, longest: int) -> dict[str, Shrinking]:
    """How to bring each image field's longer side to at most `longest` pixels.

    Fields that are small enough are left out, apart from uint8 ones, which may be worth caching decoded.
    """
    found = {
        name: Shrinking(field, layout, shrunk(field, layout, longest), is_mask(name))
        for name, field in spec.items()
        if (layout := image_layout(name, field))
    }
    return {name: it for name, it in found.items() if it.changes_size or it.source.dtype == np.uint8}


class Shrinker:
    """Shrinks the cameras of an episode. A subclass may keep the results; this class keeps nothing."""

    def __init__(self, shrinkings: Mapping[str, Shrinking]) -> None:
        self.shrinkings = dict(shrinkings)

    def only(self, names: Container[str]) -> Self:
        fewer = copy.copy(self)
        fewer.shrinkings = {name: it for name, it in self.shrinkings.items() if name in names}
        return fewer

    def shrunk(self, name: str, source: Column) -> Column:
        shrinking = self.shrinkings[name]
        check_against({name: source}, {name: shrinking.source})
        return _Shrunk(source, shrinking) if shrinking.changes_size else source

    def lacks(self, key: str) -> bool:
        """Whether `store` might have anything to do for an episode."""
        return False

    def store(self, key: str, columns: Columns, stamps: Stamps) -> None:
        """Keep the shrunk frames of a formatted episode, which was opened from the files in `stamps`."""

    def cached(self, key: str, name: str, frames: Column) -> Column:
        """A column that is equal to the shrunk `frames`, and faster to read if they were stored."""
        return frames


class _Shrunk(Column):
    def __init__(self, source: Column, shrinking: Shrinking) -> None:
        self.source = source
        self.shrinking = shrinking
        self.shape = (source.shape[0], *shrinking.result.shape)
        self.dtype = shrinking.result.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        count = max(1, _BLOCK_BYTES // self.shrinking.source.step_bytes)
        for first in range(0, len(out), count):
            frames = self.source.read(start + first, start + min(first + count, len(out)))
            for row, frame in enumerate(frames, first):
                out[row] = self.shrinking(frame)
