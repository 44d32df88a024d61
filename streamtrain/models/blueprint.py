"""The input layers and heads that a dataset needs, for a network to be built between them."""

import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.data.fields import FieldSpec, image_layout, is_colour, shrunk
from streamtrain.data.resizing import is_mask
from streamtrain.data.statistics import Moments
from streamtrain.data.task import Task, method_for, warn_of_constant_columns
from streamtrain.data.text import TextEncoder
from streamtrain.errors import StreamtrainError
from streamtrain.models import scaling
from streamtrain.models.heads.base import HeadBuilder, head_class
from streamtrain.models.heads.decoded import build_decoded
from streamtrain.models.layers.augmentation import Augment
from streamtrain.models.layers.core import Ids, Normalize, PerStep, StepShape
from streamtrain.models.layers.language import (
    SENTENCE_FEATURES,
    Film,
    HideText,
    OptionalTextModel,
    SentenceNoise,
    Words,
    noise_for,
)
from streamtrain.models.layers.picture import ColourContrast, Picture
from streamtrain.models.layers.pretrained import load_encoder
from streamtrain.models.layers.state import Rotations, Whiten
from streamtrain.settings.definitions import Settings

CAMERA_FEATURES = 128

_MOST_IDS = 1_000_000
_VIEW_WORDS = ("rgb", "image", "depth", "mask", "goal")


class Blueprint:
    """The argument of a function that builds a model. Every tensor is `[B, T, ...]`.

    Attributes:
        inputs: a `keras.Input` of raw values for each input field.
        vectors: each field that is not an image, normalised or embedded, and flattened; also the features
            of each text, and of each image that goes through a pretrained encoder.
        sentence: the features of all text inputs together, to condition an encoder on; None without any.
        pictures: every other image field, resized, channels last, augmented and normalised.
        output_shapes: for each output, the shape of the values or logits of one step.
        settings: the run's settings.
    """

    def __init__(self, task: Task, settings: Settings) -> None:
        self.settings = settings
        self.output_shapes = {name: label.raw_shape for name, label in task.labels.items()}
        self.inputs: dict[str, Any] = {}
        self.vectors: dict[str, Any] = {}
        self.pictures: dict[str, Any] = {}
        self._task = task
        self._names: set[str] = set()
        scaled = {}
        self.vectors |= {name: self._text(name, encoder) for name, encoder in task.encoders.items()}
        self.sentence: Any = next(iter(self.vectors.values()), None)
        if len(self.vectors) > 1:
            self.sentence = keras.layers.Concatenate(name=self.layer_name("texts"))(
                list(self.vectors.values())
            )
        for name, field in task.inputs.items():
            if name in task.encoders:
                continue
            moments = task.statistics.get(name)
            if name in settings.ids or name.removeprefix(GOAL_PREFIX) in settings.ids:
                self.vectors[name] = self._ids(name, field, moments)
            elif layout := image_layout(name, field):
                self.pictures[name] = self._resized(name, field, layout)
            elif name in task.embedded:
                self.vectors[name] = self._projected(name, self._input(name, field, "float32"))
            else:
                scaled[name] = task.statistics[name]
                self.vectors[name] = self._vector(name, field, scaled[name])
        self._states = [name for name in scaled if task.sample and name in task.sample]
        self._augment()
        self._encode()
        self.pictures = {name: self._normalized(name, frames) for name, frames in self.pictures.items()}
        warn_of_constant_columns({name: it for name, it in scaled.items() if self._method(name) != "none"})

    def heads(self, features: Any) -> dict[str, Any]:
        """Add each output's head after `features`. Most map linearly to logits or to the data's units."""
        outputs = {}
        for name, label in self._task.labels.items():
            builder = HeadBuilder(label, self.settings, self.layer_name)
            if label.output.coding:
                assert self._task.sample is not None
                outputs[name] = build_decoded(builder, features, self.inputs, self._task.sample)
            else:
                outputs[name] = head_class(label.output.head).build(builder, features)
        return outputs

    def model(self, features: Any, name: str = "policy") -> keras.Model:
        """The whole network, from the raw inputs through `features` to the heads."""
        inputs = {tensor.name: tensor for tensor in self.inputs.values()}
        kind = OptionalTextModel if self.settings.text_dropout else keras.Model
        return kind(inputs, self.heads(features), name=name)

    def layer_name(self, wanted: str) -> str:
        """A unique layer name like `wanted`, in the characters that Keras and TensorFlow allow."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_") or "field"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _method(self, name: str) -> str:
        return method_for(self.settings.normalize, name)

    def _input(self, name: str, field: FieldSpec, precision: str) -> Any:
        dtype = precision if field.dtype.kind == "f" else field.dtype.name
        self.inputs[name] = keras.Input((None, *field.shape), dtype=dtype, name=self.layer_name(name))
        return self.inputs[name]

    def _vector(self, name: str, field: FieldSpec, moments: Moments) -> Any:
        coding, layer_name = self._task.codings.get(name), self.layer_name(f"{name}_normalize")
        layer = scaling.normalizer(moments, self._method(name), layer_name, coding=coding)
        values = layer(self._input(name, field, layer.precision))
        if len(field.shape) != 1:
            values = StepShape((field.size,), name=self.layer_name(f"{name}_flat"))(values)
        return Rotations(coding, name=self.layer_name(f"{name}_rotations"))(values) if coding else values

    def _text(self, name: str, encoder: TextEncoder) -> Any:
        stack: dict[str, keras.Layer] = {}
        if self.settings.text_dropout:
            stack["hide"] = HideText(self.settings.text_dropout)
        if encoder.coding.encoder:
            stack["noise"] = SentenceNoise(noise_for(encoder.kept))
            stack["hidden"] = keras.layers.Dense(2 * SENTENCE_FEATURES, "relu")
        else:
            stack["words"] = Words(encoder.coding.capacity)
        stack["project"] = keras.layers.Dense(SENTENCE_FEATURES)
        stack["features"] = keras.layers.LayerNormalization()
        return self._through(name, stack, self._input(name, self._task.inputs[name], "float32"))

    def _through(self, name: str, stack: Mapping[str, keras.Layer], x: Any) -> Any:
        for kind, layer in stack.items():
            layer.name = self.layer_name(f"{name}_{kind}")
            x = layer([x, self.sentence] if isinstance(layer, Film) else x)
        return x

    def _ids(self, name: str, field: FieldSpec, moments: Moments | None) -> Any:
        low, high = (0, 255) if moments is None else (moments.low.min(), moments.high.max())
        if moments and not (moments.whole and high - low < _MOST_IDS and moments.magnitude.max() < 2**24):
            raise StreamtrainError(
                f"--ids needs small whole numbers, but {name} holds "
                f"{'whole' if moments.whole else 'fractional'} values from {low:g} to {high:g}"
            )
        layer = Ids(int(low), int(high), self.settings.id_size, name=self.layer_name(f"{name}_ids"))
        return layer(self._input(name, field, "float32"))

    def _resized(self, name: str, field: FieldSpec, layout: str) -> Any:
        size = shrunk(field, layout, self.settings.image_size)
        layer = Picture(
            layout, size, is_mask(name), self.settings.antialias, name=self.layer_name(f"{name}_resize")
        )
        return layer(self._input(name, field, "float32"))

    def _augment(self) -> None:
        settings = self.settings
        for names in cameras(self.pictures) if settings.shift or settings.crop or settings.jitter else ():
            frames = [self.pictures[name] for name in names]
            layer = Augment(
                [max(1, round(side * (settings.crop or 1))) for side in frames[0].shape[2:4]],
                settings.shift,
                settings.jitter,
                [is_colour(name, self._task.inputs[name]) for name in names],
                name=self.layer_name(f"{names[0]}_augment"),
            )
            self.pictures |= zip(names, layer(frames), strict=True)

    def _encode(self) -> None:
        if self.settings.encoder:
            backbone = load_encoder(self.settings.encoder, self.settings.finetune)
            encoder = PerStep(backbone, name=self.layer_name("encoder"))
            for name in [name for name in self.pictures if is_colour(name, self._task.inputs[name])]:
                self.vectors[name] = self._projected(name, encoder(self.pictures.pop(name)))

    def _projected(self, name: str, features: Any) -> Any:
        """Reduce an encoder's features, since thousands of them would outweigh a few joint angles."""
        stack = {"scale": keras.layers.LayerNormalization(center=False, scale=False)}
        if self.sentence is not None:
            stack["film"] = Film()
        stack["project"] = keras.layers.Dense(CAMERA_FEATURES)
        stack["features"] = keras.layers.LayerNormalization()
        return self._through(name, stack, features)

    def _normalized(self, name: str, frames: Any) -> Any:
        layer_name = self.layer_name(f"{name}_normalize")
        if (
            self.settings.color_contrast
            and self._method(name) != "none"
            and (white := self._white(name, frames))
        ):
            return ColourContrast(white, name=layer_name)(frames)
        if (moments := self._task.statistics.get(name)) is not None:
            return scaling.normalizer(moments, self._method(name), layer_name, "float32")(frames)
        if self._method(name) == "none":
            return frames
        return Normalize((), name=layer_name).set_statistics(mean=127.5, gain=1 / 127.5, limit=1.0)(frames)

    def _white(self, name: str, frames: Any) -> float | None:
        """The value of a white pixel, if the field holds colours: as uint8, or as floats up to 1 or 255."""
        moments = self._task.statistics.get(name)
        if frames.shape[-1] != 3 or is_mask(name):
            return None
        if moments is None:
            return 255.0
        is_colours = self._task.inputs[name].dtype.kind == "f" and "depth" not in name.lower()
        fitting = (it for it in (1.0, 255.0) if it / 8 < moments.high.max() <= it and moments.low.min() >= 0)
        return next(fitting, None) if is_colours else None


