"""Freezes a twin's step into one function of named tensors, which takes and returns all of its state."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from streamtrain.models import compat
from streamtrain.models.interception import layers_of
from streamtrain.models.twin.actions import acting_places, countdowns
from streamtrain.models.twin.model import Step, Twin, step_specs
from streamtrain.runtime.signature import InputPort, OutputPort, Signature

Lower = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class StepGraph:
    """Each function is a tf.function from the tensors of its `input_signature` to a dict of tensors."""

    function: Any
    between: Any | None  # for the steps that take no new chunk, if there are chunks
    description: dict[str, Any]  # the inputs, noise, outputs and state of policy.json


class _Frozen(NamedTuple):
    function: Any  # from all observations, noise and state
    results: dict[tuple[str, str], Any]  # by the output's name, and the key under it in policy.json
    state: list[Any]


def step_graph(twin: Twin, lower: Lower | None) -> StepGraph:
    """Freeze the twin's step. `lower` rewrites it for another runtime; None leaves it for TensorFlow."""
    signature, given = twin.signature, step_specs(twin.signature, 1)
    own = _own_state(twin, given)
    state = [tf.TensorSpec(part.shape, part.dtype) for part in twin._memory]
    state += [tf.TensorSpec((1, *part.shape), part.dtype) for part in own]
    counts = countdowns(signature, len(twin._memory))

    def frozen(between: bool) -> _Frozen:
        keys: list[tuple[str, str]] = []

        def flat_step(*tensors: Any) -> list[Any]:
            observed = dict(zip(given, tensors, strict=False))
            step = _step(twin, observed, tensors[len(given) :], own, lower is None, between)
            # An action that is simply the raw value has no second tensor.
            raw = {name: it for name, it in step.raw.items() if it is not step.actions[name] and not between}
            parts = {"out": step.actions, "raw": raw, "plan": step.plans, "limited": step.limited}
            keys[:] = [(name, key) for key, part in parts.items() for name in part]
            return [*(parts[key][name] for name, key in keys), *step.state]

        # Within one step every length is known, and the converters do better without loops.
        with compat.overriding(layers_of(twin.model, keras.layers.RNN), lambda _: {"unroll": True}):
            traced = tf.function(flat_step, autograph=False).get_concrete_function(*given.values(), *state)
        function = compat.frozen(traced)
        produced = lower(function.outputs) if lower else function.outputs
        for tensor, like in zip(produced, traced.outputs, strict=True):
            tensor.set_shape(like.shape)
        return _Frozen(function, dict(zip(keys, produced, strict=False)), list(produced[len(keys) :]))

    whole = frozen(between=False)
    before = whole.function.inputs[len(given) :]
    needed = _needed(
        whole.results.values(), dict(zip((it.op.name for it in before), whole.state, strict=True))
    )
    live = [index for index, tensor in enumerate(before) if tensor.op.name in needed]
    acting = acting_places(signature, len(twin._memory))
    entries = [(state[index], {"acting": index in acting, "countdown": index in counts}) for index in live]
    description = _description(replace(signature, remembers=twin._remembers), whole.results, entries)
    between = _named(frozen(between=True), live, description, every_input=False) if counts else None
    return StepGraph(_named(whole, live, description, every_input=True), between, description)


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
    twin: Twin,
    given: dict[str, Any],
    state: Sequence[Any],
    own: list[keras.Variable],
    pad_images: bool,
    between: bool,
) -> Step:
    """One step, with the `own` variables of a user's twin passed in and out after the rest of the state."""
    memory, kept = state[: len(twin._memory)], state[len(twin._memory) :]
    if not own:
        return twin._step(given, memory, pad_images, between)
    with tf.init_scope():
        firsts = [variable.numpy() for variable in own]
    values = [
        tf.where(memory[0][0, 0] > 0, part[0], first) if np.any(first) else part[0]
        for part, first in zip(kept, firsts, strict=True)
    ]
    with keras.StatelessScope(list(zip(own, values, strict=True))) as scope:
        step = twin._step(given, memory, pad_images, between)
    return step._replace(state=[*step.state, *(scope.get_current_value(variable)[None] for variable in own)])


