"""Pretrained image backbones, from keras-hub presets or users' Keras files."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.errors import StreamtrainError, require
from streamtrain.models.layers.core import serializable
from streamtrain.models.saving import load_model
from streamtrain.settings.definitions import MODEL_SUFFIXES

_MOST_CELLS = 4  # per side of a pooled feature map. Global pooling would lose where things are.


@serializable
class Pretrained(keras.Layer):
    """Encodes `[N, height, width, 3]` pixels from 0 to 255 as `[N, features]`, with a backbone.

    The backbone always runs in inference mode and keeps its batch statistics, because the frames of a few
    windows are too alike to estimate new ones.
    """

    def __init__(self, backbone: keras.Model, scale: Any = 1.0, offset: Any = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backbone = backbone
        self.scale, self.offset = (tuple(np.broadcast_to(part, 3).tolist()) for part in (scale, offset))
        self.built = True

    def call(self, frames: Any) -> Any:
        fixed = tuple(self.backbone.inputs[0].shape[1:3])
        if None not in fixed and fixed != tuple(frames.shape[1:3]):
            frames = tf.image.resize(frames, fixed)
        features = tf.cast(self.backbone(frames * self.scale + self.offset, training=False), tf.float32)
        if len(features.shape) == 3:  # a transformer's tokens
            features = tf.reduce_mean(features, axis=1)
        elif len(features.shape) == 4 and max(features.shape[1:3]) > _MOST_CELLS:
            cell = [-(-side // _MOST_CELLS) for side in features.shape[1:3]]
            features = tf.nn.avg_pool2d(features, cell, cell, "SAME")
        return tf.reshape(features, [-1, features.shape[1:].num_elements()])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        traced = tf.function(self.call, autograph=False).get_concrete_function(
            tf.TensorSpec((None, *input_shape[1:]))
        )
        return (input_shape[0], traced.output_shapes[1])

    def get_config(self) -> dict[str, Any]:
        backbone = keras.saving.serialize_keras_object(self.backbone)
        return {**super().get_config(), "backbone": backbone, "scale": self.scale, "offset": self.offset}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Pretrained":
        backbone = keras.saving.deserialize_keras_object({**config["backbone"], "compile_config": None})
        return cls(**{**config, "backbone": backbone})


def load_encoder(name: str, trainable: bool) -> Pretrained:
    """Load `--encoder`. A preset includes its pixel scaling; a Keras file gets pixels from 0 to 255."""
    backbone, scaling = _from_file(name) if name.endswith(MODEL_SUFFIXES) else _from_preset(name)
    shapes = [tuple(tensor.shape) for tensor in getattr(backbone, "inputs", None) or ()]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][-1] != 3:
        raise StreamtrainError(
            f"--encoder {name} must take one batch of images, (None, height, width, 3), "
            f"but it takes {' and '.join(map(str, shapes)) or 'no declared input'}"
        )
    # Unlike a Sequential, a plain functional model is fully built as soon as it is loaded. It also loads
    # without keras-hub, if all of its layers are built into Keras.
    plain = keras.Model(backbone.inputs[0], backbone.outputs[0], name="backbone")
    encoder = Pretrained(plain, *scaling, name="pretrained")
    encoder.trainable = trainable
    return encoder


def _from_file(name: str) -> tuple[keras.Model, tuple[Any, ...]]:
    if not Path(name).is_file():
        raise StreamtrainError(f"--encoder: there is no file {name}")
    return load_model(Path(name)), ()


def _from_preset(name: str) -> tuple[keras.Model, tuple[Any, ...]]:
    hub = require("keras_hub", "pretrained", f"--encoder {name}, with a Keras other than 3.16.0,")
    try:
        backbone = hub.models.Backbone.from_preset(name)
        converter = hub.layers.ImageConverter.from_preset(name)
    except Exception as error:  # a hub, the network and keras-hub raise many kinds of error
        raise StreamtrainError(
            f"--encoder: cannot load {name!r} as a keras-hub image preset: {str(error).strip()[:400]}"
        ) from error
    scaling = (
        1.0 if converter.scale is None else converter.scale,
        0.0 if converter.offset is None else converter.offset,
    )
    return backbone, scaling
