"""Stream recorded episodes from disk into a Keras policy with a checked stateful twin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from streamtrain.algorithms.train import dagger, dqn, ppo
    from streamtrain.data.dataset import Dataset
    from streamtrain.data.loader import EpisodeLoader
    from streamtrain.data.metadata import Metadata
    from streamtrain.envs.writer import EpisodeWriter
    from streamtrain.errors import StreamtrainError
    from streamtrain.exporting.export import export
    from streamtrain.formats.detection import open_dataset
    from streamtrain.models.network import build_network
    from streamtrain.models.twin.model import stateful_twin
    from streamtrain.runtime.client import connect
    from streamtrain.runtime.controller import Controller
    from streamtrain.runtime.ros_inputs import RosInputs
    from streamtrain.stream.episode_stream import EpisodeStream
    from streamtrain.training.loading import load_policy
    from streamtrain.training.trainer import Trainer
    from streamtrain.workflows.collect import collect
    from streamtrain.workflows.rollout import rollout

# Names are resolved on first use, so that `import streamtrain` never imports TensorFlow.
_HOMES = {
    "Controller": "runtime.controller",
    "Dataset": "data.dataset",
    "EpisodeLoader": "data.loader",
    "EpisodeStream": "stream.episode_stream",
    "EpisodeWriter": "envs.writer",
    "Metadata": "data.metadata",
    "RosInputs": "runtime.ros_inputs",
    "StreamtrainError": "errors",
    "Trainer": "training.trainer",
    "build_network": "models.network",
    "collect": "workflows.collect",
    "connect": "runtime.client",
    "dagger": "algorithms.train",
    "dqn": "algorithms.train",
    "export": "exporting.export",
    "load_policy": "training.loading",
    "open_dataset": "formats.detection",
    "ppo": "algorithms.train",
    "rollout": "workflows.rollout",
    "stateful_twin": "models.twin.model",
}

__all__ = [
    "Controller",
    "Dataset",
    "EpisodeLoader",
    "EpisodeStream",
    "EpisodeWriter",
    "Metadata",
    "RosInputs",
    "StreamtrainError",
    "Trainer",
    "build_network",
    "collect",
    "connect",
    "dagger",
    "dqn",
    "export",
    "load_policy",
    "open_dataset",
    "ppo",
    "rollout",
    "stateful_twin",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamtrain' has no attribute {name!r}")
    return getattr(import_module(f"streamtrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
