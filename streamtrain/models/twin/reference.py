"""Computes a whole episode's actions without any state, as the reference for checking a policy."""

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.selection import Selection
from streamtrain.models.heads.base import heads_of
from streamtrain.runtime.policy import Arrays
from streamtrain.runtime.signature import OutputPort, Signature


def expected_actions(model: keras.Model, signature: Signature, raw: Arrays, given: Arrays) -> Arrays:
    """The actions for `[T, ...]` raw outputs, `given` the observations and noise of the same steps."""
    actions = {}
    for name, head in heads_of(model, signature).items():
        port = head.port
        noise = tf.constant(given[port.noise.name]) if port.noise else None
        values = np.asarray(head.choose(tf.constant(raw[name]), noise))
        if port.relative:
            origin = Selection.parse(port.relative, given)
            base = origin.take(given[origin.field])
            base = base if base.dtype == np.float64 else base.astype(np.float32)
            values = values + (base[:, None] if port.chunk else base)
        actions[name] = np.asarray(head.to_action(_executed(port, values) if port.chunk else values))
        if port.bounds:
            actions[name] = actions[name].clip(*np.array(port.bounds, values.dtype).reshape(2, *port.shape))
    return actions


def _executed(port: OutputPort, chunks: np.ndarray) -> np.ndarray:
    rows = []
    for step in range(len(chunks)):
        made = [then for then in range(0, step + 1, port.execute) if step - then < port.chunk]
        made = made[-1:] if port.ensemble is None else made
        weights = np.exp(-(port.ensemble or 0) * np.arange(len(made)))
        rows.append(np.average([chunks[then, step - then] for then in made], axis=0, weights=weights))
    return np.array(rows, chunks.dtype)
