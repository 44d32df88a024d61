"""Stores the weights of a LiteRT model as float16.

The converter's own option converts every constant, and three digits are too few for a field's mean and
spread. Here only the kernels of dense and convolutional layers are converted.
"""

import copy
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_KINDS = schema.BuiltinOperator
_WITH_KERNELS = {_KINDS.FULLY_CONNECTED, _KINDS.CONV_2D, _KINDS.DEPTHWISE_CONV_2D}
_FROM_FLOAT16 = 3  # the version of DEQUANTIZE that takes float16


def with_float16_weights(content: bytes) -> bytes:
    model = schema.ModelT.InitFromPackedBuf(content)
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = _KINDS.DEQUANTIZE
    code.version = _FROM_FLOAT16
    model.operatorCodes.append(code)
    for graph in model.subgraphs:
        kernels = {
            int(operator.inputs[1])
            for operator in graph.operators
            if model.operatorCodes[operator.opcodeIndex].builtinCode in _WITH_KERNELS
        }
        graph.operators[:0] = filter(None, [_to_float16(model, graph, index) for index in sorted(kernels)])
    used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    for index in set(range(len(model.buffers))) - used - {entry.buffer for entry in model.metadata or ()}:
        model.buffers[index] = schema.BufferT()
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _to_float16(model: Any, graph: Any, index: int) -> Any:
    """Store a kernel as float16 and return the operator that restores it, or None if it is left unchanged."""
    kernel = graph.tensors[index]
    data = model.buffers[kernel.buffer].data
    if data is None or kernel.type != schema.TensorType.FLOAT32:
        return None
    values = np.frombuffer(data, np.float32)
    if np.abs(values).max(initial=0) > np.finfo(np.float16).max:
        return None
    half, buffer, merge_ranges = copy.copy(kernel), schema.BufferT(), schema.OperatorT()
    buffer.data = values.astype(np.float16).view(np.uint8)
    half.name = kernel.name + b"_float16"
    half.type, half.buffer = schema.TensorType.FLOAT16, len(model.buffers)
    merge_ranges.opcodeIndex = len(model.operatorCodes) - 1
    merge_ranges.inputs, merge_ranges.outputs = [len(graph.tensors)], [index]
    kernel.buffer = 0  # no data
    model.buffers.append(buffer)
    graph.tensors.append(half)
    return merge_ranges
