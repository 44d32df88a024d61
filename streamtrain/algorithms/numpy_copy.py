"""Copies a network to NumPy, if it has only the layers of a default network for vectors."""

from typing import Any

import keras

from streamtrain.envs import numpy_network as functions
from streamtrain.envs.numpy_network import NumpyNetwork, Operation
from streamtrain.models.binding import declared_inputs
from streamtrain.models.compat import producer
from streamtrain.models.layers.core import Denormalize, Normalize, StepShape
from streamtrain.runtime.signature import Signature

_USUAL_GRU = {"activation": "tanh", "recurrent_activation": "sigmoid", "go_backwards": False}
_USUAL_GRU |= {"use_bias": True, "reset_after": True, "return_state": False}


class _UnsupportedError(Exception):
    pass


def numpy_copy(model: keras.Model, signature: Signature) -> NumpyNetwork | None:
    """The network with its present weights. None if NumPy has no copy of one of its layers."""
    if type(model).__name__ != "Functional" or len(model.outputs) > 1:
        return None
    places = {id(tensor): place for place, tensor in enumerate(declared_inputs(model).values())}
    operations: list[Operation] = []

    def place_of(tensor: Any) -> int:
        if id(tensor) not in places:
            layer, _, sources = producer(tensor)
            (function, *constants), earlier = _function_of(layer), tuple(map(place_of, sources))
            if len(earlier) > 1 and function is not functions.concatenate:
                raise _UnsupportedError
            place = places[id(tensor)] = len(places)
            operations.append(
                Operation(function, earlier + (place,) * (function is functions.gru), (*constants,))
            )
        return places[id(tensor)]

    try:
        place_of(model.outputs[0])
    except _UnsupportedError:
        return None
    return NumpyNetwork([port.name for port in signature.inputs], operations, signature.outputs[0])


def _function_of(layer: Any) -> tuple[Any, ...]:
    """The function that does what the layer does, and then its constants."""
    kind, weights = type(layer), [weight.numpy() for weight in getattr(layer, "weights", ())]
    if getattr(layer, "compute_dtype", None) != "float32":
        raise _UnsupportedError
    if kind is Normalize:
        return functions.normalize, *weights
    if kind is Denormalize:
        return functions.denormalize, layer.mean.numpy(), layer.spread.numpy()
    if kind is StepShape:
        return functions.reshape, layer.shape
    if kind is keras.layers.Concatenate and layer.axis == -1:
        return (functions.concatenate,)
    if (
        kind is keras.layers.Dense
        and len(weights) == 2
        and layer.activation.__name__ in ("linear", "relu", "tanh")
    ):
        return functions.dense, *weights, layer.activation.__name__
    if kind is keras.layers.GRU and _USUAL_GRU.items() <= layer.get_config().items():
        return functions.gru, *weights
    raise _UnsupportedError
