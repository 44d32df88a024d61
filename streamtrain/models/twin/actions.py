"""Turns one step's raw outputs into actions: samples, undoes relative labels, executes chunks, and clips."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from streamtrain.data.selection import Selection
from streamtrain.models.heads.base import heads_of
from streamtrain.runtime.signature import OutputPort, Signature

_PLAN_PARTS = 3


def plan_parts(signature: Signature) -> int:
    """The number of state tensors that chunked outputs need."""
    return _PLAN_PARTS * sum(bool(port.chunk) for port in signature.outputs)


def act(
    model: keras.Model,
    signature: Signature,
    raw: Mapping[str, Any],
    given: Mapping[str, Any],
    plans: Sequence[Any] | None,
) -> tuple[dict[str, Any], list[Any]]:
    """The actions, and the plans for the next step. Every tensor has one row per episode.

    Args:
        given: the observations and the noise.
        plans: the state of chunked outputs after the previous step. At the start it is all zero, or None if
            its shapes are not yet known.
    """
    actions, following = {}, list[Any]()
    for name, head in heads_of(model, signature).items():
        port = head.port
        value = head.choose(raw[name], given[port.noise.name] if port.noise else None)
        if port.relative:
            value = _absolute(port, value, Selection.parse(port.relative, given), given)
        if port.chunk:
            value, plan = _execute(port, value, plans and plans[len(following) :][:_PLAN_PARTS])
            following += plan
        value = head.to_action(value)
        if port.bounds:
            low, high = (tf.constant(end, value.dtype, port.shape) for end in port.bounds)
            value = tf.minimum(tf.maximum(value, low), high)
        actions[name] = value
    return actions, following


def _absolute(port: OutputPort, value: Any, origin: Selection, given: Mapping[str, Any]) -> Any:
    base = given[origin.field][..., slice(*origin.part)] if origin.part else given[origin.field]
    dtype = tf.float64 if tf.float64 in (base.dtype, value.dtype) else tf.float32
    return tf.cast(value, dtype) + tf.cast(base[:, None] if port.chunk else base, dtype)


def _execute(port: OutputPort, chunk: Any, plan: Sequence[Any] | None) -> tuple[Any, list[Any]]:
    """The action to take now from a chunked output, and the next plan.

    A plan is the coming actions, the total ensemble weight of each, and the steps until the next chunk is
    used. A chunk is computed at every step, used or not, so every step takes the same time.
    """
    flat = tf.reshape(chunk, [-1, port.chunk, math.prod(chunk.shape[2:])])
    coming, weight, wait = plan or (
        tf.zeros_like(flat),
        tf.zeros_like(flat[..., :1]),
        tf.zeros_like(flat[:, :1, :1]),
    )
    due = tf.cast(wait < 0.5, flat.dtype)
    if port.ensemble is None:
        coming = due * flat + (1 - due) * coming
    else:
        # The weights 1, r, r^2... sum to s = (1 - r^n) / (1 - r), so the next one is 1 - (1 - r) s.
        added = due * tf.maximum(1 - (1 - math.exp(-port.ensemble)) * weight, 0)
        weight = weight + added
        coming = coming + added / tf.maximum(weight, 1) * (flat - coming)
    later = [tf.concat([part[:, 1:], tf.zeros_like(part[:, :1])], axis=1) for part in (coming, weight)]
    return tf.reshape(coming[:, 0], [-1, *chunk.shape[2:]]), [*later, wait + due * port.execute - 1]
