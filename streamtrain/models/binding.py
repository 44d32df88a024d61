"""Connects the inputs and outputs of any Keras model to field names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.data.task import Label, Task
from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.models.compat import first_layer
from streamtrain.models.heads.base import class_of, head_class
from streamtrain.models.heads.decoder import giving_raw_outputs
from streamtrain.runtime.signature import InputPort, OutputPort, Signature

# TensorFlow operations that select, rearrange or cast values without computing new ones.
MOVING_OPERATIONS = {
    *("Identity", "Reshape", "EnsureShape", "Squeeze", "ExpandDims", "Cast", "Transpose"),
    *("StridedSlice", "Slice", "Split", "SplitV", "Unpack", "GatherV2", "ConcatV2", "Pack"),
}


def declared_inputs(model: keras.Model) -> dict[str, Any]:
    """The model's symbolic inputs by name, in its own order. Empty for a subclassed model."""
    if isinstance(model, keras.Sequential):
        return {model.inputs[0].name: model.inputs[0]} if hasattr(model, "inputs") else {"input": None}
    if not isinstance(model, keras.Function):
        return {}
    if isinstance(model.input, Mapping):
        return {str(path[-1]): tensor for path, tensor in keras.tree.flatten_with_path(model.input)}
    return {tensor.name: tensor for tensor in model.inputs}


def declared_outputs(model: keras.Model) -> list[str]:
    if not isinstance(model, keras.Function):
        return []
    return list(model.output) if isinstance(model.output, Mapping) else list(model.output_names)


