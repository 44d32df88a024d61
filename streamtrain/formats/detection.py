"""The table of built-in formats, and detecting which format a path holds."""

import pkgutil
from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points
from itertools import chain
from typing import Any

from streamtrain.data.dataset import Dataset
from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.formats.base import FileLoader
from streamtrain.formats.common.folders import Survey, existing
from streamtrain.storage.files import Location, is_folder

FORMATS = {
    "rlbench": "streamtrain.formats.rlbench.loader:RLBenchLoader",
    "robomimic": "streamtrain.formats.robomimic.loader:RobomimicLoader",
    "aloha": "streamtrain.formats.episode_files.loader:AlohaLoader",
    "episodes": "streamtrain.formats.episode_files.loader:EpisodeFilesLoader",
    "lerobot": "streamtrain.formats.lerobot.loader:LeRobotLoader",
    "minari": "streamtrain.formats.minari.loader:MinariLoader",
    "rlds": "streamtrain.formats.rlds.loader:RLDSLoader",
    "zarr": "streamtrain.formats.zarr.loader:ZarrLoader",
    "calvin": "streamtrain.formats.calvin:CalvinLoader",
    "embeddings": "streamtrain.formats.embeddings:EmbeddingsLoader",
    "rosbag": "streamtrain.formats.rosbag.loader:RosbagLoader",
    "maniskill": "streamtrain.formats.maniskill:ManiSkillLoader",
    "donkeycar": "streamtrain.formats.json_logs.donkeycar:DonkeyCarLoader",
    "flat": "streamtrain.formats.flat:FlatLoader",
    "pickles": "streamtrain.formats.pickled_episodes:PickledEpisodesLoader",
    "csv": "streamtrain.formats.csv.loader:CSVLoader",
    "json": "streamtrain.formats.json_logs.loader:JSONLoader",
}
# These detect by little more than a file's suffix, so they are tried, in order, only if no other matches.
_FALLBACKS = ("donkeycar", "flat", "pickles", "rosbag", "json", "episodes", "csv")


def open_dataset(
    path: Location, fields: Iterable[str] | None = None, *, format: str | None = None, **options: Any
) -> Dataset:
    """Open the episodes under a folder or in a file as a `Dataset`.

    Args:
        path: a dataset's folder, a folder above it, or one file.
        fields: the only fields to read. Default: all.
        format: a value of `--format`, such as `lerobot`. Default: detected from the files.
        options: passed to the format's loader, such as `camera="wrist"` for RLBench.
    """
    return Dataset(open_loader(path, format=format, **options), fields)


def open_loader(path: Location, *, format: str | None = None, **options: Any) -> FileLoader:
    """Create the loader for `path`. The arguments are those of `open_dataset`."""
    path = existing(path)
    return loader_class(_detected(Survey.of(path)) if format is None else format)(path, **options)


def loader_class(format: str) -> type[FileLoader]:
    table = FORMATS if format in FORMATS else _third_party()
    if format not in table:
        raise StreamtrainError(unknown("format", str(format), [*FORMATS, *table]))
    try:
        found = pkgutil.resolve_name(table[format])
    except Exception as error:
        raise StreamtrainError(
            f"cannot load the format {format!r} from {table[format]}: {error!r}"
        ) from error
    if not (isinstance(found, type) and issubclass(found, FileLoader)):
        raise StreamtrainError(f"the format {format!r} ({table[format]}) is not a subclass of FileLoader")
    return found


def _third_party() -> dict[str, str]:
    """The formats that installed packages register. They cannot use the name of a built-in format."""
    points = entry_points(group="streamtrain.formats")
    return {point.name: point.value for point in points if point.name not in FORMATS}


def _third_party_matches(survey: Survey) -> Iterator[str]:
    for name in _third_party():
        try:
            if loader_class(name).detect(survey):
                yield name
        except Exception as error:  # a bug in another package must not block every other format
            warn(f"the installed format {name!r} failed, and is skipped: {error}")


def _detected(survey: Survey) -> str:
    if not survey.files:
        raise StreamtrainError(f"{survey.path} is empty: there are no episode files in it or below it")
    # A package that someone installed for these files knows them better than a general reader does.
    matches = list(_third_party_matches(survey)) or [
        name for name in FORMATS if name not in _FALLBACKS and loader_class(name).detect(survey)
    ]
    if len(matches) > 1:
        raise StreamtrainError(
            f"{survey.path} holds datasets of several formats ({listing(matches)}). "
            "Give the path of one, or choose with --format."
        )
    if found := next(
        chain(matches, (name for name in _FALLBACKS if loader_class(name).detect(survey))), None
    ):
        if found in _FALLBACKS and found != "rosbag" and survey.ending(".bag", ".db3", ".mcap"):
            warn(f"{survey.path} is read as {found}. To read its ROS bags instead, give --format rosbag.")
        return found
    seen = f"It holds {listing(dict.fromkeys(file.name for file in survey.files), 5)}. "
    raise StreamtrainError(
        f"found no episodes of a known format at {survey.path}. {seen if is_folder(survey.path) else ''}"
        f"Known formats: {listing(FORMATS, len(FORMATS))}. For any other, subclass EpisodeLoader."
    )
