"""Online training: DAgger, PPO and DQN. Importing `Callback` imports TensorFlow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamtrain.algorithms.callback import Callback

__all__ = ["Callback"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("streamtrain.models")
    return import_module(f"{__name__}.callback").Callback
