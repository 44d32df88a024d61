"""Taking the state of models, callbacks and random generators out as plain values, and putting it back."""

import json
import random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from streamtrain.errors import StreamtrainError
from streamtrain.models.compat import set_monitor_op

ArrayLists = dict[str, list[np.ndarray]]

_legacy_numpy: Any = np.random  # the global generator, which callbacks may draw from


def training_variables(model: keras.Model, optimizer: keras.Optimizer) -> dict[str, list[keras.Variable]]:
    """`seeds` are those of dropout and the like, which `model.weights` leaves out."""
    weights = {id(weight) for weight in model.weights}
    seeds = [variable for variable in model.variables if id(variable) not in weights]
    return {"weights": model.weights, "seeds": seeds, "optimizer": optimizer.variables}


def assign(variables: Sequence[keras.Variable], arrays: Sequence[np.ndarray], source: str) -> None:
    """All or nothing."""
    problem = (
        f"the model has {len(variables)} variables, not {len(arrays)}"
        if len(variables) != len(arrays)
        else ""
    )
    for variable, array in zip(variables, arrays, strict=False):
        if not problem and tuple(variable.shape) != array.shape:
            problem = f"{variable.path} has shape {tuple(variable.shape)}, not {array.shape}"
    if problem:
        raise StreamtrainError(f"the weights of {source} do not fit this model: {problem}")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def load_weights(model: keras.Model, arrays: ArrayLists, source: str) -> None:
    """A checkpoint's weights as they are deployed: averaged, if the run kept an average."""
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


def settle_direction(callback: keras.callbacks.Callback) -> None:
    """Tell a callback that watches a metric which way is better, before its state is taken.

    Keras would look among compiled metrics at the first epoch's end, and flip the sign of `min_delta`
    there: again after each resume.
    """
    if getattr(callback, "monitor_op", False) is None:
        if callback.mode == "auto":
            callback.mode = "max" if callback.monitor.endswith("accuracy") else "min"
        set_monitor_op(callback)


class CallbackStates:
    """The attributes that callbacks have changed since training began: plain values, and lists of arrays.

    What they have not changed, such as a `patience`, is left to whoever makes them next time.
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
    """As JSON, those attributes that come back from it unchanged."""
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
