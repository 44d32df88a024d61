"""Image augmentation, for training only."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from streamtrain.models.layers.core import serializable

_WHITE = 255.0
_LUMA = (0.299, 0.587, 0.114)


@serializable
class Augment(keras.Layer):
    """Randomly crops, shifts and recolours one camera's images, a list of `[B, T, height, width, channels]`.

    All steps and all images of a batch row get the same change, so motion is preserved and depth stays
    aligned with colour. Outside training, there is only a central crop.

    Args:
        size: height and width after the crop.
        shift: the largest shift in pixels. Edge pixels fill the gap.
        jitter: the largest relative change in brightness, contrast and saturation.
        coloured: which of the images are RGB, from 0 to 255.
    """

    def __init__(
        self, size: Sequence[int], shift: int, jitter: float, coloured: Sequence[bool], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.size = tuple(size)
        self.shift = shift
        self.jitter = jitter
        self.coloured = tuple(coloured)
        self.seeds = keras.random.SeedGenerator()

    def call(self, images: list[Any], training: bool = False) -> list[Any]:
        sides = images[0].shape[2:4]
        if not training:
            top, left = ((side - kept) // 2 for side, kept in zip(sides, self.size, strict=True))
            return [frames[:, :, top : top + self.size[0], left : left + self.size[1]] for frames in images]
        rows = tf.shape(images[0])[0]
        for axis, side, kept in zip((2, 3), sides, self.size, strict=True):
            if kept < side or self.shift:
                first = keras.random.randint(
                    (rows, 1), -self.shift, side - kept + self.shift + 1, seed=self.seeds
                )
                places = tf.clip_by_value(first + tf.range(kept), 0, side - 1)
                images = [tf.gather(frames, places, axis=axis, batch_dims=1) for frames in images]
        if self.jitter:
            factors = keras.random.uniform(
                (3, rows, 1, 1, 1, 1), 1 - self.jitter, 1 + self.jitter, seed=self.seeds
            )
            images = [
                _recoloured(frames, *tf.unstack(factors, 3)) if coloured else frames
                for frames, coloured in zip(images, self.coloured, strict=True)
            ]
        return [tf.ensure_shape(frames, [None, None, *self.size, frames.shape[-1]]) for frames in images]

    def compute_output_spec(self, images: list[Any], training: bool = False) -> list[Any]:
        return [keras.KerasTensor((*frames.shape[:2], *self.size, frames.shape[-1])) for frames in images]

    def get_config(self) -> dict[str, Any]:
        own = {"size": self.size, "shift": self.shift, "jitter": self.jitter, "coloured": self.coloured}
        return {**super().get_config(), **own}


def _recoloured(frames: Any, brightness: Any, contrast: Any, saturation: Any) -> Any:
    """Apply colour jitter. Contrast is relative to mid-grey, since a frame's mean would vary over time."""
    grey = tf.tensordot(frames, tf.constant(_LUMA), 1)[..., None]
    gain = brightness * contrast
    changed = frames * (gain * saturation) + (grey * (gain * (1 - saturation)) + _WHITE / 2 * (1 - contrast))
    return tf.clip_by_value(changed, 0.0, _WHITE)