def matching(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` refers to. Keras allows no `/` in a name, so `obs_pos` means `obs/pos`."""
    candidates = list(candidates)
    if name in candidates:
        return name
    alike = [other for other in candidates if _canonical(other) == _canonical(name)]
    return alike[0] if len(alike) == 1 else None


def call_model(
    model: keras.Model, inputs: Sequence[InputPort], fields: Mapping[str, Any], training: bool | None
) -> Any:
    """Run the model on `[B, T, ...]` tensors keyed by field."""
    declared = list(declared_inputs(model).values())
    if not declared:
        return model({port.name: fields[port.name] for port in inputs}, training=training)
    tensors = [
        fields[port.name] if symbol is None else keras.ops.cast(fields[port.name], symbol.dtype)
        for port, symbol in zip(inputs, declared, strict=True)
    ]
    if isinstance(model, keras.Sequential):
        return model(tensors[0], training=training)
    return model(keras.tree.pack_sequence_as(model.input, tensors), training=training)


def raw_inputs(ports: Sequence[InputPort]) -> dict[str, Any]:
    """A `keras.Input` for each field, to wrap a model in another."""
    return {
        port.name: keras.Input((None, *port.shape), dtype=port.dtype, name=f"raw_{number}")
        for number, port in enumerate(ports)
    }


def build_for(model: keras.Model, inputs: Sequence[InputPort]) -> None:
    """Build the model for any B and T, if it is not built yet. A traced function cannot create weights."""
    if model.built:
        return
    if isinstance(model, keras.Sequential):  # a first call would fix its B and T
        model.build(getattr(first_layer(model), "batch_shape", (None, None, *inputs[0].shape)))
    else:
        zeros = {port.name: tf.zeros((1, 2, *port.shape), port.dtype) for port in inputs}
        call_model(model, inputs, zeros, False)


def predict(
    model: keras.Model, signature: Signature, fields: Mapping[str, Any], training: bool
) -> dict[str, Any]:
    """The model's raw outputs by name, as `[B, T, *label shape]`, plus an axis of classes if categorical.

    The raw output of a sampling head or a decoder keeps the shape that its layers give it.
    """
    with giving_raw_outputs(model, [port.name for port in signature.outputs if port.decoded]):
        result = keyed(call_model(model, signature.inputs, fields, training))
    outputs = {}
    for port in signature.outputs:
        raw = result[port.key]
        has_classes = HEAD_KINDS[port.head].labels == "classes"
        step = (*port.shape, raw.shape[-1]) if has_classes else port.label_shape
        if not (port.noise or port.decoded) and tuple(raw.shape[2:]) != step:
            raw = tf.reshape(raw, tf.concat([tf.shape(raw)[:2], tf.constant(step, tf.int32)], axis=0))
        outputs[port.name] = raw
    return outputs


def bind(model: keras.Model, task: Task, input_fields: Mapping[str, str] | None = None) -> Signature:
    """Match the model's inputs and outputs to the task's fields, or raise an error that says what differs.

    Args:
        input_fields: the field for each of the model's input names, where that is known.
    """
    inputs = _bind_inputs(model, task, input_fields or {})
    graph = traced(model, inputs)
    result = keyed(graph.structured_outputs)
    names: dict[str, str | int] = dict(zip(declared_outputs(model) or map(str, result), result, strict=False))
    if all(isinstance(key, str) for key in result):
        names = {str(key): key for key in result}
    ports = []
    for name, label in task.labels.items():
        found = next(iter(names)) if len(names) == len(task.labels) == 1 else matching(name, names)
        if found is None:
            raise StreamtrainError(f"the model has no output named {name!r}. Its outputs: {listing(names)}")
        ports.append(_output_port(model, label, names[found], result[names[found]]))
    if unused := [name for name, key in names.items() if key not in {port.key for port in ports}]:
        warn(f"these outputs of the model have no label, and are not trained: {listing(unused)}")
    return Signature(inputs, tuple(ports))


def own_signature(model: keras.Model) -> Signature:
    """The signature of a model that has no dataset: it uses the model's names, and outputs are unchanged."""
    declared = declared_inputs(model)
    if not declared or any(symbol is None for symbol in declared.values()):
        raise StreamtrainError(
            "the model declares no inputs. Build it on keras.Input, or train it with Trainer."
        )
    for name, symbol in declared.items():
        _check_batch_and_time(name, symbol)
    inputs = tuple(
        InputPort(name, tuple(symbol.shape[2:]), symbol.dtype) for name, symbol in declared.items()
    )
    result = keyed(traced(model, inputs).structured_outputs)
    names = [key if isinstance(key, str) else (declared_outputs(model) or ["output"])[key] for key in result]
    for name, raw in zip(names, result.values(), strict=True):
        _check_time_axis(name, raw)
    outputs = (
        OutputPort(name, tuple(raw.shape[2:]), raw.dtype.name, "mse", key)
        for name, (key, raw) in zip(names, result.items(), strict=True)
    )
    return Signature(inputs, tuple(outputs))


def _canonical(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def keyed(result: Any) -> dict[Any, Any]:
    """A model's outputs by their own keys, or by position if they have none."""
    return dict(result) if isinstance(result, Mapping) else dict(enumerate(keras.tree.flatten(result)))


def _check_batch_and_time(name: str, symbol: Any) -> None:
    if len(symbol.shape) < 2 or tuple(symbol.shape[:2]) != (None, None):
        step = symbol.shape[1 if len(symbol.shape) == 2 else 2 :]
        raise StreamtrainError(
            f"the model's input {name!r} has shape {symbol.shape}, but batches are [B, T, ...] with any "
            f"B and T. Declare a time axis and no batch size, as keras.Input({(None, *step)})."
        )


def _check_time_axis(name: str, raw: Any) -> None:
    if len(raw.shape) < 2 or raw.shape[1] is not None:
        raise StreamtrainError(
            f"the model's output {name!r} has shape {tuple(raw.shape)}, with no time axis. It must give a "
            "value for every step; recurrent layers need return_sequences=True."
        )


def _bind_inputs(model: keras.Model, task: Task, input_fields: Mapping[str, str]) -> tuple[InputPort, ...]:
    ports = []
    declared = declared_inputs(model) or dict.fromkeys(task.inputs)
    for name, symbol in declared.items():
        only = next(iter(task.inputs)) if len(declared) == len(task.inputs) == 1 else None
        found = input_fields.get(name) or matching(name, task.inputs) or only
        if found is None:
            raise StreamtrainError(
                f"the model's inputs must be named for fields: {unknown('input', name, task.inputs)}"
            )
        field = task.inputs[found]
        if symbol is not None:
            _check_batch_and_time(name, symbol)
            step = tuple(symbol.shape[2:])
            fits = len(step) == len(field.shape) and all(
                a in (None, b) for a, b in zip(step, field.shape, strict=True)
            )
            if not fits and (step, field.shape) != ((1,), ()):  # Keras adds that axis itself
                raise StreamtrainError(
                    f"the model's input {name!r} takes steps of shape {step}, but {found} is {field}"
                )
            moments = task.statistics.get(found)
            if "float" not in symbol.dtype and moments and not moments.whole:
                raise StreamtrainError(
                    f"the model's input {name!r} is {symbol.dtype}, but {found} holds fractions"
                )
        ports.append(InputPort(found, field.shape, field.dtype.name))
    if unused := task.inputs.keys() - {port.name for port in ports}:
        raise StreamtrainError(
            f"the model has no input for {listing(sorted(unused))}. Add one, or change --inputs."
        )
    return tuple(ports)


def traced(model: keras.Model, inputs: Sequence[InputPort]) -> Any:
    """The model's TensorFlow graph, for any B and T."""
    build_for(model, inputs)
    specs = {port.name: tf.TensorSpec((None, None, *port.shape), port.dtype) for port in inputs}
    function = tf.function(
        lambda fields: call_model(model, inputs, dict(zip(specs, fields, strict=True)), False),
        autograph=False,
    )
    return function.get_concrete_function(list(specs.values())).graph


def _output_port(model: keras.Model, label: Label, key: str | int, raw: Any) -> OutputPort:
    output, kind, head = label.output, label.output.kind, head_class(label.output.head)
    learned = (max(1, output.chunk), len(output.coding.sources)) if output.coding else label.field.shape
    port = OutputPort(
        output.name,
        label.action_shape,
        label.field.dtype.name,
        output.head,
        key,
        _last_operations(raw) == {head.activation},
        output.chunk,
        relative=str(output.relative) if output.relative else None,
        noise_distribution=kind.noise,
        noise_shape=(kind.noise_shape or learned) if kind.noise else (),
        decoded=output.coding is not None,
    )
    class_of(port)(port, model)  # raises if the model lacks a layer that the head needs
    _check_time_axis(output.name, raw)
    if not port.decoded and not head.fits(label, step := tuple(raw.shape[2:])):
        raise StreamtrainError(
            f"the model's output {output.name!r} gives steps of shape {step}, "
            f"but {output} needs {label.raw_shape}"
        )
    return port


def _last_operations(tensor: Any) -> set[str]:
    """The kinds of operation that computed the values, looking through those that only move them."""
    operation = tensor.op
    if operation.type not in MOVING_OPERATIONS:
        return {operation.type}
    return set().union(*(_last_operations(source) for source in operation.inputs if source.dtype.is_floating))
