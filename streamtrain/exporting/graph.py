"""Freezes a twin's step into one function of named tensors, which takes and returns all of its state."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.models import compat
from streamtrain.models.interception import layers_of
from streamtrain.models.twin.model import Step, Twin, step_specs
from streamtrain.runtime.signature import InputPort, OutputPort, Signature

Lower = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class StepGraph:
    function: Any  # a tf.function from the tensors of its `input_signature` to a dict of tensors
    description: dict[str, Any]  # the inputs, noise, outputs and state of policy.json


def step_graph(twin: Twin, lower: Lower | None) -> StepGraph:
    """Freeze the twin's step. `lower` rewrites it for another runtime; None leaves it for TensorFlow."""
    signature, given = twin.signature, step_specs(twin.signature, 1)
    own = _own_state(twin, given)
    state = [tf.TensorSpec(part.shape, part.dtype) for part in twin._memory]
    state += [tf.TensorSpec((1, *part.shape), part.dtype) for part in own]
    chosen: list[str] = []  # the outputs whose action is not simply their raw value

    def flat_step(*tensors: Any) -> list[Any]:
        step = _step(twin, dict(zip(given, tensors, strict=False)), tensors[len(given) :], own, lower is None)
        chosen[:] = [name for name, raw in step.raw.items() if raw is not step.actions[name]]
        return [*step.actions.values(), *map(step.raw.get, chosen), *step.state]

    # Within one step every length is known, and the converters do better without loops.
    with compat.overriding(layers_of(twin.model, keras.layers.RNN), lambda _: {"unroll": True}):
        traced = tf.function(flat_step, autograph=False).get_concrete_function(*given.values(), *state)
    frozen = compat.frozen(traced)
    produced = lower(frozen.outputs) if lower else frozen.outputs
    results, following = produced[: -len(state)], produced[-len(state) :]
    before = frozen.inputs[len(given) :]
    live = _live(results, before, following)
    pruned = frozen.prune(
        [*frozen.inputs[: len(given)], *(before[index] for index in live)],
        [*results, *(following[index] for index in live)],
    )
    description = _description(signature, chosen, traced.outputs, [state[index] for index in live])
    return StepGraph(_named(pruned, description), description)


class _AssignmentRecorder(keras.StatelessScope):
    """Records which variables are assigned. A stateful RNN does not list its state among its variables."""

    def __init__(self) -> None:
        super().__init__()
        self.changed: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        self.changed[id(update[0])] = update[0]
        super().add_update(update)


def _own_state(twin: Twin, given: dict[str, Any]) -> list[keras.Variable]:
    """The variables that a user's own twin changes in a step."""
    if not twin._keeps_state:
        return []
    twin.reset_state()
    with _AssignmentRecorder() as scope:
        twin._step({name: tf.zeros(spec.shape, spec.dtype) for name, spec in given.items()}, None)
    return list(scope.changed.values())


def _step(
    twin: Twin, given: dict[str, Any], state: Sequence[Any], own: list[keras.Variable], pad_images: bool
) -> Step:
    """One step, with the `own` variables of a user's twin passed in and out after the rest of the state."""
    memory, kept = state[: len(twin._memory)], state[len(twin._memory) :]
    if not own:
        return twin._step(given, memory, pad_images)
    with tf.init_scope():
        firsts = [variable.numpy() for variable in own]
    values = [
        tf.where(memory[0][0, 0] > 0, part[0], first) if np.any(first) else part[0]
        for part, first in zip(kept, firsts, strict=True)
    ]
    with keras.StatelessScope(list(zip(own, values, strict=True))) as scope:
        step = twin._step(given, memory, pad_images)
    return step._replace(state=[*step.state, *(scope.get_current_value(variable)[None] for variable in own)])


def _live(results: Sequence[Any], before: Sequence[Any], following: Sequence[Any]) -> list[int]:
    """The indices of the state tensors that an output depends on, at this step or a later one."""
    places = {tensor.op.name: index for index, tensor in enumerate(before)}
    seen, waiting = set(), [tensor.op for tensor in results]
    while waiting:
        if (operation := waiting.pop()).name not in seen:
            seen.add(operation.name)
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
            waiting += [following[places[operation.name]].op] if operation.name in places else []
    return [index for name, index in places.items() if name in seen]


def _description(
    signature: Signature, chosen: list[str], results: Sequence[Any], state: Sequence[Any]
) -> dict[str, Any]:
    taken: set[str] = set()

    def tensor(name: str, like: Any) -> dict[str, Any]:
        name = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        while name in taken:
            name += "x"
        taken.add(name)
        return {"shape": list(like.shape[1:]), "dtype": like.dtype.name, "tensor": name}

    given = {
        name: {"name": name, **tensor(f"in_{name}", spec)} for name, spec in step_specs(signature, 1).items()
    }
    raw = dict(zip(chosen, results[len(signature.outputs) :], strict=False))
    return {
        "rate": signature.rate,
        "inputs": [
            given[port.name] | {"optional": port.optional} | _meaning(port) for port in signature.inputs
        ],
        "noise": [given[port.name] | {"distribution": port.distribution} for port in signature.noise],
        "outputs": [
            {
                "name": port.name,
                **tensor(f"out_{port.name}", result),
                **{key: getattr(port, key) for key in ("head", "chunk", "execute", "ensemble", "relative")},
                **_meaning(port),
                "raw": tensor(f"raw_{port.name}", raw[port.name]) if port.name in raw else None,
            }
            for port, result in zip(signature.outputs, results, strict=False)
        ],
        "state": [
            tensor(f"state_{index}", spec) | {"next": f"next_state_{index}"}
            for index, spec in enumerate(state)
        ],
    }


def _meaning(port: InputPort | OutputPort) -> dict[str, Any]:
    return {
        "names": list(port.names),
        "units": port.units if isinstance(port.units, str) else list(port.units),
    }


def _named(flat: Any, description: dict[str, Any]) -> Any:
    specs = [
        tf.TensorSpec((1, *entry["shape"]), entry["dtype"], entry["tensor"])
        for entry in (*description["inputs"], *description["noise"], *description["state"])
    ]
    names = [entry["tensor"] for entry in description["outputs"]]
    names += [entry["raw"]["tensor"] for entry in description["outputs"] if entry["raw"]]
    names += [entry["next"] for entry in description["state"]]

    def step(*tensors: Any) -> dict[str, Any]:
        return dict(zip(names, flat(*tensors), strict=True))

    return tf.function(step, input_signature=specs, autograph=False)
