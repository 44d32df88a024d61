"""Puts an encoder in front of a model that was trained on its features, so that it takes images."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.formats.embeddings import Camera
from streamtrain.models.binding import call_model, raw_inputs
from streamtrain.models.layers.core import PerStep
from streamtrain.models.layers.picture import Picture
from streamtrain.models.layers.pretrained import Pretrained
from streamtrain.models.saving import load_model, save_model
from streamtrain.runtime.signature import Arrays, InputPort, Signature

_ANY_SIZE = (64, 64)  # Keras saves only whole models, so the encoder is wrapped in one with this input


def save_encoder(encoder: Pretrained, path: Path) -> None:
    save_model(keras.Sequential([keras.Input((*_ANY_SIZE, 3)), encoder]), path)


def _stored_encoder(path: Path) -> PerStep:
    return PerStep(load_model(path).layers[0], name="attached_encoder")


def _features(frames: Any, camera: Camera, encoder: PerStep) -> Any:
    """Encode `[B, T, ...]` images. `embed` and the deployed policy share this, so they cannot disagree."""
    return encoder(Picture(camera.layout, camera.size, antialias=camera.antialias)(frames))


def encoding_function(cameras: Mapping[str, Camera], encoder_file: Path) -> Callable[[Arrays], Arrays]:
    """A function from `[T, ...]` images to their features, both keyed by field."""
    encoder = _stored_encoder(encoder_file)
    frames = [keras.Input((None, *camera.shape), dtype="uint8") for camera in cameras.values()]
    model = keras.Model(
        frames, [_features(*pair, encoder) for pair in zip(frames, cameras.values(), strict=True)]
    )
    specs = [tf.TensorSpec((1, None, *camera.shape), tf.uint8) for camera in cameras.values()]
    run = tf.function(
        lambda given: keras.tree.flatten(model(given)), input_signature=[specs], autograph=False
    )

    def encode(rows: Arrays) -> Arrays:
        found = run([rows[name][None] for name in cameras])
        return {name: features[0].numpy() for name, features in zip(cameras, found, strict=True)}

    return encode


def attached(
    model: keras.Model, signature: Signature, cameras: Mapping[str, Camera], encoder_file: Path
) -> tuple[keras.Model, Signature]:
    """The model and its signature, with each camera's input changed from features to images."""
    encoder = _stored_encoder(encoder_file)
    camera_of = {port.name: cameras.get(port.name.removeprefix(GOAL_PREFIX)) for port in signature.inputs}
    ports = tuple(
        InputPort(port.name, camera.shape, "uint8", low=(0.0,), high=(255.0,))
        if (camera := camera_of[port.name])
        else port
        for port in signature.inputs
    )
    inputs = raw_inputs(ports)
    fields = inputs | {
        name: _features(inputs[name], camera, encoder) for name, camera in camera_of.items() if camera
    }
    outputs = call_model(model, signature.inputs, fields, False)
    return keras.Model(list(inputs.values()), outputs, name="with_encoder"), replace(signature, inputs=ports)
