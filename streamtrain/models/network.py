"""The default network: an encoder per camera, one for the vectors, a memory, and the heads."""

from typing import Any

import keras
import numpy as np
from keras import layers

from streamtrain.models.blueprint import CAMERA_FEATURES, Blueprint, cameras, whitening
from streamtrain.models.layers.core import FrameHistory, PerStep
from streamtrain.models.layers.keypoints import Keypoints
from streamtrain.models.layers.state import StateDropout

_MEMORIES = {"lstm": layers.LSTM, "gru": layers.GRU}
_LAST_MAP_SIDE = 6  # a camera's feature map is halved until its longer side is at most this
_FIRST_MAP_SIDE = 22  # roughly, for keypoints
_RESIDUAL_BLOCKS, _RESIDUAL_VARIANCE = 2, 0.2  # each starts by changing its input only a little
_KEYPOINTS = 32
_BATCH_NORM_MOMENTUM = 0.9  # with Keras's 0.99, a short run would end with its initial statistics
_KEYPOINT_GAIN = 3.0  # so that positions vary about as much as normalised vectors do


def build_network(blueprint: Blueprint) -> keras.Model:
    """The network that `fit` trains unless it is given another, shaped by `blueprint.settings`."""
    settings = blueprint.settings
    parts = [_camera(blueprint, names) for names in cameras(blueprint.pictures)]
    if blueprint.vectors:
        vector = _vectors(blueprint)
        for width in filter(None, settings.dense):
            vector = layers.Dense(width, activation="relu", name=blueprint.layer_name("dense"))(vector)
        parts.append(vector)
    features = _joined(blueprint, "features", parts)
    for _ in range(settings.layers):
        if settings.dropout:
            features = layers.Dropout(settings.dropout, name=blueprint.layer_name("dropout"))(features)
        if settings.memory == "none":
            layer = layers.Dense(settings.units, activation="relu", name=blueprint.layer_name("hidden"))
        else:
            name = blueprint.layer_name(settings.memory)
            layer = _MEMORIES[settings.memory](settings.units, return_sequences=True, name=name)
        features = layer(features)
        if settings.memory_span and settings.memory != "none":
            _start_remembering(layer, settings.memory_span)
    return blueprint.model(features)


def _start_remembering(layer: Any, span: int) -> None:
    """Bias the gates so that units keep their state for 1 to `span` steps (Tallec and Ollivier, 2018)."""
    bias, units = layer.cell.bias.numpy(), layer.units
    keeping = np.log(np.linspace(1, span, units))
    if isinstance(layer, layers.GRU):
        bias[0, :units] = keeping
    else:
        bias[: 2 * units] = np.concatenate([-keeping, keeping])
    layer.cell.bias.assign(bias)


def _joined(blueprint: Blueprint, name: str, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return layers.Concatenate(name=blueprint.layer_name(f"{name}_join"))(parts)


def _vectors(blueprint: Blueprint) -> Any:
    """All vector inputs as one, with their history."""
    settings, others, parts = blueprint.settings, dict(blueprint.vectors), []
    if found := whitening(blueprint):
        names, whiten = found
        state = whiten(_with_history(blueprint, "state", [others.pop(name) for name in names]))
        if settings.state_dropout:
            state = StateDropout(settings.state_dropout, name=blueprint.layer_name("state_dropout"))(state)
        parts.append(state)
    if others:
        parts.append(_with_history(blueprint, "vectors", list(others.values())))
    return _joined(blueprint, "all_vectors", parts)


def _with_history(blueprint: Blueprint, name: str, parts: list[Any]) -> Any:
    joined, frames = _joined(blueprint, name, parts), blueprint.settings.history or 1
    if frames == 1:
        return joined
    return FrameHistory(frames, name=blueprint.layer_name(f"{name}_history"))(joined)


def _camera(blueprint: Blueprint, names: list[str]) -> Any:
    name, settings = names[0], blueprint.settings
    frames = _with_history(blueprint, name, [blueprint.pictures[each] for each in names])
    frame, layer_name = keras.Input(frames.shape[2:]), blueprint.layer_name(f"{name}_cnn")
    if settings.pooling == "keypoints":
        encoder = keras.Model(frame, _keypoints(frame, settings.batch_norm), name=layer_name)
    else:
        stack = _flattening_layers(max(frames.shape[2:4]), settings.batch_norm)
        encoder = keras.Sequential([frame, *stack], name=layer_name)
    return PerStep(encoder, name=blueprint.layer_name(f"{name}_encoder"))(frames)


def _convolution(filters: int, size: int, stride: int, batch_norm: bool, **options: Any) -> list[keras.Layer]:
    """The layers of a convolution that ends in a ReLU."""
    if not batch_norm:
        return [layers.Conv2D(filters, size, strides=stride, padding="same", activation="relu", **options)]
    return [
        layers.Conv2D(filters, size, strides=stride, padding="same", use_bias=False, **options),
        layers.BatchNormalization(momentum=_BATCH_NORM_MOMENTUM),
        layers.ReLU(),
    ]


def _flattening_layers(side: int, batch_norm: bool) -> list[keras.Layer]:
    stack = _convolution(32, 5, 2, batch_norm)
    side = -(-side // 2)
    while side > _LAST_MAP_SIDE:
        stack += _convolution(64, 3, 2, batch_norm)
        side = -(-side // 2)
    return [
        *stack,
        layers.Flatten(),
        layers.Dense(CAMERA_FEATURES),
        layers.LayerNormalization(),
        layers.ReLU(),
    ]


def _keypoints(frames: Any, batch_norm: bool) -> Any:
    """An encoder that gives positions, which is what manipulation needs and few demonstrations can teach."""
    patch = max(1, round(max(frames.shape[1:3]) / _FIRST_MAP_SIDE))
    maps = frames
    for shape in ((32, patch, patch), (48, 3, 2)):
        for layer in _convolution(*shape, batch_norm, kernel_initializer="he_normal"):
            maps = layer(maps)
    for _ in range(_RESIDUAL_BLOCKS):
        small = keras.initializers.VarianceScaling(_RESIDUAL_VARIANCE)
        change = layers.Conv2D(48, 3, padding="same", kernel_initializer=small)(maps)
        maps = layers.ReLU()(layers.Add()([maps, change]))
    maps = layers.Conv2D(_KEYPOINTS, 1, kernel_initializer="he_normal")(maps)
    return layers.Rescaling(_KEYPOINT_GAIN)(Keypoints()(maps))
