"""Writes Keras's HDF5 layout, which `keras.saving.load_model` reads.

Keras's own writer fails on a model with weights of its own, such as a twin, and leaves out what its reader
needs to find a registered model or an operation.
"""

import json
from pathlib import Path

import h5py
import keras

from streamtrain.models.binding import call_model, declared_inputs, raw_inputs
from streamtrain.runtime.signature import Signature


def declaring_inputs(model: keras.Model, signature: Signature) -> keras.Model:
    """Wrap a subclassed model in a functional one, since the HDF5 layout cannot say how to build it."""
    if declared_inputs(model):
        return model
    inputs = raw_inputs(signature.inputs)
    return keras.Model(list(inputs.values()), call_model(model, signature.inputs, inputs, False))


def save_h5(model: keras.Model, path: Path) -> None:
    """Save a model as HDF5. A twin's state is left out, so it loads ready for a new episode."""
    config = keras.saving.serialize_keras_object(model)["config"]
    kind = keras.saving.get_registered_name(type(model))
    with h5py.File(path, "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": kind, "config": config})
        layers = file.create_group("model_weights")
        for group in (file, layers):
            group.attrs.update(keras_version=keras.__version__, backend="tensorflow")
        layers.attrs["layer_names"] = [layer.name for layer in model.layers]
        for layer in model.layers:
            weights = [*layer.trainable_weights, *layer.non_trainable_weights]
            group = layers.create_group(layer.name)
            names = [f"{weight.name}_{index}" for index, weight in enumerate(weights)]
            group.attrs["weight_names"] = names
            for name, weight in zip(names, weights, strict=True):
                group[name] = weight.value.numpy()
