"""One reader per on-disk format, and their detection."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamtrain.formats.base import FileLoader
    from streamtrain.formats.calvin import CalvinLoader
    from streamtrain.formats.common.folders import Survey
    from streamtrain.formats.csv.loader import CSVLoader
    from streamtrain.formats.detection import open_dataset, open_loader
    from streamtrain.formats.embeddings import EmbeddingsLoader
    from streamtrain.formats.episode_files.loader import AlohaLoader, EpisodeFilesLoader
    from streamtrain.formats.flat import FlatLoader
    from streamtrain.formats.json_logs.donkeycar import DonkeyCarLoader
    from streamtrain.formats.json_logs.loader import JSONLoader
    from streamtrain.formats.lerobot.loader import LeRobotLoader
    from streamtrain.formats.maniskill import ManiSkillLoader
    from streamtrain.formats.minari.loader import MinariLoader
    from streamtrain.formats.pickled_episodes import PickledEpisodesLoader
    from streamtrain.formats.rlbench.loader import RLBenchLoader
    from streamtrain.formats.rlds.loader import RLDSLoader
    from streamtrain.formats.robomimic.loader import RobomimicLoader
    from streamtrain.formats.rosbag.loader import RosbagLoader
    from streamtrain.formats.zarr.loader import ZarrLoader

__all__ = [
    "AlohaLoader",
    "CSVLoader",
    "CalvinLoader",
    "DonkeyCarLoader",
    "EmbeddingsLoader",
    "EpisodeFilesLoader",
    "FileLoader",
    "FlatLoader",
    "JSONLoader",
    "LeRobotLoader",
    "ManiSkillLoader",
    "MinariLoader",
    "PickledEpisodesLoader",
    "RLBenchLoader",
    "RLDSLoader",
    "RobomimicLoader",
    "RosbagLoader",
    "Survey",
    "ZarrLoader",
    "open_dataset",
    "open_loader",
]


def __getattr__(name: str) -> Any:
    """Resolved on first use, so that a loader process imports only the libraries of its own format."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from streamtrain.formats import detection

    place = next((place for place in detection.FORMATS.values() if place.endswith(f":{name}")), None)
    return pkgutil.resolve_name(place) if place else getattr(detection, name)


def __dir__() -> list[str]:
    return list(__all__)
