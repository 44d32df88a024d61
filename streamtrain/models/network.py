"""The default network: an encoder per camera or grid, one for the vectors, a memory, and the heads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers

from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.models.blueprint import Blueprint, cameras, whitening
from streamtrain.models.encoders import flattening_encoder, grid_encoder, keypoint_encoder
from streamtrain.models.layers.core import FrameHistory, PerStep, StepShape
from streamtrain.models.layers.state import StateDropout
from streamtrain.models.layers.transformer import TransformerBlock
from streamtrain.settings.definitions import DEFAULT_CONTEXT

_MEMORIES = {"lstm": layers.LSTM, "gru": layers.GRU}
_HEADS = 4


def build_network(blueprint: Blueprint) -> keras.Model:
    """The network that `fit` trains unless it is given another, shaped by `blueprint.settings`."""
    settings, sentence = blueprint.settings, blueprint.sentence
    grids = [name for name in blueprint.vectors if name.removeprefix(GOAL_PREFIX) in settings.grids]
    parts = [_camera(blueprint, names, sentence) for names in cameras(blueprint.pictures)]
    parts += [_grid(blueprint, name, sentence) for name in grids]
    if vectors := {name: it for name, it in blueprint.vectors.items() if name not in grids}:
        vector = _vectors(blueprint, vectors)
        for width in filter(None, settings.dense):
            vector = layers.Dense(width, activation="relu", name=blueprint.layer_name("dense"))(vector)
        parts.append(vector)
    features = _joined(blueprint, "features", parts)
    for _ in range(settings.layers):
        if settings.dropout:
            features = layers.Dropout(settings.dropout, name=blueprint.layer_name("dropout"))(features)
        if settings.memory == "none":
            layer = layers.Dense(settings.units, activation="relu", name=blueprint.layer_name("hidden"))
        elif settings.memory == "transformer":
            shape = settings.units, settings.context or DEFAULT_CONTEXT, math.gcd(settings.units, _HEADS)
            layer = TransformerBlock(*shape, name=blueprint.layer_name("transformer"))
        else:
            name = blueprint.layer_name(settings.memory)
            layer = _MEMORIES[settings.memory](settings.units, return_sequences=True, name=name)
        features = layer(features)
        if settings.memory_span and settings.memory in _MEMORIES:
            _start_remembering(layer, settings.memory_span)
    if settings.memory == "transformer":
        features = layers.LayerNormalization(name=blueprint.layer_name("transformer_norm"))(features)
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


def _vectors(blueprint: Blueprint, vectors: dict[str, Any]) -> Any:
    """The vector inputs as one. All but the text get their history."""
    settings, others = blueprint.settings, dict(vectors)
    parts = [others.pop(name) for name in blueprint._task.encoders]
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


def _camera(blueprint: Blueprint, names: list[str], sentence: Any) -> Any:
    settings = blueprint.settings
    frames = _with_history(blueprint, names[0], [blueprint.pictures[each] for each in names])
    make = keypoint_encoder if settings.pooling == "keypoints" else flattening_encoder
    return _per_step(blueprint, names[0], partial(make, batch_norm=settings.batch_norm), frames, sentence)


def _grid(blueprint: Blueprint, name: str, sentence: Any) -> Any:
    flat, (height, width) = blueprint.vectors[name], blueprint.inputs[name].shape[2:4]
    shape = height, width, flat.shape[2] // (height * width)
    cells = StepShape(shape, name=blueprint.layer_name(f"{name}_cells"))(flat)
    return _per_step(blueprint, name, grid_encoder, _with_history(blueprint, name, [cells]), sentence)


def _per_step(
    blueprint: Blueprint, name: str, make: Callable[..., keras.Model], x: Any, sentence: Any
) -> Any:
    step, condition = (None if it is None else keras.Input(it.shape[2:]) for it in (x, sentence))
    encoder = make(step, condition, name=blueprint.layer_name(f"{name}_cnn"))
    return PerStep(encoder, name=blueprint.layer_name(f"{name}_encoder"))(
        x if sentence is None else [x, sentence]
    )
