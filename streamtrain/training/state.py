"""Captures and restores the state of models, callbacks and random generators, as plain values."""

import json
import random
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from streamtrain.errors import StreamtrainError
from streamtrain.models.compat import set_monitor_op

ArrayLists = dict[str, list[np.ndarray]]

_RISING = re.compile(r"accuracy$|^rollout_(success_rate|mean_return)")
_legacy_numpy: Any = np.random  # the global generator, which callbacks may draw from


def training_variables(model: keras.Model, optimizer: keras.Optimizer) -> dict[str, list[keras.Variable]]:
    """The variables to checkpoint. `seeds` are the random states, as of dropout, not in `model.weights`."""
    weights = {id(weight) for weight in model.weights}
    seeds = [variable for variable in model.variables if id(variable) not in weights]
    return {"weights": model.weights, "seeds": seeds, "optimizer": optimizer.variables}


def assign(variables: Sequence[keras.Variable], arrays: Sequence[np.ndarray], source: str) -> None:
    """Assign the arrays to the variables. If any does not fit, raise before changing anything."""
    problems = [
        f"{variable.path} has shape {tuple(variable.shape)}, not {array.shape}"
        for variable, array in zip(variables, arrays, strict=False)
        if tuple(variable.shape) != array.shape
    ]
    if len(variables) != len(arrays):
        problems = [f"the model has {len(variables)} variables, not {len(arrays)}"]
    if problems:
        raise StreamtrainError(f"the weights of {source} do not fit this model: {problems[0]}")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def load_weights(model: keras.Model, arrays: ArrayLists, source: str) -> None:
    """Load a checkpoint's weights for deployment: their moving average, if the run kept one."""
    assign(model.weights, arrays["weights"], source)
    if "average" in arrays:
        assign([model.weights[index] for index in arrays["averaged"][0]], arrays["average"], source)


def generator_state() -> dict[str, Any]:
    name, words, *rest = _legacy_numpy.get_state()
    return {"python": random.getstate(), "numpy": [name, words.tolist(), *rest]}


def restore_generators(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    _legacy_numpy.set_state(tuple(state["numpy"]))


def resolve_monitor_mode(callback: keras.callbacks.Callback) -> None:
    """Tell a callback whether its monitored metric should rise or fall, before its state is captured.

    Keras would decide at the end of the first epoch, from compiled metrics, and flip the sign of
    `min_delta` then. It would flip it again after each resume.
    """
    if getattr(callback, "monitor_op", False) is None:
        if callback.mode == "auto":
            callback.mode = "max" if _RISING.search(callback.monitor) else "min"
        set_monitor_op(callback)


class CallbackStates:
    """Saves and restores the attributes that callbacks change in training: plain values and lists of arrays.

    Unchanged attributes, such as `patience`, are not saved, so a resumed run can give new values.
    """

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._callbacks: dict[str, keras.callbacks.Callback] = {}
        for callback in callbacks:
            kind = type(callback).__name__
            number = sum(name.startswith(f"{kind}#") for name in self._callbacks)
            self._callbacks[f"{kind}#{number}"] = callback
        self._initial = {name: _plain_attributes(callback) for name, callback in self._callbacks.items()}

    def capture(self) -> tuple[dict[str, Any], ArrayLists]:
        values, arrays = {}, {}
        for name, callback in self._callbacks.items():
            plain = _plain_attributes(callback)
            values[name] = {key: text for key, text in plain.items() if self._initial[name].get(key) != text}
            for key, value in vars(callback).items():
                if isinstance(value, list) and value and all(isinstance(item, np.ndarray) for item in value):
                    arrays[f"callback/{name}/{key}"] = value
        return values, arrays

    def restore(self, values: dict[str, Any], arrays: ArrayLists) -> None:
        for name, callback in self._callbacks.items():
            for key, text in values.get(name, {}).items():
                setattr(callback, key, json.loads(text))
            for owner, items in arrays.items():
                if owner.startswith(f"callback/{name}/"):
                    setattr(callback, owner.rpartition("/")[2], items)


def _plain_attributes(callback: keras.callbacks.Callback) -> dict[str, str]:
    """The JSON text of each attribute that survives a round trip through JSON."""
    plain = {}
    for key, value in vars(callback).items():
        try:
            text = json.dumps(value, default=_python_scalar)
        except (TypeError, ValueError):
            continue
        if key != "params" and (isinstance(value, float | np.floating) or json.loads(text) == value):
            plain[key] = text
    return plain


def _python_scalar(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise TypeError
    return value.item()
