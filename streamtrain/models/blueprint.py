"""The two ends of a network, made from the data, for any middle to be put between them."""

import math
import re
from typing import Any

import keras
import numpy as np

from streamtrain.data.fields import FieldSpec, picture_layout
from streamtrain.data.statistics import Moments
from streamtrain.data.task import Label, Task
from streamtrain.models.layers import Denormalize, Normalize, Picture, StepShape
from streamtrain.runs.settings import Settings

_LEAST_LIMIT = 10.0  # standard deviations that a normalised input may always reach
_FLOAT32_REACH = 1e3  # beyond this many deviations from zero, float32 would blur a column


class Blueprint:
    """What a model-building function is given. Every tensor is `[B, T, ...]`.

    Attributes:
        inputs: a `keras.Input` of raw values for each input field.
        vectors: each field that is not a picture, normalised and flattened.
        pictures: each picture field, resized, channels last and normalised.
        output_shapes: for each output, the shape of the values or logits of one step.
        settings: those of the run.
    """

    def __init__(self, task: Task, settings: Settings) -> None:
        self.settings = settings
        self.output_shapes = {name: label.raw_shape for name, label in task.labels.items()}
        self.inputs: dict[str, Any] = {}
        self.vectors: dict[str, Any] = {}
        self.pictures: dict[str, Any] = {}
        self._task = task
        self._names: set[str] = set()
        for name, field in task.inputs.items():
            moments = task.statistics.get(name)
            if layout := picture_layout(name, field):
                self.pictures[name] = self._picture(name, field, layout, moments)
            else:
                assert moments is not None
                self.vectors[name] = self._vector(name, field, moments)

    def heads(self, features: Any) -> dict[str, Any]:
        """Every output, each a linear map of `features`: logits, or values in the data's own units."""
        return {name: self._head(name, label, features) for name, label in self._task.labels.items()}

    def model(self, features: Any, name: str = "policy") -> keras.Model:
        """The whole network, from the raw inputs through `features` to the heads."""
        inputs = {tensor.name: tensor for tensor in self.inputs.values()}
        return keras.Model(inputs, self.heads(features), name=name)

    def layer_name(self, wanted: str) -> str:
        """A name not yet taken, in the characters that Keras and TensorFlow allow."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_") or "field"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _input(self, name: str, field: FieldSpec, precision: str) -> Any:
        dtype = precision if field.dtype.kind == "f" else field.dtype.name
        self.inputs[name] = keras.Input((None, *field.shape), dtype=dtype, name=self.layer_name(name))
        return self.inputs[name]

    def _vector(self, name: str, field: FieldSpec, moments: Moments) -> Any:
        precision = _precision(moments)
        values = self._input(name, field, precision)
        values = self._normalize(name, moments, precision)(values)
        if len(field.shape) == 1:
            return values
        return StepShape((field.size,), name=self.layer_name(f"{name}_flat"))(values)

    def _picture(self, name: str, field: FieldSpec, layout: str, moments: Moments | None) -> Any:
        size = shrunk(field, layout, self.settings.image_size)
        frames = self._input(name, field, "float32")
        frames = Picture(layout, size, "mask" in name.lower(), name=self.layer_name(f"{name}_resize"))(frames)
        if moments is not None:
            return self._normalize(name, moments, "float32")(frames)
        scale = Normalize((), name=self.layer_name(f"{name}_normalize"))
        return scale.holding(mean=127.5, gain=1 / 127.5, limit=1.0)(frames)

    def _normalize(self, name: str, moments: Moments, precision: str) -> keras.Layer:
        gain = np.where(moments.still, 0.0, 1 / np.where(moments.still, 1.0, moments.std))
        seen = np.maximum(moments.high - moments.mean, moments.mean - moments.low) * gain
        layer = Normalize(np.shape(gain), precision, name=self.layer_name(f"{name}_normalize"))
        return layer.holding(mean=moments.mean, gain=gain, limit=np.maximum(_LEAST_LIMIT, 2 * seen))

    def _head(self, name: str, label: Label, features: Any) -> Any:
        shape, moments = label.raw_shape, label.moments
        values = keras.layers.Dense(math.prod(shape), name=self.layer_name(f"{name}_head"))(features)
        if len(shape) != 1:
            values = StepShape(shape, name=self.layer_name(f"{name}_shape"))(values)
        if label.output.head in ("categorical", "binary"):
            return values
        layer = Denormalize(
            name,
            shape=np.shape(moments.mean),
            precision=_precision(moments),
            name=self.layer_name(f"{name}_units"),
        )
        spread = np.where(moments.still, 0.0, moments.std)
        unit = np.where(moments.still, np.maximum(1.0, moments.magnitude), moments.std)
        return layer.holding(mean=moments.mean, spread=spread, unit=unit)(values)


def shrunk(field: FieldSpec, layout: str, longest: int) -> tuple[int, int]:
    """Height and width, with the longer one at most `longest` and the proportions kept."""
    height, width = field.shape[1:] if layout == "CHW" else field.shape[:2]
    factor = min(1.0, longest / max(height, width))
    return max(1, round(height * factor)), max(1, round(width * factor))


def _precision(moments: Moments) -> str:
    """float64 only for a field that float32 cannot hold well, such as a time since 1970."""
    blurred = (np.abs(moments.mean) > _FLOAT32_REACH * moments.std) | (moments.std < 1e-30)
    return "float64" if (blurred & ~moments.still).any() or moments.magnitude.max() > 1e30 else "float32"
