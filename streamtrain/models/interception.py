"""Finds layers anywhere in a model, and temporarily replaces their `call`.

Unlike rebuilding the model's graph, this works for functional, nested, shared and subclassed layers alike.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras

from streamtrain.models.compat import all_layers, overriding


def layers_of(model: keras.Layer, kind: Any) -> list[Any]:
    """The layers at any depth, the model included, that are instances of `kind`."""
    return [layer for layer in all_layers(model) if isinstance(layer, kind)]


def intercepting(
    layers: Iterable[keras.Operation], handler: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Within the block, `layer.call(...)` runs `handler(layer, original_call, ...)`."""
    return overriding(layers, lambda layer: {"call": partial(handler, layer, layer.call)})
