"""Saving, loading and copying Keras models."""

import inspect
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras

from streamtrain.errors import StreamtrainError, listing
from streamtrain.models.compat import all_layers, overriding
from streamtrain.models.interception import layers_of
from streamtrain.models.layers.core import replace_time_distributed

_MISSING = re.compile(r"Could not locate (class|function) '(.+?)'")


def save_model(model: keras.Model, path: Path) -> None:
    """Save a model, leaving out the optimiser that training attaches for callbacks. Checkpoints hold it."""
    with (
        overriding([] if model.compiled else [model], lambda _: {"optimizer": None}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)  # from Keras itself
        model.save(path)


def load_model(
    path: Path, custom_objects: Mapping[str, Any] | None = None, safe_mode: bool = True
) -> keras.Model:
    try:
        model = keras.saving.load_model(path, dict(custom_objects or {}), compile=False, safe_mode=safe_mode)
    except Exception as error:
        reason = None if _MISSING.search(str(error)) else error  # its traceback would add nothing
        raise StreamtrainError(f"cannot load {path}: {_cause(error)}") from reason
    replace_time_distributed(model)
    return model


def copy_model(model: keras.Model, check: Callable[[keras.Model], object] = lambda copy: None) -> keras.Model:
    """Copy a model by saving and loading it, so that one that cannot be saved fails before training."""
    own = _custom_objects(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        try:
            save_model(model, path)
            copy = load_model(path, own, safe_mode=False)
            check(copy)
            return copy
        except Exception as error:
            if lambdas := [layer.name for layer in layers_of(model, keras.layers.Lambda)]:
                raise StreamtrainError(
                    f"Keras cannot load the saved model, because a Lambda layer ({listing(lambdas)}) loses "
                    "the names that it uses. Apply keras.ops to the tensors directly, or write a Layer."
                ) from error
            raise StreamtrainError(
                f"Keras cannot save and reload the model, so its training would be lost: {_cause(error)}"
            ) from error


def own_layers(model: keras.Model) -> list[str]:
    """The names of the user's own layer classes, which a program needs in order to load the model."""
    return [
        name
        for name, part in _custom_objects(model).items()
        if inspect.isclass(part)
        and issubclass(part, keras.Layer)
        and not part.__module__.startswith(("streamtrain.", "keras_hub."))
    ]


def _custom_objects(model: keras.Model) -> dict[str, Any]:
    parts = [part for layer in all_layers(model) for part in (layer, *vars(layer).values()) if callable(part)]
    named = [part if inspect.isfunction(part) else type(part) for part in parts]
    return {
        part.__name__: part for part in named if not str(part.__module__).startswith(("keras.", "builtins"))
    }


def _cause(error: BaseException) -> str:
    """The cause of a loading error. Keras wraps it in messages that repeat the model's whole config."""
    text = str(error)
    if missing := _MISSING.search(text):
        return (
            f"it uses the custom {missing[1]} {missing[2]}. Decorate that with "
            "@keras.saving.register_keras_serializable() and import it first, or pass it in custom_objects."
        )
    if "safe_mode" in text:
        return (
            "it holds Python code (a Lambda layer). If you trust the file, "
            "load it with safe_mode=False, or name its source with --model."
        )
    return text.rpartition("Exception encountered: ")[2].strip()[:600]
