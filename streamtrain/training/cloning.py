"""The objective of behaviour cloning: each head against its label."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from streamtrain.data.reader import label_key, valid_key
from streamtrain.models.binding import predict
from streamtrain.models.heads import head_for
from streamtrain.models.layers import output_scalings
from streamtrain.models.padding import ignoring_padding
from streamtrain.runtime.signature import Signature
from streamtrain.training.step import REAL, TARGET, Objective, Term


class Cloning(Objective):
    """A continuous output that ends in `Denormalize` has its error measured in standard deviations."""

    def __init__(self, model: keras.Model, signature: Signature, loss_weights: Mapping[str, float]) -> None:
        self._model = model
        self._signature = signature
        units = {name: layer.unit for name, layer in output_scalings(model).items()}
        self._heads = {port.name: head_for(port, units.get(port.name, 1.0)) for port in signature.outputs}
        self.weights = {}
        for name, head in self._heads.items():
            self.weights |= {f"{name}_loss": loss_weights.get(name, 1.0), f"{name}_{head.metric_name}": 0.0}

    def __call__(self, batch: Mapping[str, Any], training: bool) -> tuple[dict[str, Term], dict[str, Any]]:
        with ignoring_padding(self._model, batch[REAL]):
            outputs = predict(self._model, self._signature, batch, training)
        terms = {}
        for name, head in self._heads.items():
            # Steps are picked out rather than weighted by zero, since zero times NaN is NaN.
            places = tf.where(batch[TARGET] & batch[valid_key(name)])
            raw, label = tf.gather_nd(outputs[name], places), tf.gather_nd(batch[label_key(name)], places)
            for kind, values in (
                ("loss", head.loss(raw, label)),
                (head.metric_name, head.metric(raw, label)),
            ):
                values = values if values.dtype.is_floating else tf.cast(values, tf.float32)
                terms[f"{name}_{kind}"] = Term(
                    tf.reduce_mean(values, list(range(1, values.shape.rank))), places[:, 0]
                )
        return terms, {name: head.action(outputs[name]) for name, head in self._heads.items()}
