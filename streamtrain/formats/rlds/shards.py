"""Which TFDS datasets are under a path, and which of their shards and episodes are present."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.common.folders import in_order, walk
from streamtrain.formats.filetypes.arrow import Table
from streamtrain.formats.filetypes.json_files import read_json
from streamtrain.formats.filetypes.tfrecord import FRAMING_BYTES, count_records
from streamtrain.storage.files import File, exists, is_folder

FEATURES = "features.json"
INFO = "dataset_info.json"

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TEMPLATE_PARTS = {
    "DATASET": r"[^/]+?",
    "FILEFORMAT": r"(?P<container>tfrecord|parquet|array_record|riegeli)",
    "SHARD_X_OF_Y": r"(?P<index>[0-9]+)-of-[0-9]+",
    "SHARD_INDEX": r"(?P<index>[0-9]+)",
    "NUM_SHARDS": r"[0-9]+",
}
_SPLIT_OF_SHARD = re.compile(r"[^-]+-(.+)\.\w+-[0-9]+-of-[0-9]+")
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


@dataclass(frozen=True)
class Shard:
    path: str
    first: int  # the number within the split of its first episode
    count: int
    is_parquet: bool


def dataset_folders(path: Path) -> list[Path]:
    """The folders with a features.json at or under `path`; of several versions, the newest."""
    if is_folder(path):
        found = [path / prefix for prefix, _, files in walk(path) if FEATURES in files]
    else:
        found = [folder for folder in islice(path.parents, 2) if exists(folder / FEATURES)][:1]
    if not found:
        raise StreamtrainError(
            f"found no {FEATURES} for {path}. RLDS records cannot be read without it, "
            "since it alone gives their shapes. Fetch it from where the shards came from."
        )
    newest = {folder.parent if _VERSION.fullmatch(folder.name) else folder: folder for folder in found}
    if older := [folder for folder in found if folder not in newest.values()]:
        warn(f"left out, since there is a newer version: {listing(older, 5)}")
    return list(newest.values())


def shards_by_split(folder: Path, only: Path | None) -> dict[str, list[Shard]]:
    """The shards that are present, `train` first. `only` is the one shard that the user named, if any."""
    files = in_order(prefix + name for prefix, _, names in walk(folder) for name in names)
    entries = read_json(str(folder / INFO)).get("splits") if exists(folder / INFO) else None
    if not entries:
        matches = filter(None, map(_SPLIT_OF_SHARD.fullmatch, files))
        entries = [{"name": name} for name in dict.fromkeys(match[1] for match in matches)]
    splits, declared, absent = {}, 0, 0
    try:
        for entry in sorted(entries, key=lambda entry: entry["name"] != "train"):
            lengths = [max(int(length), 0) for length in entry.get("shardLengths", ())]
            present = _shard_files(folder, files, entry)
            if only:
                present = {index: found for index, found in present.items() if found[0] == str(only)}
            shards, missing = _counted(present, lengths, int(entry.get("numBytes", -1)))
            declared, absent = declared + sum(lengths), absent + missing
            if shards:
                splits[str(entry["name"])] = shards
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError, re.error) as error:
        raise StreamtrainError(f"{folder / INFO} does not describe TFDS splits ({error!r})") from None
    if not splits:
        raise StreamtrainError(
            f"{only} is not one of the shards of {folder}"
            if only
            else f"{folder} describes an RLDS dataset but holds none of its shards. Download them."
        )
    if absent and not only:
        warn(f"{absent} of the {declared} episodes that {folder / INFO} declares are missing")
    return splits


def _shard_files(folder: Path, files: list[str], entry: dict[str, Any]) -> dict[int, tuple[str, bool]]:
    """By shard index: its path, and whether it is a Parquet file."""
    parts = _TEMPLATE_PARTS | {"SPLIT": re.escape(entry["name"])}
    pieces = re.split(r"\{(\w+)\}", entry.get("filepathTemplate") or _DEFAULT_TEMPLATE)
    source = "".join(parts[piece] if index % 2 else re.escape(piece) for index, piece in enumerate(pieces))
    shards = {}
    for match in filter(None, map(re.compile(source, re.IGNORECASE).fullmatch, files)):
        container = match.groupdict().get("container", "tfrecord").lower()
        if container not in ("tfrecord", "parquet"):
            raise StreamtrainError(
                f"{folder} is stored as {container}, which cannot be read. "
                "Convert it with: tfds convert_format --out_file_format tfrecord"
            )
        shards[int(match["index"])] = str(folder / match[0]), container == "parquet"
    return shards


def _counted(
    present: dict[int, tuple[str, bool]], lengths: list[int], payload: int
) -> tuple[list[Shard], int]:
    """The shards of a split, and the number of declared episodes that they lack."""
    sizes = [File.at(path).size if exists(path) else 0 for path, _ in present.values()]
    # If the sizes add up, the download is whole and no shard needs to be opened.
    whole = payload >= 0 and sum(sizes) == payload + FRAMING_BYTES * sum(lengths)
    whole = whole and sorted(present) == list(range(len(lengths)))
    shards, first, missing = [], 0, 0
    for index in sorted({*present, *range(len(lengths))}):
        declared = lengths[index] if index < len(lengths) else 0
        count = 0 if index not in present else declared if whole else _count(*present[index])
        if count:
            shards.append(Shard(present[index][0], first, count, present[index][1]))
        first += max(count, declared)  # so that an episode keeps its key when more shards arrive
        missing += max(declared - count, 0)
    return shards, missing


def _count(path: str, is_parquet: bool) -> int:
    """Count a shard's episodes. Damage counts as one more, so it is reported or skipped like any other."""
    try:
        if is_parquet:
            return Table.at(File.at(path)).rows
        return sum(count_records(File.at(path)))
    except StreamtrainError:
        return 1
