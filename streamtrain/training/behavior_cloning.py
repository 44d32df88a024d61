"""The behaviour cloning loss: a weighted sum of the heads' losses on their labels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.examples import label_key, reach_key, valid_key
from streamtrain.formats.blend import SOURCE_FIELD
from streamtrain.models.binding import predict
from streamtrain.models.heads.base import Head, heads_of, step_means
from streamtrain.models.layers.core import fold, unfold
from streamtrain.runtime.signature import Signature
from streamtrain.training.objective import TARGET, Objective, Term
from streamtrain.training.own_parts import OwnParts
from streamtrain.training.own_terms import is_direct


class BehaviorCloningLoss(Objective):
    """Trains each head on its label. The loss on each of several `sources` is reported as `loss/<label>`."""

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        loss_weights: Mapping[str, float],
        sources: Sequence[str] = (),
        fixed_shape: tuple[int, int] | None = None,
        own: OwnParts | None = None,
    ) -> None:
        self._own = own = own or OwnParts()
        self._metrics = {column: it for metrics in own.metrics.values() for column, it in metrics.items()}
        self.fixed_shape = fixed_shape
        self._model = model
        self._signature = signature
        self._sources = sources
        self._heads = heads_of(model, signature)
        self.weights = {}
        for name, head in self._heads.items():
            self.weights |= {f"{name}_loss": loss_weights.get(name, 1.0), f"{name}_{head.metric_name}": 0.0}
        self._reported = ["loss", *self.weights, *self._metrics, *(f"loss/{label}" for label in sources)]
        self.weights |= {column + part: 0.0 for column, it in self._metrics.items() for part in it.parts}
        self.weights |= {f"{name}_loss/{label}": 0.0 for name in self._heads for label in sources}

    @property
    def reported(self) -> list[str]:
        return self._reported

    def means(self, totals: np.ndarray) -> dict[str, float]:
        means, places = super().means(totals), {name: place for place, name in enumerate(self.weights)}
        for column, metric in self._metrics.items():
            if (own_totals := totals[:, [places[column + part] for part in metric.parts]])[1].any():
                means[column] = metric.result(own_totals)
        for label in self._sources:
            own = {name: means[key] for name in self._heads if (key := f"{name}_loss/{label}") in means}
            if own:
                means[f"loss/{label}"] = sum(
                    self.weights[f"{name}_loss"] * mean for name, mean in own.items()
                )
        return {name: means[name] for name in self._reported if name in means}

    def __call__(self, batch: Mapping[str, Any], training: bool) -> tuple[dict[str, Term], dict[str, Any]]:
        outputs = predict(self._model, self._signature, batch, training)
        terms, predictions = {}, {}
        for name, head in self._heads.items():
            # Steps are selected rather than weighted by zero, since zero times NaN is NaN.
            places, counted = _places(
                batch[TARGET] & batch[valid_key(name)], self.fixed_shape if training else None
            )
            rows, label = places[:, 0], tf.gather_nd(batch[label_key(name)], places)
            present = (
                _present(tf.gather_nd(batch[reach_key(name)], places), label) if head.port.chunk else None
            )
            raw = tf.gather_nd(outputs[name], places)
            if own_loss := self._own.losses.get(name):
                losses = own_loss.terms(label, raw, present, rows, training)[0].values
            else:
                losses = head.loss(raw, label, present, training)
            terms[f"{name}_loss"] = Term(losses, rows, counted)
            for number, source in enumerate(self._sources):
                own = tf.gather_nd(batch[SOURCE_FIELD], places) == number
                terms[f"{name}_loss/{source}"] = (
                    Term(losses[own], rows[own]) if counted is None else Term(losses, rows, counted & own)
                )
            metrics = self._own.metrics.get(name, {})
            if training and not head.metric_in_training:
                columns = [column + part for column, it in metrics.items() for part in it.parts]
                terms |= dict.fromkeys([f"{name}_{head.metric_name}", *columns], Term(losses[:0], rows[:0]))
                continue
            chosen = _chosen(head, outputs[name], places, counted)
            metric = step_means(head.metric(tf.gather_nd(chosen, places), label), present)
            terms[f"{name}_{head.metric_name}"] = Term(metric, rows, counted)
            for column, own_metric in metrics.items():
                predicted = tf.stop_gradient(raw if is_direct(head.port) else tf.gather_nd(chosen, places))
                found = own_metric.terms(label, predicted, present, rows, training)
                terms |= {column + part: it for part, it in zip(own_metric.parts, found, strict=True)}
            predictions[name] = chosen[:, :, 0] if head.port.chunk else chosen
        return terms, predictions


def _places(mask: Any, fixed_shape: tuple[int, int] | None) -> tuple[Any, Any]:
    """The `[N, 2]` places where a mask is true. For a fixed N the first is repeated, but not counted."""
    if fixed_shape is None:
        return tf.where(mask), None
    flat, steps = tf.reshape(mask, [-1]), tf.shape(mask)[1]
    order = tf.argsort(tf.cast(~flat, tf.int32), stable=True)[: math.prod(fixed_shape)]
    counted = tf.gather(flat, order)
    order = tf.where(counted, order, order[0])
    return tf.cast(tf.stack([order // steps, order % steps], axis=1), tf.int64), counted


def _present(reach: Any, label: Any) -> Any:
    """True on the elements of each chunk that lie within the episode."""
    within = tf.range(label.shape[1]) < tf.maximum(tf.cast(reach, tf.int32), 1)[:, None]
    return tf.broadcast_to(within[(..., *[None] * (len(label.shape) - 2))], tf.shape(label))


def _chosen(head: Head, raw: Any, places: Any, counted: Any) -> Any:
    """The `[B, T, ...]` predictions. Fixed noise is drawn only for `places`, so padding has no effect."""
    port = head.port.noise
    if port is None:
        return unfold(head.to_action(head.choose(fold(raw))), raw) if head.port.decoded else head.choose(raw)
    draws = getattr(tf.random, f"stateless_{port.distribution}")(
        [tf.shape(places)[0], *port.shape], seed=(2, 0)
    )
    if counted is not None:  # or the draws of a repeated place would be added up
        draws *= tf.cast(counted, draws.dtype)[(..., *[None] * len(port.shape))]
    noise = tf.scatter_nd(places, draws, tf.concat([tf.shape(raw, tf.int64)[:2], port.shape], axis=0))
    return unfold(head.to_action(head.choose(fold(raw), tf.reshape(noise, [-1, *port.shape]))), raw)
