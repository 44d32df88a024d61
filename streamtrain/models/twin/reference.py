"""Computes a whole episode's actions without any state, as the reference for checking a policy."""

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.selection import Selection
from streamtrain.models.heads.base import Head, heads_of
from streamtrain.runtime.limits import Limiter
from streamtrain.runtime.signature import Arrays, OutputPort, Signature


def expected_actions(model: keras.Model, signature: Signature, raw: Arrays, given: Arrays) -> Arrays:
    """The actions for `[T, ...]` raw outputs, `given` the observations and noise of the same steps."""
    actions = {}
    for name, head in heads_of(model, signature).items():
        port, values = head.port, _chosen(head, raw[name], given)
        actions[name] = _commands(head, _executed(port, values) if port.chunk else values, given)
    return actions


def expected_plans(model: keras.Model, signature: Signature, raw: Arrays, given: Arrays) -> Arrays:
    """The chunk that each chunked output plans at the first step."""
    return {
        name: _commands(head, _chosen(head, raw[name], given)[0], given)
        for name, head in heads_of(model, signature).items()
        if head.port.chunk
    }


def _chosen(head: Head, raw: np.ndarray, given: Arrays) -> np.ndarray:
    port = head.port
    noise = tf.constant(given[port.noise.name]) if port.noise else None
    values = np.asarray(head.choose(tf.constant(raw), noise))
    if port.relative:
        origin = Selection.parse(port.relative, given)
        base = origin.take(given[origin.field])
        base = base if base.dtype == np.float64 else base.astype(np.float32)
        values = values + (base[:, None] if port.chunk else base)
    return values


def _commands(head: Head, values: np.ndarray, given: Arrays) -> np.ndarray:
    """The commands of consecutive steps, from an episode's first on."""
    port, actions = head.port, np.asarray(head.to_action(values))
    if port.bounds:
        actions = actions.clip(*np.array(port.bounds, values.dtype).reshape(2, *port.shape))
    if port.limits:
        limiter, first = Limiter(port, actions.dtype), {name: rows[:1] for name, rows in given.items()}
        actions = limiter.along(actions.reshape(-1, port.size), first, limiter.first_step)[0].reshape(
            actions.shape
        )
    return actions


def _executed(port: OutputPort, chunks: np.ndarray) -> np.ndarray:
    rows = []
    for step in range(len(chunks)):
        made = [then for then in range(0, step + 1, port.execute) if step - then < port.chunk]
        made = made[-1:] if port.ensemble is None else made
        weights = np.exp(-(port.ensemble or 0) * np.arange(len(made)))
        rows.append(np.average([chunks[then, step - then] for then in made], axis=0, weights=weights))
    return np.array(rows, chunks.dtype)
