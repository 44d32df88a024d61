"""Writes a twin in each format. A writer returns its entries for policy.json."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from streamtrain.errors import StreamtrainError, listing
from streamtrain.exporting.graph import StepGraph, step_graph
from streamtrain.exporting.hdf5 import declaring_inputs, save_h5
from streamtrain.exporting.lowering import FOR_LITERT, FOR_ONNX, lowered
from streamtrain.models.startup import quietly
from streamtrain.models.twin.model import Twin
from streamtrain.runtime.signature import Signature

SEQUENCE_MODEL = "model.h5"

_ONNX_OPSET = 17
_SAVED_MODEL = "saved_model.pb"


def write_litert(twin: Twin, folder: Path, quantize: str | None = None) -> dict[str, Any]:
    from streamtrain.exporting.float16 import with_float16_weights

    def write(function: Any, file: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            _save(function, Path(scratch, _SAVED_MODEL))
            converter = tf.lite.TFLiteConverter.from_saved_model(scratch)
            converter.canonicalizing_inf_as_min_max_float = False
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
            converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize == "int8" else []
            content = converter.convert()
        file.write_bytes(with_float16_weights(content) if quantize == "float16" else content)

    with _converting("LiteRT"):
        graph = step_graph(twin, partial(lowered, rules=FOR_LITERT, every_dtype=False))
        return _written(graph, write, folder, "policy.tflite", "between.tflite")


def write_onnx(twin: Twin, folder: Path) -> dict[str, Any]:
    with _converting("ONNX"):
        graph = step_graph(twin, partial(lowered, rules=FOR_ONNX, every_dtype=True))
        return _written(graph, _save_onnx, folder, "policy.onnx", "between.onnx")


def write_saved_model(twin: Twin, folder: Path) -> dict[str, Any]:
    with _converting("a SavedModel"):
        return _written(step_graph(twin, None), _save, folder, _SAVED_MODEL, f"between/{_SAVED_MODEL}")


def write_h5(twin: Twin, folder: Path, model: keras.Model, signature: Signature) -> dict[str, Any]:
    with _converting("HDF5"):
        save_h5(declaring_inputs(model, signature), folder / SEQUENCE_MODEL)
        save_h5(twin, folder / "twin.h5")
    ports = twin.signature.to_json()
    return {
        "model": "twin.h5",
        "rate": signature.rate,
        "remembers": twin._remembers,
        "define": dict(twin.signature.define),
        "inputs": ports["inputs"],
        "outputs": ports["outputs"],
    }


WRITERS: dict[str, Callable[[Twin, Path], dict[str, Any]]] = {
    "litert": write_litert,
    "onnx": write_onnx,
    "savedmodel": write_saved_model,
}


def _written(
    graph: StepGraph, write: Callable[[Any, Path], None], folder: Path, model: str, between: str
) -> dict[str, Any]:
    write(graph.function, folder / model)
    entries = {"model": model, **graph.description, "between": None}
    if graph.between:
        write(graph.between, folder / between)
        entries["between"] = {"model": between, "tensors": [it.name for it in graph.between.input_signature]}
    return entries


def _save(function: Any, file: Path) -> None:
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(tf.Module(), str(file.parent), function.get_concrete_function(), options)


def _save_onnx(function: Any, file: Path) -> None:
    import onnx
    import tf2onnx

    model, _ = tf2onnx.convert.from_function(function, function.input_signature, _ONNX_OPSET)
    # tf2onnx copies operations that it does not know into the result, and only logs that.
    if unsupported := {
        node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type, node.domain)
    }:
        raise _unsupported_error("ONNX", unsupported)
    file.write_bytes(model.SerializeToString())


@contextmanager
def _converting(target: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (OSError, StreamtrainError):
        raise
    except Exception as error:  # the converters raise many kinds of error, with very long messages
        if unsupported := re.findall(r"'tf\.(\w+)' op is neither", str(error)):
            raise _unsupported_error(target, set(unsupported)) from error
        raise StreamtrainError(
            f"the model cannot be converted to {target}: {type(error).__name__}: {str(error).strip()[:600]}"
        ) from error


def _unsupported_error(target: str, operations: set[str]) -> StreamtrainError:
    return StreamtrainError(
        f"{target} has no built-in operator for TensorFlow's {listing(sorted(operations))}, "
        "in the form that the model needs. Replace the layer that uses it, or choose another --format."
    )
