"""The default network: an encoder per camera, one for the vectors, a memory, and the heads."""

from typing import Any

import keras
from keras import layers

from streamtrain.models.blueprint import CAMERA_FEATURES, Blueprint, cameras
from streamtrain.models.layers.core import FrameHistory, PerStep

_MEMORIES = {"lstm": layers.LSTM, "gru": layers.GRU}
_LAST_MAP_SIDE = 6  # a camera's feature map is halved until its longer side is at most this


def build_network(blueprint: Blueprint) -> keras.Model:
    """The network that `fit` trains unless it is given another, shaped by `blueprint.settings`."""
    settings = blueprint.settings
    parts = [_camera(blueprint, names) for names in cameras(blueprint.pictures)]
    if blueprint.vectors:
        vector = _with_history(blueprint, "vectors", list(blueprint.vectors.values()))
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
    return blueprint.model(features)


def _joined(blueprint: Blueprint, name: str, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return layers.Concatenate(name=blueprint.layer_name(f"{name}_join"))(parts)


def _with_history(blueprint: Blueprint, name: str, parts: list[Any]) -> Any:
    joined, frames = _joined(blueprint, name, parts), blueprint.settings.history or 1
    if frames == 1:
        return joined
    return FrameHistory(frames, name=blueprint.layer_name(f"{name}_history"))(joined)


def _camera(blueprint: Blueprint, names: list[str]) -> Any:
    name = names[0]
    frames = _with_history(blueprint, name, [blueprint.pictures[each] for each in names])
    stack = [
        keras.Input(frames.shape[2:]),
        layers.Conv2D(32, 5, strides=2, padding="same", activation="relu"),
    ]
    side = -(-max(frames.shape[2:4]) // 2)
    while side > _LAST_MAP_SIDE:
        stack.append(layers.Conv2D(64, 3, strides=2, padding="same", activation="relu"))
        side = -(-side // 2)
    stack += [layers.Flatten(), layers.Dense(CAMERA_FEATURES), layers.LayerNormalization(), layers.ReLU()]
    encoder = keras.Sequential(stack, name=blueprint.layer_name(f"{name}_cnn"))
    return PerStep(encoder, name=blueprint.layer_name(f"{name}_encoder"))(frames)
