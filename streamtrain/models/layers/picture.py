"""The layers that bring a camera's images to the size, layout and scale that the network works on."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.resizing import TOTAL, taps
from streamtrain.data.shrinking import Shrinking
from streamtrain.models.compat import consumers
from streamtrain.models.layers.core import fold, serializable, unfold

_BRIGHTNESS_GAIN, _COLOUR_GAIN, _MEAN_GAIN = 5.0, 20.0, 0.5  # for pixels from 0 to 1


@serializable
class Picture(keras.Layer):
    """Converts and resizes images of any layout and dtype to float `[B, T, height, width, channels]`.

    Args:
        nearest: for segmentation masks, whose ids must not be interpolated.
        antialias: average over areas, exactly as `data/resizing.py` does, instead of sampling bilinearly.
    """

    def __init__(
        self,
        layout: str,
        size: tuple[int, int],
        nearest: bool = False,
        antialias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.layout = layout
        self.size = tuple(size)
        self.nearest = nearest
        self.antialias = antialias

    def call(self, inputs: Any) -> Any:
        frames = fold(inputs)
        # On a CPU, uint8 is resized as it is, so that no large float copy is made. A GPU cannot do that.
        if frames.dtype != tf.uint8 or self.antialias or tf.config.get_visible_devices("GPU"):
            frames = tf.cast(frames, tf.float32)
        if self.layout == "HW":
            frames = frames[..., None]
        elif self.layout == "CHW":
            frames = tf.transpose(frames, [0, 2, 3, 1])
        if self.antialias:
            for axis, side in enumerate(self.size, 1):
                frames = self._shrunk(frames, axis, side, rounds=not inputs.dtype.is_floating)
        elif tuple(frames.shape[1:3]) != self.size:
            frames = tf.image.resize(frames, self.size, "nearest" if self.nearest else "bilinear")
        return unfold(tf.cast(frames, tf.float32), inputs)

    def _shrunk(self, frames: Any, axis: int, side: int, rounds: bool) -> Any:
        if frames.shape[axis] == side:
            return frames
        parts = []
        for places, weights in zip(*taps(frames.shape[axis], side, self.nearest), strict=True):
            share = (weights / TOTAL).astype(np.float32).reshape(-1, *[1] * (3 - axis))
            parts.append(tf.gather(frames, places.astype(np.int32), axis=axis) * share)
        total = sum(parts[1:], parts[0])
        return tf.floor(total + 0.5) if rounds else total

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        channels = {"HW": 1, "CHW": input_shape[2], "HWC": input_shape[-1]}[self.layout]
        return (*input_shape[:2], *self.size, channels)

    def get_config(self) -> dict[str, Any]:
        own = {"layout": self.layout, "size": self.size, "nearest": self.nearest, "antialias": self.antialias}
        return {**super().get_config(), **own}


@serializable
class ColourContrast(keras.Layer):
    """Scales `[B, T, height, width, 3]` pixels from 0 to `white`, so that small objects stand out.

    Differences from the frame's mean are amplified, and those in colour more than those in brightness, which
    most of a scene's variance is in. The mean is kept at a small scale, so no information is lost.
    """

    def __init__(self, white: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.white = white

    def call(self, inputs: Any) -> Any:
        grey, same = np.full((3, 3), 1 / 3, np.float32), np.eye(3, dtype=np.float32)
        matrix = (_BRIGHTNESS_GAIN * grey + _COLOUR_GAIN * (same - grey)) / self.white
        frames = fold(inputs)
        # Whole rows are reduced and broadcast, which is several times as fast as single pixels.
        mean = tf.reduce_mean(tf.reduce_mean(frames, 1), 1)
        offset = (mean / self.white - 0.5) * _MEAN_GAIN - tf.matmul(mean, matrix)
        rows = tf.reshape(tf.matmul(tf.reshape(frames, [-1, 3]), matrix), [-1, *frames.shape[1:]])
        return unfold(rows + tf.tile(offset[:, None, None], [1, 1, frames.shape[2], 1]), inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "white": self.white}


def only_shrinks(tensor: keras.KerasTensor | None, shrinking: Shrinking | None) -> bool:
    """Whether a model's input goes to one `Picture` that does what `shrinking` does, and nowhere else."""
    found = [] if tensor is None else consumers(tensor)
    if not (shrinking and len(found) == 1 and isinstance(layer := found[0], Picture) and layer.antialias):
        return False
    return (layer.layout, layer.size, layer.nearest) == (shrinking.layout, shrinking.size, shrinking.nearest)
