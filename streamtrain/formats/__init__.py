"""One reader per on-disk format, and their detection."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamtrain.formats.base import FileLoader
    from streamtrain.formats.detection import open_dataset, open_loader
    from streamtrain.formats.episode_files import AlohaLoader, EpisodeFilesLoader
    from streamtrain.formats.rlbench import RLBenchLoader
    from streamtrain.formats.robomimic import RobomimicLoader

# Resolved on first use, so that a loader process imports only the libraries of its own format.
_HOMES = {
    "AlohaLoader": "episode_files",
    "EpisodeFilesLoader": "episode_files",
    "FileLoader": "base",
    "RLBenchLoader": "rlbench",
    "RobomimicLoader": "robomimic",
    "open_dataset": "detection",
    "open_loader": "detection",
}

__all__ = [
    "AlohaLoader",
    "EpisodeFilesLoader",
    "FileLoader",
    "RLBenchLoader",
    "RobomimicLoader",
    "open_dataset",
    "open_loader",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
