"""The default encoders of one step of a camera or a grid. A `sentence`, if there is one, conditions them."""

from typing import Any

import keras
from keras import layers

from streamtrain.models.blueprint import CAMERA_FEATURES
from streamtrain.models.layers.keypoints import Keypoints
from streamtrain.models.layers.language import Film

_LAST_MAP_SIDE = 6  # a camera's feature map is halved until its longer side is at most this
_FIRST_MAP_SIDE = 22  # roughly, for keypoints
_RESIDUAL_BLOCKS, _RESIDUAL_VARIANCE = 2, 0.2  # each starts by changing its input only a little
_KEYPOINTS = 32
_BATCH_NORM_MOMENTUM = 0.9  # with Keras's 0.99, a short run would end with its initial statistics
_KEYPOINT_GAIN = 3.0  # so that positions vary about as much as normalised vectors do


def _convolution(filters: int, size: int, stride: int, batch_norm: bool, **options: Any) -> list[keras.Layer]:
    """The layers of a convolution that ends in a ReLU."""
    if not batch_norm:
        return [layers.Conv2D(filters, size, strides=stride, padding="same", activation="relu", **options)]
    return [
        layers.Conv2D(filters, size, strides=stride, padding="same", use_bias=False, **options),
        layers.BatchNormalization(momentum=_BATCH_NORM_MOMENTUM),
        layers.ReLU(),
    ]


def _conditioned(maps: Any, sentence: Any) -> Any:
    return maps if sentence is None else Film()([maps, sentence])


def _through(stack: list[keras.Layer], x: Any) -> Any:
    for layer in stack:
        x = layer(x)
    return x


def _ending() -> list[keras.Layer]:
    return [layers.Flatten(), layers.Dense(CAMERA_FEATURES), layers.LayerNormalization(), layers.ReLU()]


def flattening_encoder(frame: Any, sentence: Any, batch_norm: bool, name: str) -> keras.Model:
    convolutions, side = [_convolution(32, 5, 2, batch_norm)], -(-max(frame.shape[1:3]) // 2)
    while side > _LAST_MAP_SIDE:
        convolutions.append(_convolution(64, 3, 2, batch_norm))
        side = -(-side // 2)
    if sentence is None:
        return keras.Sequential(
            [frame, *(it for stack in convolutions for it in stack), *_ending()], name=name
        )
    maps = frame
    for stack in convolutions:
        maps = _conditioned(_through(stack, maps), sentence)
    return keras.Model([frame, sentence], _through(_ending(), maps), name=name)


def keypoint_encoder(frame: Any, sentence: Any, batch_norm: bool, name: str) -> keras.Model:
    """An encoder that gives positions, which is what manipulation needs and few demonstrations can teach."""
    patch = max(1, round(max(frame.shape[1:3]) / _FIRST_MAP_SIDE))
    maps = frame
    for shape in ((32, patch, patch), (48, 3, 2)):
        maps = _through(_convolution(*shape, batch_norm, kernel_initializer="he_normal"), maps)
    for _ in range(_RESIDUAL_BLOCKS):
        small = keras.initializers.VarianceScaling(_RESIDUAL_VARIANCE)
        change = layers.Conv2D(48, 3, padding="same", kernel_initializer=small)(maps)
        maps = layers.ReLU()(_conditioned(layers.Add()([maps, change]), sentence))
    maps = layers.Conv2D(_KEYPOINTS, 1, kernel_initializer="he_normal")(maps)
    points = layers.Rescaling(_KEYPOINT_GAIN)(Keypoints()(maps))
    return keras.Model(frame if sentence is None else [frame, sentence], points, name=name)


def grid_encoder(cells: Any, sentence: Any, name: str) -> keras.Model:
    maps = layers.ReLU()(_conditioned(layers.Conv2D(32, 1)(cells), sentence))
    maps = layers.ReLU()(_conditioned(layers.Conv2D(32, 1)(maps), sentence))
    for _ in range(2):
        maps = layers.Add()([maps, layers.Conv2D(32, 3, padding="same", activation="relu")(maps)])
    return keras.Model(cells if sentence is None else [cells, sentence], _through(_ending(), maps), name=name)
