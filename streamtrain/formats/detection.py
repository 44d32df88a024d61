"""Opening a path without being told its format."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from streamtrain.data.dataset import Dataset
from streamtrain.errors import StreamtrainError, listing, unknown
from streamtrain.formats.base import FileLoader
from streamtrain.formats.folders import PathLike, Survey, existing

FORMATS = {
    "rlbench": "streamtrain.formats.rlbench:RLBenchLoader",
    "robomimic": "streamtrain.formats.robomimic:RobomimicLoader",
    "aloha": "streamtrain.formats.episode_files:AlohaLoader",
    "episodes": "streamtrain.formats.episode_files:EpisodeFilesLoader",
}
# These go by little more than a file's suffix, so they are asked, in order, only if no other matches.
_FALLBACKS = ("episodes",)


def open_dataset(
    path: PathLike, fields: Iterable[str] | None = None, *, format: str | None = None, **options: Any
) -> Dataset:
    """The episodes under a folder or in a file.

    Args:
        path: a dataset's folder, a folder above it, or one file.
        fields: the only fields to read. Default: all.
        format: a name in `FORMATS`. Default: detected from the files.
        options: passed to the format's loader, such as `camera="wrist"` for RLBench.
    """
    return Dataset(open_loader(path, format, **options), fields)


def open_loader(path: PathLike, format: str | None = None, **options: Any) -> FileLoader:
    """The built-in loader for `path`. The arguments are those of `open_dataset`."""
    path = existing(path)
    return loader_class(_detected(Survey.of(path)) if format is None else format)(path, **options)


def loader_class(format: str) -> type[FileLoader]:
    if format not in FORMATS:
        raise StreamtrainError(unknown("format", str(format), FORMATS))
    module, _, name = FORMATS[format].partition(":")
    return getattr(import_module(module), name)


def _detected(survey: Survey) -> str:
    if not survey.files:
        raise StreamtrainError(f"{survey.path} is empty: there are no episode files in it or below it")
    matches = [name for name in FORMATS if name not in _FALLBACKS and loader_class(name).detect(survey)]
    if len(matches) > 1:
        raise StreamtrainError(
            f"{survey.path} holds datasets of several formats ({listing(matches)}). Give the path of one."
        )
    found = matches or [name for name in _FALLBACKS if loader_class(name).detect(survey)]
    if found:
        return found[0]
    seen = f"It holds {listing(dict.fromkeys(file.name for file in survey.files), 5)}. "
    raise StreamtrainError(
        f"found no episodes of a known format at {survey.path}. {seen if survey.path.is_dir() else ''}"
        f"Known formats: {listing(FORMATS)} (one .hdf5 or .npz file each). "
        "For any other, subclass EpisodeLoader."
    )
