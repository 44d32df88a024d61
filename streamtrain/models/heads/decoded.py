"""Builds and trains an output that ends in an `ActionDecoder`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.coding import Coding
from streamtrain.data.examples import label_key
from streamtrain.data.fields import FieldSpec
from streamtrain.data.sample import Sample
from streamtrain.data.statistics import Moments
from streamtrain.data.task import Label
from streamtrain.errors import StreamtrainError
from streamtrain.models.heads.base import Head, HeadBuilder, head_class
from streamtrain.models.heads.decoder import ENCODED, ActionDecoder
from streamtrain.models.interception import layers_of
from streamtrain.models.layers.core import Denormalize
from streamtrain.runtime.signature import OutputPort

_LEAST_DEVIATION = 0.01  # of an encoded label, as a share of the label's own


class DecodedHead(Head):
    """The head of an output that ends in an `ActionDecoder`."""

    tolerance = 1e-3

    def __init__(self, port: OutputPort, model: keras.Model) -> None:
        super().__init__(port, model)
        decoders = {layer.units.output_name: layer for layer in layers_of(model, ActionDecoder)}
        if port.name not in decoders:
            raise StreamtrainError(
                f"output {port.name}:{port.head} is decoded inside the model. Build the model in a function "
                "of a Blueprint, and end it in blueprint.heads() or blueprint.model()."
            )
        self._decoder = decoders[port.name]
        self._inner = self._decoder.inner()
        self.metric_in_training = self._inner.metric_in_training

    def loss(self, raw: Any, label: Any, present: Any, training: bool) -> Any:
        """A chunk that runs past its episode's end repeats the last action, and that is learned too."""
        decoder = self._decoder
        own, origin = decoder.parts(raw)
        target = decoder.encode(tf.reshape(label, [-1, max(1, decoder.chunk), decoder.coding.size]))
        return self._inner.loss(own, target - origin, None, training)

    def choose(self, raw: Any, noise: Any = None) -> Any:
        chosen = self._decoder.choose(raw, noise)
        return chosen if self.port.chunk else chosen[:, 0]

    def to_action(self, chosen: Any) -> Any:
        actions = self._decoder.to_action(tf.reshape(chosen, [-1, self._decoder.width]))
        return tf.reshape(actions, [-1, *chosen.shape[1:-1], *self.port.shape])

    def metric(self, chosen: Any, label: Any) -> Any:
        """The absolute error: of an angle the short way round, and of a quaternion for the nearer sign."""
        coding = self._decoder.coding
        found, wanted = (tf.reshape(tf.cast(it, chosen.dtype), [-1, coding.size]) for it in (chosen, label))
        groups = np.zeros((coding.size, coding.size))
        for start in coding.quaternions:
            groups[start : start + 4, start : start + 4] = 1
        opposed = tf.matmul(found * wanted, tf.constant(groups, found.dtype)) < 0
        error = found - tf.where(opposed, -wanted, wanted)
        turns = tf.round(error / np.where(coding.periods, coding.periods, np.inf))
        return tf.reshape(tf.abs(error - turns * coding.periods), tf.shape(chosen))

    def adapt(self, label: Label) -> None:
        ends, ordinary, moments = (
            self._decoder.ends.numpy(),
            self._decoder.coding.ordinary,
            label.step_moments,
        )
        ends[:, ordinary] = np.stack([moments.low.ravel(), moments.high.ravel()])[:, ordinary]
        self._decoder.ends.assign(ends)


def build_decoded(builder: HeadBuilder, features: Any, inputs: Mapping[str, Any], sample: Sample) -> Any:
    """Add an output's head and its decoder after the features. `inputs` are the raw ones, by field."""
    output = builder.label.output
    coding, rows = output.coding, sample.rows(label_key(output.name))
    assert coding is not None
    units, ends = _units(builder, coding, rows)
    fields = [inputs[name] for name in coding.origin_fields]
    shape = (max(1, output.chunk), len(coding.sources))
    moments = _target_moments(coding, units, rows, sample, shape[0])
    inner = replace(output, name=ENCODED, field=ENCODED, coding=None)
    target = Label(inner, FieldSpec(shape, np.dtype("float32")), moments, 0)
    settings = replace(builder.settings, normalize={})
    entry = keras.Input(features.shape[1:], name=builder.layer_name("features"))
    raw = head_class(output.head).build(HeadBuilder(target, settings, builder.unique_name), entry)
    head = keras.Model(entry, raw, name=builder.layer_name("head"))
    decoder = ActionDecoder(head, output.head, output.chunk, coding, units, name=builder.layer_name("action"))
    decoder.ends.assign(ends)
    typical = np.zeros(coding.size)
    for start in coding.quaternions:
        group = rows[:, start : start + 4]
        direction = np.linalg.eigh(group.T @ group)[1][:, -1]
        typical[start : start + 4] = direction * (1 if (group @ direction).sum() >= 0 else -1)
    decoder.typical.assign(typical)
    return decoder([features, *fields])


def _units(builder: HeadBuilder, coding: Coding, rows: np.ndarray) -> tuple[Denormalize, np.ndarray]:
    """The scaling of one action, and the `[2, size]` lowest and highest action."""
    label = builder.label
    moments = label.step_moments
    step = Label(replace(label.output, chunk=0), FieldSpec(label.action_shape, label.field.dtype), moments, 0)
    units = replace(builder, label=step).denormalizer()
    mean, spread, unit = (
        getattr(units, name).numpy().astype(np.float64).ravel() for name in units.statistics
    )
    ends = np.stack([moments.low.ravel(), moments.high.ravel()])
    for column in coding.two_valued:
        mean[column], spread[column] = ends[:, column].mean(), np.ptp(ends[:, column]) / 2
    for column, period in coding.angles:
        from_zero = (rows[:, column] > 0.505 * period).mean() > (rows[:, column] < -0.005 * period).mean()
        mean[column], spread[column] = from_zero * period / 2, period / math.tau
        ends[:, column] = mean[column] - period / 2, mean[column] + period / 2
    for column in coding.quaternion_columns:
        mean[column], spread[column], ends[:, column] = 0, 1, (-1, 1)
    values = {"mean": mean, "spread": spread, "unit": np.where(spread > 0, spread, unit)}
    return units.set_statistics(**{name: it.reshape(units.shape) for name, it in values.items()}), ends


def _target_moments(
    coding: Coding, units: Denormalize, rows: np.ndarray, sample: Sample, chunk: int
) -> Moments:
    """The moments of what the head learns, the same for every step of a chunk."""
    mean, unit = units.mean.numpy().ravel(), units.unit.numpy().ravel()
    in_radians = replace(coding, angles=tuple((column, math.tau) for column in coding.angle_columns))
    followed = np.zeros_like(rows)
    for column, field, at in coding.origins:
        followed[:, column] = sample.rows(field)[:, at]
    relative = np.isin(coding.sources, [column for column, _, _ in coding.origins])
    labels, origins = (in_radians.encode((it - mean) / unit) for it in (rows, followed))
    total = None
    for step in range(chunk):
        total = Moments.of(labels[sample.later(step)] - origins * relative).merged(total)
    assert total is not None
    return replace(total, std=np.maximum(total.std, _LEAST_DEVIATION)).mapped(
        lambda it: np.tile(it, (chunk, 1))
    )
