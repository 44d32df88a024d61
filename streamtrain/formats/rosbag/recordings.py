"""Finds the recordings under a path, and the files that each was split into."""

import os
import re
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path

import yaml

from streamtrain.data.ros_messages import NANOSECONDS
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.common.folders import in_order, walk
from streamtrain.formats.rosbag.reader import COMPRESSED, MAGIC, Bag, storage_kind
from streamtrain.storage.files import File, is_folder, read_bytes

_METADATA = "metadata.yaml"
_PART = re.compile(r"(?P<stem>.*?)(?:_?\d{4}(?:-\d\d){5})?_(?P<number>\d{1,9})(?P<suffix>\.[a-z3.]+)")
# Nobody resets a robot and starts a new recording in less time than this.
_LONGEST_GAP = NANOSECONDS // 4


def find_recordings(path: Path, joins: bool | None) -> tuple[Path, dict[str, list[str]]]:
    """A root folder, and the files of each recording by its key: its folder, or else its first file.

    Args:
        joins: whether numbered files are the parts of one recording. None: if no time lies between them.
    """
    if not is_folder(path):
        return path.parent, {path.name: [path.name]}
    found: dict[str, list[str]] = {}
    for prefix, _, files in walk(path):
        if unfinished := [prefix + name for name in files if name.endswith(".bag.active")]:
            warn(f"left out {listing(unfinished, 5)}, which was never closed. Reindex and rename it.")
        # `rosbag reindex` and `rosbag compress` keep the earlier file as .orig.bag.
        parts = in_order(it for it in files if storage_kind(it) in MAGIC and not it.endswith(".orig.bag"))
        parts = [name for name in parts if name.removesuffix(COMPRESSED) == name or name[:-5] not in parts]
        _warn_of_journals(path / prefix, parts, files)
        if _METADATA in files and (listed := _listed_files(path / prefix / _METADATA, parts)):
            found[prefix.rstrip("/") or path.name] = [prefix + name for name in listed]
            parts = [name for name in parts if name not in listed and name + COMPRESSED not in listed]
        for names in _sequences(parts):
            for own in _recordings(path / prefix, names, joins):
                found[prefix + own[0]] = [prefix + name for name in own]
    return path, {key: found[key] for key in in_order(found)}


def _warn_of_journals(folder: Path, parts: list[str], files: list[str]) -> None:
    for name in parts:
        if f"{name}-wal" in files and File.at(folder / f"{name}-wal").size:
            warn(f"{folder / name} was not closed, so its last messages, in {name}-wal, are left out")


def _listed_files(path: Path, present: list[str]) -> list[str]:
    """The files of a ROS 2 bag. One that is missing is listed too, and reported when the bag is read."""
    data = read_bytes(path)
    with suppress(yaml.YAMLError, LookupError, TypeError):
        stated = yaml.load(data, yaml.BaseLoader)["rosbag2_bagfile_information"]
        names = [os.path.basename(name) for name in stated["relative_file_paths"]]
        is_renamed = len(names) == len(present) and not set(names) & set(present)
        return present if is_renamed else [it if it[:-5] not in present else it[:-5] for it in names]
    return []


def _sequences(names: list[str]) -> list[list[str]]:
    """Runs of files whose names differ only in a rising number, and in the date that `rosbag` puts in."""
    runs: list[list[str]] = []
    for name in names:
        this, last = _PART.fullmatch(name), _PART.fullmatch(runs[-1][-1]) if runs else None
        is_alike = this and last and this.group("stem", "suffix") == last.group("stem", "suffix")
        if this and last and is_alike and int(this["number"]) == int(last["number"]) + 1:
            runs[-1].append(name)
        else:
            runs.append([name])
    return runs


def _recordings(folder: Path, names: list[str], joins: bool | None) -> list[list[str]]:
    if joins or len(names) == 1:
        return [names]
    # If the first two files are separate recordings, the others need not be opened.
    if joins is False or not _continues(folder, *names[:2]):
        return [[name] for name in names]
    numbers = [0]
    for pair in pairwise(names):
        numbers.append(numbers[-1] + (not _continues(folder, *pair)))
    runs = groupby(zip(numbers, names, strict=True), key=lambda pair: pair[0])
    return [[name for _, name in run] for _, run in runs]


def _continues(folder: Path, *names: str) -> bool:
    with suppress(StreamtrainError):  # reported when it is read
        first, second = (Bag.of((File.at(folder / name),)) for name in names)
        return first.start < second.start and abs(second.start - first.end) <= _LONGEST_GAP
    return False
