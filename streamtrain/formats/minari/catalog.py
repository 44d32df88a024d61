"""Where a Minari dataset keeps its episodes, and which spaces it declares."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, warn
from streamtrain.formats.common.attributes import from_attributes
from streamtrain.formats.common.folders import HDF5_SUFFIXES, Survey, in_order, suffix, walk
from streamtrain.formats.filetypes.hdf5 import attribute, members
from streamtrain.formats.filetypes.json_files import read_json
from streamtrain.storage.files import File, exists, is_folder

_MAIN_FILE = "main_data.hdf5"
_METADATA = "metadata.json"
_PART_FILES = ("part-0.arrow", "part-0.parquet")
_EPISODE_GROUP = re.compile(r"episode_([0-9]+)")
_SPACES = {"observations": "observation_space", "actions": "action_space"}


@dataclass(frozen=True)
class Space:
    """A Gymnasium space that is neither a Dict nor a Tuple."""

    kind: str
    shape: tuple[int, ...] | None
    lowest: int  # the lowest class of a Discrete or MultiDiscrete space


@dataclass(frozen=True)
class Store:
    """One dataset's `data` folder."""

    folder: str
    main_file: str | None  # None for Arrow and Parquet
    spaces: dict[str, Space]  # by field
    episodes: dict[str, str]  # by number: its HDF5 group, or its file within the folder
    metadata: Metadata


def holds_minari(survey: Survey) -> bool:
    return any(_data_folder(file, alone=file == survey.path) for file in survey.files) or (
        survey.path.name == _METADATA and any(map(_data_folder, Survey.of(survey.path.parent).files))
    )


def _data_folder(file: Path, alone: bool = False) -> Path | None:
    """The folder of the dataset whose episodes this file holds. A file given `alone` may be renamed."""
    name = file.name.lower()
    if name in _PART_FILES and file.parent.name.isdecimal():
        described = exists(file.parent / _METADATA) or exists(file.parent.parent / _METADATA)
        return file.parent.parent if described else None
    if name == _MAIN_FILE:
        return file.parent
    if alone and suffix(name) in HDF5_SUFFIXES:
        with suppress(StreamtrainError):
            opened = File.at(file)
            first = next(filter(_EPISODE_GROUP.fullmatch, members(opened, "/")), None)
            if first and "terminations" in members(opened, first):
                return file.parent
    return None


def find_stores(path: Path) -> list[Store]:
    """The datasets at or under `path`, of which there must be one at least."""
    if path.name == _METADATA:
        path = path.parent
    if is_folder(path):
        names = (*_PART_FILES, _MAIN_FILE)
        files = [
            path / prefix / name for prefix, _, found in walk(path) for name in found if name.lower() in names
        ]
    else:
        files = [path]
    by_folder: dict[Path, list[Path]] = {}
    for file in files:
        if folder := _data_folder(file, alone=file == path):
            by_folder.setdefault(folder, []).append(file)
    if not by_folder:
        raise StreamtrainError(
            f"found no Minari data in {path}: no {_MAIN_FILE}, nor <N>/{' or '.join(_PART_FILES)}"
        )
    return [
        _store(folder, found, whole=path not in (found[0], found[0].parent) or found[0].parent == folder)
        for folder, found in by_folder.items()
    ]


def _store(folder: Path, files: list[Path], whole: bool) -> Store:
    """Describe one dataset. `whole` is false if the user named one episode, so no other counts as missing."""
    described = folder / _METADATA
    metadata = read_json(str(described)) if exists(described) else {}
    main_file = str(files[0]) if files[0].parent == folder else None
    if main_file:
        matches = map(_EPISODE_GROUP.fullmatch, in_order(members(File.at(main_file), "/")))
        episodes = {match[1]: match[0] for match in matches if match}
        if "action_space" not in metadata:  # up to Minari 0.4.3
            names = ("total_episodes", "env_spec", *_SPACES.values())
            metadata = {name: attribute(File.at(main_file), "/", name) for name in names} | metadata
    else:
        episodes = {file.parent.name: f"{file.parent.name}/{file.name}" for file in files}
        if not metadata:
            warn(f"{described} is missing, so observations and actions have lost their shapes")
    declared = metadata.get("total_episodes")
    if whole and isinstance(declared, int | np.integer) and declared > len(episodes):
        warn(f"{declared - len(episodes)} of the {declared} episodes that {folder} declares are missing")
    spaces: dict[str, Space] = {}
    for name, entry in _SPACES.items():
        try:
            spaces.update(_spaces(name, metadata.get(entry)))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            raise StreamtrainError(
                f"cannot read the {entry} of {folder}: it is damaged ({error!r})"
            ) from None
    stated = from_attributes(metadata, {name: {} for name in spaces})
    return Store(str(folder), main_file, spaces, episodes, stated)


def _spaces(name: str, space: Any) -> Iterator[tuple[str, Space]]:
    if isinstance(space, str | bytes):
        space = json.loads(space)
    if space is None:
        return
    kind = space["type"]
    if kind in ("Dict", "Tuple"):
        parts = space["subspaces"]
        for member, part in parts.items() if kind == "Dict" else enumerate(parts):
            yield from _spaces(f"{name}/{member}", part)
        return
    shape: Any = None
    if kind == "Box":
        shape = space["shape"]
    elif kind == "Discrete":
        shape = ()
    elif kind == "MultiDiscrete":
        shape = np.shape(space["nvec"])
    elif kind == "MultiBinary":
        shape = np.atleast_1d(space["n"])
    lowest = int(np.min(space.get("start", 0)))
    yield name, Space(kind, None if shape is None else tuple(map(int, shape)), lowest)
