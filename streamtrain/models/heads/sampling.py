"""Base classes for heads that learn the distribution of a label, so that its modes are not averaged."""

import math
from abc import abstractmethod
from typing import Any

import keras
import tensorflow as tf

from streamtrain.data.task import Label
from streamtrain.errors import StreamtrainError
from streamtrain.models.heads.base import Head, HeadBuilder
from streamtrain.models.interception import layers_of
from streamtrain.models.layers.core import Denormalize
from streamtrain.runtime.signature import OutputPort


class Density(keras.Layer):
    """The layer of a sampling head. `call` gives the raw output, such as a mixture's parameters.

    `total_loss` and `draw` take `[N, ...]` rows of that output. Their labels are normalised and flattened,
    as `[N, size]`.

    Args:
        output, shape: the output's name, and the shape of its label for one step.
        scaling: converts normalised values to the label's units.
    """

    def __init__(self, output: str, shape: tuple[int, ...], scaling: Denormalize, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_name = output
        self.shape = tuple(shape)
        self.size = math.prod(shape)
        self.scaling = scaling

    def total_loss(self, raw: Any, target: Any, present: Any, training: bool) -> Any:
        """The `[N]` losses, summed over the elements of `target` where `present` is 1 rather than 0."""
        raise NotImplementedError

    def draw(self, raw: Any, noise: Any) -> Any:
        """One sample per row, as a deterministic function of `noise`."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        scaling = keras.saving.serialize_keras_object(self.scaling)
        return {**super().get_config(), "output": self.output_name, "shape": self.shape, "scaling": scaling}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Density":
        return cls(**{**config, "scaling": keras.saving.deserialize_keras_object(config["scaling"])})


class SamplingHead(Head):
    """A head whose loss and samples come from a `Density` layer. A subclass implements `make_density`."""

    def __init__(self, port: OutputPort, model: keras.Model) -> None:
        super().__init__(port, model)
        densities = {layer.output_name: layer for layer in layers_of(model, Density)}
        if port.name not in densities:
            raise StreamtrainError(
                f"output {port.name}:{port.head} needs a head that learns a distribution. Build the model in "
                "a function of a Blueprint, and end it in blueprint.heads() or blueprint.model()."
            )
        self.density = densities[port.name]

    @classmethod
    @abstractmethod
    def make_density(cls, builder: HeadBuilder, **arguments: Any) -> Density:
        """Create the layer, and pass `arguments` on to `Density`."""

    @classmethod
    def build(cls, builder: HeadBuilder, features: Any) -> Any:
        output, shape = builder.label.output, builder.label.raw_shape
        if len(features.shape) != 3:
            raise StreamtrainError(
                f"a {output.head} head needs features of shape [B, T, F], not {features.shape}"
            )
        scaling, name = builder.denormalizer(), builder.layer_name(output.head)
        return cls.make_density(builder, output=output.name, shape=shape, scaling=scaling, name=name)(
            features
        )

    @classmethod
    def fits(cls, label: Label, step: tuple[int, ...]) -> bool:
        return True

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        scaling, size = self.density.scaling, self.density.size
        present = tf.ones_like(label) if present is None else present
        scaled = (tf.cast(label, scaling.precision) - scaling.mean) / scaling.unit
        target, present = (tf.reshape(tf.cast(part, tf.float32), [-1, size]) for part in (scaled, present))
        return self.density.total_loss(raw, target, present, training) / tf.reduce_sum(present, axis=1)

    def choose(self, raw: Any, noise: Any = None) -> Any:
        return self.density.scaling(tf.reshape(self.density.draw(raw, noise), [-1, *self.density.shape]))
