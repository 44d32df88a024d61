"""Standing in for the `call` of chosen layers, wherever in a model they lie.

This works alike for functional, nested, shared and subclassed layers, where rebuilding a graph does not.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, each once."""
    return model._flatten_layers()


@contextmanager
def intercepting(layers: Iterable[keras.Operation], handler: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `layer.call(...)` is `handler(layer, its former call, ...)`."""
    former = [(layer, vars(layer).get("call")) for layer in layers]
    for layer, _ in former:
        vars(layer)["call"] = partial(handler, layer, layer.call)
    try:
        yield
    finally:
        for layer, call in reversed(former):
            if call is None:
                del vars(layer)["call"]
            else:
                vars(layer)["call"] = call
