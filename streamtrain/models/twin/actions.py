"""Turns one step's raw outputs into actions: samples, undoes relative labels, executes chunks, and limits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from streamtrain.data.selection import Selection
from streamtrain.models.heads.base import heads_of
from streamtrain.runtime.limits import NUMPY_FUNCTIONS, Limiter
from streamtrain.runtime.signature import OutputPort, Signature

_CHUNK_PARTS, _LIMIT_PARTS = 3, 2
_TENSORFLOW_FUNCTIONS = SimpleNamespace(**{name: getattr(tf, name) for name in vars(NUMPY_FUNCTIONS)})


class Acted(NamedTuple):
    actions: dict[str, Any]
    plans: dict[str, Any]  # the new chunk of each chunked output, before any limit
    limited: dict[str, Any]  # for each output with limits, the values that they changed
    state: list[Any]


def acting_parts(signature: Signature) -> int:
    """The number of state tensors that chunks and limits need. They come last, output by output."""
    return sum(map(_parts_of, signature.outputs))


def acting_places(signature: Signature, state_parts: int) -> range:
    """The places of those tensors in a state with this many parts."""
    return range(state_parts - acting_parts(signature), state_parts)


def countdowns(signature: Signature, state_parts: int) -> list[int]:
    """The places of the counts of steps until the next chunk."""
    places, start = [], acting_places(signature, state_parts).start
    for port in signature.outputs:
        places += [start + _CHUNK_PARTS - 1] if port.chunk else []
        start += _parts_of(port)
    return places


def _parts_of(port: OutputPort) -> int:
    return _CHUNK_PARTS * bool(port.chunk) + _LIMIT_PARTS * bool(port.limits)


def act(
    model: keras.Model,
    signature: Signature,
    raw: Mapping[str, Any],
    given: Mapping[str, Any],
    state: Sequence[Any] | None,
    between: bool = False,
) -> Acted:
    """Choose the actions. Every tensor has one row per episode.

    Args:
        given: the observations and the noise.
        state: the `acting_parts` after the previous step. At the start they are all zero, or None if their
            shapes are not yet known.
        between: take no new chunk, even if one is due.
    """
    acted = Acted({}, {}, {}, [])
    parts: Iterator[Any] = iter(state or ())
    for name, head in heads_of(model, signature).items():
        port, value = head.port, None
        if not (between and port.chunk):
            value = head.choose(raw[name], given[port.noise.name] if port.noise else None)
            if port.relative:
                value = _absolute(port, value, Selection.parse(port.relative, given), given)
        if port.chunk:
            if value is not None:
                acted.plans[name] = _within_bounds(port, head.to_action(value))
            value, following = _execute(port, value, list(islice(parts, _CHUNK_PARTS)))
            acted.state.extend(following)
        value = _within_bounds(port, head.to_action(value))
        if port.limits:
            value, acted.limited[name], following = _limit(
                port, value, given, list(islice(parts, _LIMIT_PARTS))
            )
            acted.state.extend(following)
        acted.actions[name] = value
    return acted


def _absolute(port: OutputPort, value: Any, origin: Selection, given: Mapping[str, Any]) -> Any:
    base = given[origin.field][..., slice(*origin.part)] if origin.part else given[origin.field]
    dtype = tf.float64 if tf.float64 in (base.dtype, value.dtype) else tf.float32
    return tf.cast(value, dtype) + tf.cast(base[:, None] if port.chunk else base, dtype)


def _within_bounds(port: OutputPort, value: Any) -> Any:
    if not port.bounds:
        return value
    low, high = (tf.constant(end, value.dtype, port.shape) for end in port.bounds)
    return tf.minimum(tf.maximum(value, low), high)


def _execute(port: OutputPort, chunk: Any, state: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The action to take now from a chunked output, and its next state. `chunk` is used only if it is due.

    The state is the coming actions, the total ensemble weight of each, and the steps until the next chunk.
    """
    if chunk is None:
        coming, weight, wait = state
        wait = tf.cast(tf.nn.relu(tf.cast(wait, tf.float32) - 1), wait.dtype)
    else:
        flat = tf.reshape(chunk, [-1, port.chunk, math.prod(chunk.shape[2:])])
        coming, weight, wait = state or map(tf.zeros_like, (flat, flat[..., :1], flat[:, :1, :1]))
        due = tf.cast(tf.cast(wait, tf.float32) < 0.5, flat.dtype)
        if port.ensemble is None:
            coming = due * flat + (1 - due) * coming
        else:
            # The weights 1, r, r^2... sum to s = (1 - r^n) / (1 - r), so the next one is 1 - (1 - r) s.
            added = due * tf.maximum(1 - (1 - math.exp(-port.ensemble)) * weight, 0)
            weight = weight + added
            coming = coming + added / tf.maximum(weight, 1) * (flat - coming)
        wait = wait + due * port.execute - 1
    # The last action is repeated, for a caller who observes more steps than the chunk has.
    later = (
        tf.concat([coming[:, 1:], coming[:, -1:]], 1),
        tf.concat([weight[:, 1:], tf.zeros_like(weight[:, :1])], 1),
    )
    step = (-1, coming.shape[2]) if port.decoded else (-1, *port.shape)
    return tf.reshape(coming[:, 0], step), [*later, wait]


def _limit(
    port: OutputPort, value: Any, given: Mapping[str, Any], state: Sequence[Any]
) -> tuple[Any, Any, list[Any]]:
    """The limited command, the values that were changed, and the next state: that command, and a flag."""
    flat = tf.reshape(value, [-1, port.size])
    previous, flag = state or (tf.zeros_like(flat), tf.zeros_like(flat[:, :1], tf.float32))
    limiter, has_previous = Limiter(port, flat.dtype.name, _TENSORFLOW_FUNCTIONS), flag > 0
    previous = tf.where(has_previous, previous, limiter.state(given, flat))
    command, changed = limiter(flat, previous, tf.where(has_previous, limiter.step, limiter.first_step))
    shape = [-1, *port.shape]
    return tf.reshape(command, shape), tf.reshape(changed, shape), [command, tf.maximum(flag, 1.0)]