def whitening(blueprint: Blueprint) -> tuple[list[str], Whiten] | None:
    """The vectors that `--whiten` applies to, and the layer for their stacked history. None if none."""
    names, sample, settings = blueprint._states, blueprint._task.sample, blueprint.settings
    if not (settings.whiten and sample and names):
        return None
    scaled = keras.Model([blueprint.inputs[it] for it in names], [blueprint.vectors[it] for it in names])
    given = [sample.rows(it).reshape(1, -1, *blueprint.inputs[it].shape[2:]) for it in names]
    states = np.concatenate([it[0] for it in keras.tree.flatten(scaled(given))], axis=1, dtype=np.float64)
    frames = settings.history or 1
    changes = np.hstack([states - states[sample.later(-age)] for age in range(frames - 1, -1, -1)])
    layer = Whiten(states.shape[1], frames, settings.history_noise, name=blueprint.layer_name("whiten"))
    return names, layer.set_statistics(states, changes)


def cameras(images: Mapping[str, Any]) -> list[list[str]]:
    """Group image names by camera: `front_depth`, `front_rgb` and `goal/front_image`, if equal in size."""
    groups: dict[tuple[str, Any], list[str]] = {}
    for name, frames in images.items():
        stem = "_".join(word for word in re.split(r"[\W_]+", name) if word not in _VIEW_WORDS)
        groups.setdefault((stem, frames.shape[2:4]), []).append(name)
    return list(groups.values())