def _needed(results: Iterable[Any], following: Mapping[str, Any]) -> set[str]:
    """The names of the operations that the results depend on, at this step or an earlier one.

    Args:
        following: the next value of each state tensor, by its name.
    """
    seen, waiting = set(), [tensor.op for tensor in results]
    while waiting:
        if (operation := waiting.pop()).name not in seen:
            seen.add(operation.name)
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
            waiting += [following[operation.name].op] if operation.name in following else []
    return seen


def _description(
    signature: Signature, results: Mapping[tuple[str, str], Any], state: Sequence[tuple[Any, dict[str, bool]]]
) -> dict[str, Any]:
    """`state` has each part's spec, and its further entries."""
    taken: set[str] = set()

    def tensor(name: str, like: Any) -> dict[str, Any]:
        name = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        while name in taken:
            name += "x"
        taken.add(name)
        return {"shape": list(like.shape[1:]), "dtype": like.dtype.name, "tensor": name}

    def result(port: OutputPort, key: str) -> dict[str, Any] | None:
        return tensor(f"{key}_{port.name}", results[port.name, key]) if (port.name, key) in results else None

    given = {
        name: {"name": name, **tensor(f"in_{name}", spec)} for name, spec in step_specs(signature, 1).items()
    }
    return {
        "rate": signature.rate,
        "remembers": signature.remembers,
        "define": dict(signature.define),
        "inputs": [
            given[port.name] | _entries(port, "optional", *["text"] * bool(port.text))
            for port in signature.inputs
        ],
        "noise": [given[port.name] | {"distribution": port.distribution} for port in signature.noise],
        "outputs": [
            {
                "name": port.name,
                **(result(port, "out") or {}),
                **_entries(port, "head", "chunk", "execute", "ensemble", "relative", "motion", "limits"),
                **{key: result(port, key) for key in ("raw", "plan", "limited")},
            }
            for port in signature.outputs
        ],
        "state": [
            tensor(f"state_{index}", spec) | {"next": f"next_state_{index}", **further}
            for index, (spec, further) in enumerate(state)
        ],
    }


def _entries(port: InputPort | OutputPort, *keys: str) -> dict[str, Any]:
    values = asdict(port)
    return {key: values[key] for key in ("names", "units", "low", "high", *keys)}


def _named(frozen: _Frozen, live: Sequence[int], description: dict[str, Any], every_input: bool) -> Any:
    """The frozen step with the description's names. Unless `every_input`, unused inputs are left out."""
    given, outputs = (
        description["inputs"] + description["noise"],
        {it["name"]: it for it in description["outputs"]},
    )
    results = {
        (outputs[name] if key == "out" else outputs[name][key])["tensor"]: tensor
        for (name, key), tensor in frozen.results.items()
    }
    results |= {
        entry["next"]: frozen.state[index] for entry, index in zip(description["state"], live, strict=True)
    }
    tensors = frozen.function.inputs
    tensors = [*tensors[: len(given)], *(tensors[len(given) + index] for index in live)]
    needed = _needed(results.values(), {})
    inputs = [
        pair
        for pair in zip(given + description["state"], tensors, strict=True)
        if every_input or pair[1].op.name in needed
    ]
    pruned = frozen.function.prune([tensor for _, tensor in inputs], list(results.values()))

    def step(*tensors: Any) -> dict[str, Any]:
        return dict(zip(results, pruned(*tensors), strict=True))

    specs = [tf.TensorSpec((1, *entry["shape"]), entry["dtype"], entry["tensor"]) for entry, _ in inputs]
    return tf.function(step, input_signature=specs, autograph=False)
