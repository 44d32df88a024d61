"""A user's own loss or metric as terms of the objective. Their code sees real steps only, never padding."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain import user_code
from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.errors import StreamtrainError
from streamtrain.models.heads.base import safe_log
from streamtrain.runtime.signature import OutputPort
from streamtrain.training.objective import Term

_TRIAL_ROWS = 7


def is_direct(port: OutputPort) -> bool:
    """Whether the model's raw output is its prediction, or the logits of that."""
    return not (port.noise or port.decoded)


class OwnTerm:
    """A function of `(y_true, y_pred)`, with one row for each step, or for each real step of each chunk.

    Args:
        what: names it in errors.

    Attributes:
        parts: the suffixes of the names of its terms.
        has_rows: it gives a value for each row, rather than one for the batch.
    """

    def __init__(self, source: Any, port: OutputPort, what: str) -> None:
        self.parts = [""]
        self.has_rows = True
        self._source, self._port, self._what = source, port, what
        function = source.call if isinstance(source, keras.Loss) else source

        def call(y_true: Any, y_pred: Any) -> Any:
            return function(y_true, y_pred)

        self._function = tf.function(call, reduce_retracing=True)  # with AutoGraph, as in Keras's own fit

    def try_out(self, step: tuple[int, ...], as_loss: bool) -> None:
        """Reject a function that cannot be used, on made-up predictions of this shape."""
        port, chunk = self._port, (self._port.chunk,) * bool(self._port.chunk)
        predicted = tf.fill((_TRIAL_ROWS, *chunk, *step), 0.5)
        label = tf.ones((_TRIAL_ROWS, *port.label_shape), port.dtype)
        with user_code.reporting(self._what), tf.GradientTape() as tape:
            tape.watch(predicted)
            label, given, _ = self._arguments(label, predicted, tf.ones_like(label, bool))
            values = self._trial(label, given)
        self.has_rows = bool(values.shape.rank)
        if self.has_rows and values.shape[0] != len(label):
            raise StreamtrainError(
                f"{self._what} gave shape {values.shape} for y_true of {label.shape} and y_pred of "
                f"{given.shape}. It must give a value for each row."
            )
        if as_loss and (not values.dtype.is_floating or tape.gradient(values, predicted) is None):
            raise StreamtrainError(f"{self._what} has no gradient with respect to y_pred")

    def terms(self, label: Any, predicted: Any, present: Any, rows: Any, training: bool) -> list[Term]:
        """One term for each of `parts`. `rows` is the batch's row of each step."""
        label, predicted, steps = self._arguments(label, predicted, present)
        values = tf.cast(self._function(label, predicted), tf.float32)
        if self.has_rows:
            values = tf.reduce_mean(values, tf.range(1, tf.rank(values)))
        values = tf.ensure_shape(values + tf.zeros(tf.shape(label)[:1]), [None])
        if steps is not None:
            values = tf.math.unsorted_segment_mean(values, steps, tf.size(rows))
        return [Term(values, rows)]

    def result(self, totals: np.ndarray) -> float:
        """The figure to report, from the `[2, parts]` sums and counts."""
        return float(totals[0, 0] / totals[1, 0])

    def _trial(self, label: Any, predicted: Any) -> Any:
        return tf.convert_to_tensor(self._function(label, predicted))

    def _arguments(self, label: Any, predicted: Any, present: Any) -> tuple[Any, Any, Any]:
        """`y_true`, `y_pred`, and with chunks the step that each of their rows belongs to."""
        port, steps = self._port, None
        if port.chunk:
            places = tf.where(tf.reshape(present, [-1, port.chunk, math.prod(port.shape)])[:, :, 0])
            label, predicted, steps = (
                tf.gather_nd(label, places),
                tf.gather_nd(predicted, places),
                places[:, 0],
            )
        if predicted.shape.rank == 1:  # Keras's functions reduce the last axis
            label, predicted = label[:, None], predicted[:, None]
        if HEAD_KINDS[port.head].labels != "classes":
            label = tf.cast(label, predicted.dtype)
        return label, self._in_its_form(predicted), steps

    def _in_its_form(self, predicted: Any) -> Any:
        """Keras's own losses and metrics take probabilities, unless they were made with `from_logits`."""
        labels, source = HEAD_KINDS[self._port.head].labels, self._source
        owner = source if inspect.isfunction(source) else type(source)
        is_built_in = owner.__module__.startswith("keras.")
        wrapped = source.get_config().get("fn") if is_built_in and hasattr(source, "get_config") else None
        if labels == "continuous" or not is_built_in or wrapped:
            return predicted
        if self._port.probabilities != bool(getattr(source, "from_logits", False)):
            return predicted
        if self._port.probabilities:
            return safe_log(predicted) - (safe_log(1 - predicted) if labels == "flags" else 0)
        return tf.sigmoid(predicted) if labels == "flags" else tf.nn.softmax(predicted)


class KerasMetric(OwnTerm):
    """A `keras.Metric`, which need not be a mean. Its variables are sums, so each number is a term."""

    def _trial(self, label: Any, predicted: Any) -> Any:
        self._source.update_state(label, predicted)  # some create their variables only now
        self._source.reset_state()
        self._shapes = [tuple(it.shape) for it in self._source.variables]
        self.parts = [f"#{number}" for number in range(sum(map(math.prod, self._shapes)))]
        return tf.zeros(len(label))

    def terms(self, label: Any, predicted: Any, present: Any, rows: Any, training: bool) -> list[Term]:
        label, predicted, steps = self._arguments(label, predicted, present)
        rows = rows if steps is None else tf.gather(rows, steps)
        groups = tf.zeros_like(rows) if training else rows  # only validation needs each episode's own
        distinct = tf.unique(groups).y

        def state_of(group: Any) -> Any:
            zeros = [tf.zeros(it.shape, it.dtype) for it in self._source.variables]
            own = (tf.boolean_mask(it, groups == group) for it in (label, predicted))
            state = self._source.stateless_update_state(zeros, *own)
            return tf.concat([tf.reshape(tf.cast(it, tf.float64), [-1]) for it in state], 0)

        each = tf.TensorSpec([len(self.parts)], tf.float64)
        states = tf.map_fn(state_of, distinct, fn_output_signature=each)
        return [Term(values, distinct) for values in tf.unstack(states, len(self.parts), axis=1)]

    def result(self, totals: np.ndarray) -> float:
        flat = np.split(totals[0], np.cumsum(list(map(math.prod, self._shapes)))[:-1])
        state = [
            tf.cast(part.reshape(like.shape), like.dtype)
            for part, like in zip(flat, self._source.variables, strict=True)
        ]
        return float(np.mean(self._source.stateless_result(state)))


def own_term(source: Callable[..., Any], port: OutputPort, what: str) -> OwnTerm:
    return (KerasMetric if isinstance(source, keras.Metric) else OwnTerm)(source, port, what)


OwnMetrics = Mapping[str, Mapping[str, OwnTerm]]  # by output, and then by the column of the history
