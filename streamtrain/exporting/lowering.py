"""Rewrites the operations of a frozen graph that a runtime lacks, or computes differently."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from streamtrain.exporting import float64
from streamtrain.exporting.float64 import Pair
from streamtrain.models.binding import MOVING_OPERATIONS

# Maps an operation and its new inputs to its new outputs, or to None to keep the operation.
Rule = Callable[[Any, list[Any]], Sequence[Any] | None]

_ARITHMETIC = {"AddV2": float64.add, "Sub": float64.subtract, "Mul": float64.multiply}
_SIGNED = {tf.uint16: tf.int32, tf.uint64: tf.int64}  # substitutes for dtypes that LiteRT can only cast


def lowered(outputs: Sequence[Any], rules: Mapping[str, Rule], every_dtype: bool) -> list[Any]:
    """Add rewritten operations to the graph, and return the outputs that they compute.

    `every_dtype` says that the runtime supports float64 and unsigned integers, so those are left alone.
    """
    graph, new = outputs[0].graph, dict[str, Any]()
    with graph.as_default():
        for operation in graph.get_operations():
            inputs = [new.get(tensor.name, tensor) for tensor in operation.inputs]
            results: Sequence[Any] | None = None
            dtypes = set() if every_dtype else {it.dtype for it in (*operation.inputs, *operation.outputs)}
            if tf.float64 in dtypes:
                results = _as_float32_pairs(operation, inputs)
            elif dtypes & _SIGNED.keys():
                results = _as_signed(operation, inputs)
            elif operation.type in rules:
                results = rules[operation.type](operation, inputs)
            if results is None and any(tensor.name in new for tensor in operation.inputs):
                results = _recreated(operation, inputs)
            new.update(zip((tensor.name for tensor in operation.outputs), results or (), strict=False))
        found = [new.get(tensor.name, tensor) for tensor in outputs]
        return [float64.joined(result) if isinstance(result, Pair) else result for result in found]


def _recreated(operation: Any, inputs: Sequence[Any], **types: Any) -> list[Any]:
    attributes = {name: value for name, value in operation.node_def.attr.items() if not name.startswith("_")}
    attributes |= {name: tf.compat.v1.AttrValue(type=kind.as_datatype_enum) for name, kind in types.items()}
    return operation.graph.create_op(operation.type, inputs, attrs=attributes).outputs


def _as_float32_pairs(operation: Any, inputs: list[Any]) -> Sequence[Any]:
    kind, first = operation.type, operation.outputs[0]
    if kind == "Placeholder":
        return [float64.split(first)]
    if kind == "Const":
        return [float64.constant(tf.make_ndarray(operation.get_attr("value")))]
    if kind == "Cast":
        pair = inputs[0] if isinstance(inputs[0], Pair) else float64.split(inputs[0])
        return [pair if first.dtype == tf.float64 else tf.cast(pair.high, first.dtype)]
    if kind in _ARITHMETIC:
        return [_ARITHMETIC[kind](*inputs)]
    types = _substituted(operation, {tf.float64: tf.float32})

    def on(half: int) -> list[Any]:
        return _recreated(operation, [it[half] if isinstance(it, Pair) else it for it in inputs], **types)

    # Our layers do their other float64 arithmetic after subtracting the mean, so float32 is enough for it.
    highs = on(0)
    lows = on(1) if kind in {*MOVING_OPERATIONS, "SelectV2"} else map(tf.zeros_like, highs)
    return [
        Pair(high, low) if tensor.dtype == tf.float64 else high
        for tensor, high, low in zip(operation.outputs, highs, lows, strict=True)
    ]


def _as_signed(operation: Any, inputs: list[Any]) -> Sequence[Any]:
    if inputs:
        return _recreated(operation, inputs, **_substituted(operation, _SIGNED))
    (source,) = operation.outputs
    return [(tf.bitcast if source.dtype == tf.uint64 else tf.cast)(source, _SIGNED[source.dtype])]


def _substituted(operation: Any, dtypes: Mapping[Any, Any]) -> dict[str, Any]:
    """The operation's attributes that name one of the dtypes, each with its substitute."""
    attributes = operation.node_def.attr.items()
    return {
        name: new
        for name, value in attributes
        for old, new in dtypes.items()
        if value.type == old.as_datatype_enum
    }


def _resize_as_float(operation: Any, inputs: list[Any]) -> Sequence[Any]:
    """Resize in float32. Given uint8, LiteRT and ONNX Runtime would round the result to uint8."""
    (resized,) = _recreated(operation, [tf.cast(inputs[0], tf.float32), inputs[1]], T=tf.float32)
    return [tf.cast(resized, operation.outputs[0].dtype)]


FOR_LITERT: dict[str, Rule] = {
    "EnsureShape": lambda operation, inputs: inputs,
    "ResizeBilinear": _resize_as_float,
    "ResizeNearestNeighbor": _resize_as_float,
}
FOR_ONNX: dict[str, Rule] = {**FOR_LITERT, "Erfc": lambda operation, inputs: [1 - tf.math.erf(inputs[0])]}
