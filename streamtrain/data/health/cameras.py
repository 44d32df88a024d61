"""`frozen camera`: a picture that stays the same, or black, while the robot moves."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import Columns
from streamtrain.data.health.layout import Layout, Suspect, Suspects, read_blocks
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual

FEW_FRAMES, MANY_FRAMES = 9, 33  # compared in each episode; many where all are decoded anyway

_PIXELS, _CELL = 48, 3  # per side: the pixels that are kept, and those averaged to remove noise
_NOISE, _FLICKER, _BLACK = (
    6,
    0.9,
    12,
)  # in levels of 255: of one cell, of the whole picture, and the brightest
_NOISE_SHARE = 0.002  # of the range of a depth image or a mask
_LEAST_FRAMES, _LEAST_STEPS = 3, 10  # of a freeze that is not the whole episode
_PREVIEW_SIDE, _PREVIEW_NOISE = 4, 4  # cells, and levels of 255
_MOVED = 0.2  # of a field's usual spread
_LEAST_TRAVEL = 0.02  # in the field's units, and as a share of its magnitude; less is a sensor's noise


class SampledFrames(Column):
    """A camera's column that keeps a small copy of `count` evenly spaced frames when they are read."""

    def __init__(self, source: Column, layout: str, count: int) -> None:
        self.source, self.shape, self.dtype = source, source.shape, source.dtype
        self.is_plain = source.is_plain
        self.steps = sorted(
            {min(it * self.shape[0] // (count - 1), self.shape[0] - 1) for it in range(count)}
        )
        self._layout = layout
        self._kept: dict[int, np.ndarray] = {}

    def read_into(self, out: np.ndarray, start: int) -> None:
        self.source.read_into(out, start)
        for step in self.steps:
            if start <= step < start + len(out) and step not in self._kept:
                frame = out[step - start]
                frame = frame.transpose(1, 2, 0) if self._layout == "CHW" else np.atleast_3d(frame)
                rows, columns = _kept_pixels(frame.shape[0]), _kept_pixels(frame.shape[1])
                self._kept[step] = frame.take(rows, 0).take(columns, 1)

    def read_missing(self) -> None:
        for step in self.steps:
            if step not in self._kept:
                self.read(step, step + 1)

    def thumbnails(self) -> np.ndarray:
        """float32 `[frames, height, width, channels]`."""
        self.read_missing()
        frames = np.stack([self._kept[step] for step in self.steps], dtype=np.float32)
        rows = np.add.reduce([frames[:, offset::_CELL] for offset in range(_CELL)])
        cells = np.add.reduce([rows[:, :, offset::_CELL] for offset in range(_CELL)]) / _CELL**2
        return np.nan_to_num(cells, posinf=0, neginf=0) if self.dtype.kind == "f" else cells


@lru_cache
def _kept_pixels(side: int) -> np.ndarray:
    count = min(_PIXELS, side // _CELL * _CELL)
    return np.arange(count) * side // count


@lru_cache
def _area_weights(side: int) -> np.ndarray:
    """`[areas, side]`: multiplying by this averages the cells of each area of a preview."""
    areas = np.arange(side) * _PREVIEW_SIDE // side
    belongs = np.unique(areas)[:, None] == areas
    return belongs / belongs.sum(axis=1, keepdims=True)


def preview(thumbnails: np.ndarray, dtype: np.dtype) -> bytes:
    """The brightness of a few areas of the first and the last frame."""
    _, height, width, _ = thumbnails.shape
    grey = _area_weights(height) @ thumbnails[[0, -1]].mean(axis=3) @ _area_weights(width).T
    if dtype != np.uint8:
        grey = 255 * np.abs(grey) / (np.abs(grey).max() or 1)
    return grey.astype(np.uint8).tobytes()


def look_alike(one: bytes, other: bytes) -> bool:
    """Whether two previews differ by no more than lossy video explains."""
    pairs = zip(one, other, strict=True)
    return len(one) == len(other) and all(abs(mine - theirs) <= _PREVIEW_NOISE for mine, theirs in pairs)


class Comparison:
    """Compares the thumbnails of one camera, allowing for the noise of lossy video."""

    def __init__(self, thumbnails: np.ndarray, dtype: np.dtype) -> None:
        brightest = float(thumbnails.max())
        self._level = 1 / 255 if dtype.kind == "f" and brightest <= 1.5 else 1
        self._is_photo = thumbnails.shape[-1] == 3 or (dtype == np.uint8 and brightest > 32)
        self._range = brightest - float(thumbnails.min())

    def same(self, thumbnails: np.ndarray, others: np.ndarray) -> np.ndarray:
        changes = (thumbnails - others).reshape(len(thumbnails), thumbnails[:1].size or 1)
        largest = np.abs(changes).max(axis=1)
        if not self._is_photo:
            return largest <= _NOISE_SHARE * self._range
        return (largest <= _NOISE * self._level) & (np.abs(changes.mean(axis=1)) <= _FLICKER * self._level)

    def is_black(self, thumbnails: np.ndarray) -> bool:
        return bool(np.abs(thumbnails).max() <= _BLACK * self._level * self._is_photo)


def find(
    layout: Layout, field: str, frames: SampledFrames, thumbnails: np.ndarray, columns: Columns
) -> Iterator[Suspect]:
    steps = frames.steps
    comparison = Comparison(thumbnails, frames.dtype)
    first = last = start = 0
    for place in comparison.same(thumbnails[1:], thumbnails[:-1]).nonzero()[0].tolist():
        if place >= start:  # compare with the first frame, so that a slow change adds up
            same = comparison.same(thumbnails[place:], thumbnails[place])
            start = place + (len(same) if same.all() else int(same.argmin())) - 1
            first, last = (place, start) if start - place > last - first else (first, last)
    is_whole = last - first + 1 == len(steps)
    length = steps[last] - steps[first] + 1
    if last - first + 1 >= _LEAST_FRAMES and (is_whole or length >= _LEAST_STEPS) and layout.vectors:
        low, high, size = np.inf, -np.inf, len(layout.fields)
        for block in read_blocks(layout, columns, steps[first], steps[last] + 1):
            low, high = np.minimum(low, block.low), np.maximum(high, block.high)
        travel = _by_field(layout, np.broadcast_to(high - low, size))
        is_black = comparison.is_black(thumbnails[first : last + 1])
        yield Suspect(field, None, steps[first], length, (is_whole, is_black, *travel.tolist()))


def _by_field(layout: Layout, values: np.ndarray) -> np.ndarray:
    return np.array([np.linalg.norm(values[part]) for part in layout.vectors.values()])


def judge(layout: Layout, suspects: Suspects, usual: Usual) -> Iterator[Problem]:
    if not suspects or not usual.profiled:
        return
    spread, magnitude = _by_field(layout, usual.spread), _by_field(layout, usual.magnitude)
    least = np.maximum(_MOVED * spread, _LEAST_TRAVEL * np.maximum(1, magnitude))
    weights = np.array([layout.spec[name].size for name in layout.vectors]) * (spread > least)
    weights = weights if weights.any() else np.ones(len(weights))
    moving = [(key, it) for key, it in suspects if 2 * weights[it.figures[2:] > least].sum() >= weights.sum()]
    # A camera that is still for a part of most episodes does not see the robot there.
    partly = Counter(it.field for _, it in moving if not it.figures[0])
    for key, (field, _, step, length, (is_whole, is_black, *_), _) in moving:
        if is_whole or is_black or partly[field] <= max(1, len(usual.lengths) / 3):
            when = "throughout" if is_whole else f"from step {step} to {step + int(length) - 1}"
            message = f"{field!r} is {'black' if is_black else 'frozen'} {when}, while the robot moves"
            yield Problem(key, "frozen camera", field, message, step=step)
