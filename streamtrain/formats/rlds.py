"""RLDS, as Open X-Embodiment uses it: TFDS shards in which each record is one episode."""

import bisect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from streamtrain.data.columns import Column, LazyEpisode
from streamtrain.data.defaults import Defaults, action_fields, role
from streamtrain.data.fields import Spec
from streamtrain.data.loader import Episode
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.arrow import Table
from streamtrain.formats.base import FileLoader, on_or_off
from streamtrain.formats.disk import File
from streamtrain.formats.folders import PathLike, Survey, in_order, walk
from streamtrain.formats.sidecars import read_json
from streamtrain.formats.tfds_features import count_items, feature_column, read_features
from streamtrain.formats.tfrecord import (
    FRAMING_BYTES,
    Example,
    Kind,
    Record,
    Span,
    count_records,
    find_record,
)
from streamtrain.formats.wrappers import Deferred, Repeated

_FEATURES = "features.json"
_INFO = "dataset_info.json"
_STEPS = "steps/"
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TEMPLATE_PARTS = {
    "DATASET": r"[^/]+?",
    "FILEFORMAT": r"(?P<container>tfrecord|parquet|array_record|riegeli)",
    "SHARD_X_OF_Y": r"(?P<index>[0-9]+)-of-[0-9]+",
    "SHARD_INDEX": r"(?P<index>[0-9]+)",
    "NUM_SHARDS": r"[0-9]+",
}
_SHARD = re.compile(r"\.(tfrecord|parquet|array_record|riegeli)-[0-9]+(-of-[0-9]+)?$", re.IGNORECASE)
_SPLIT_OF_SHARD = re.compile(r"[^-]+-(.+)\.\w+-[0-9]+-of-[0-9]+")
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
_PROBED_EPISODES = 5
# Observations in some Open X datasets that restate the command, or tell how the episode will end.
_GIVES_AWAY = re.compile(r"_to_go$|commanded|sequence_length")


@dataclass(frozen=True)
class _Shard:
    path: str
    first: int  # the number within the split of its first episode
    count: int
    is_parquet: bool


class RLDSLoader(FileLoader):
    """RLDS datasets, read without TensorFlow. Every step is kept, and `is_last` flags those without loss.

    The episodes of `train` are `0`, `1` and so on, and those of another split `test/0`. With several
    datasets, the dataset's folder comes first.

    Args:
        metadata: also give the values of the whole episode, such as `episode_metadata/...`, on every row.
    """

    format_name = "rlds"

    def __init__(self, path: PathLike, *, metadata: bool | str = False, **options: Any) -> None:
        super().__init__(path, **options)
        self._metadata = on_or_off("metadata", metadata)
        folders = _dataset_folders(self.path)
        names = [Path(os.path.relpath(folder, self.path)).as_posix() for folder in folders]
        declared = [read_features(str(folder / _FEATURES)) for folder in folders]
        self._features = declared[0]
        if any(features != self._features for features in declared):
            raise StreamtrainError(
                f"{self.path} holds RLDS datasets with different features ({listing(names)}). "
                "Give the path of one."
            )
        self._steps = {
            key.removeprefix(_STEPS): feature
            for key, feature in self._features.items()
            if key.startswith(_STEPS) and feature.sequences
        }
        if not self._steps:
            raise StreamtrainError(
                f"{folders[0] / _FEATURES} declares no sequence of steps, so this TFDS dataset is not RLDS"
            )
        self._shards: dict[str, tuple[str, list[_Shard]]] = {}  # by how keys start: the split and its shards
        only = self.path if self.path.is_file() and self.path.name not in (_FEATURES, _INFO) else None
        for name, folder in zip(names, folders, strict=True):
            for split, shards in _splits(folder, only).items():
                parts = [name] * (len(folders) > 1) + [split] * (split != "train")
                self._shards["/".join(parts)] = split, shards

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        if any(_SHARD.search(file.name) for file in survey.files):
            return True
        described = (file.parent for file in survey.files if file.name in (_FEATURES, _INFO))
        return any((folder / _FEATURES).exists() and (folder / _INFO).exists() for folder in described)

    def list_episodes(self) -> list[str]:
        return [key for start in self._shards for key in self._keys(start)]

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        splits: dict[str, list[str]] = {}
        for start, (split, _) in self._shards.items():
            splits.setdefault(split, []).extend(self._keys(start))
        return splits

    def load(self, key: str) -> Episode:
        example = self._example(key)
        length = self._length(example)
        columns = {name: Deferred(partial(self._per_step, example, length), name) for name in self._steps}
        if self._metadata:
            whole = (name for name in self._features if not name.startswith(_STEPS))
            columns |= {name: Deferred(partial(self._per_episode, example, length), name) for name in whole}
        return LazyEpisode(columns)

    def default_fields(self, spec: Spec) -> Defaults:
        inputs = [name for name, field in spec.items() if field.is_numeric and field.size]
        inputs = [name for name in inputs if self._is_observed(name)]
        absent = [name for name in inputs if self._is_absent_camera(name)]
        notes = [f"left out, being flagged as absent: {listing(absent)}"] if absent else []
        outputs = [name + self._head(name, spec) for name in action_fields(spec)]
        if not outputs:
            notes.append("the steps have no action: name what to predict with --outputs FIELD@1")
        no_loss = "is_last" if "is_last" in spec else None
        if no_loss:
            notes.append("steps flagged is_last carry no loss")
        inputs = [name for name in inputs if name not in absent]
        return Defaults(tuple(inputs), tuple(outputs), notes=tuple(notes), no_loss=no_loss)

    def _keys(self, start: str) -> Iterator[str]:
        for shard in self._shards[start][1]:
            for number in range(shard.first, shard.first + shard.count):
                yield f"{start}/{number}" if start else str(number)

    def _example(self, key: str) -> Example:
        start, _, text = key.rpartition("/")
        shards = self._shards[start][1]
        shard = shards[bisect.bisect_right(shards, int(text), key=lambda shard: shard.first) - 1]
        file, number = File.at(shard.path), int(text) - shard.first
        if not shard.is_parquet:
            return Example(find_record(file, number))
        content = Table.at(file).numpy("data", number, number + 1)[0]
        return Example(Record(file, number, Span(0, len(content)), content))

    def _length(self, example: Example) -> int:
        """Records delimit episodes. The flags only count steps, since `is_last` is not always set."""
        for name in sorted(self._steps, key=lambda name: name != "is_first"):
            if (length := count_items(example, _STEPS + name, self._steps[name])) is not None:
                return length
        raise StreamtrainError(f"{example.record.label} holds none of the steps that {_FEATURES} declares")

    def _per_step(self, example: Example, length: int, name: str) -> Column:
        return feature_column(example, _STEPS + name, self._steps[name], length, per_step=True)

    def _per_episode(self, example: Example, length: int, name: str) -> Column:
        return Repeated(feature_column(example, name, self._features[name], 1, per_step=False), length)

    def _is_observed(self, name: str) -> bool:
        feature = self._steps.get(name)
        if feature and feature.encoding != "image" and -1 in feature.shape:  # may differ between episodes
            return False
        if name == "language_embedding":
            return True
        is_clock = role(name.rpartition("/")[2]) == "bookkeeping"
        return role(name) == "observation" and not is_clock and not _GIVES_AWAY.search(name)

    def _first_examples(self) -> Iterator[Example]:
        for key in islice((key for start in self._shards for key in self._keys(start)), _PROBED_EPISODES):
            with suppress(StreamtrainError):  # a bad episode is reported when it is read
                yield self._example(key)

    def _is_absent_camera(self, name: str) -> bool:
        flag = f"episode_metadata/has_{name.rpartition('/')[2]}"
        if flag in self._features:
            with suppress(StreamtrainError):
                flags = [
                    example.values(flag, Kind.INTEGERS).read().any() for example in self._first_examples()
                ]
                return bool(flags) and not any(flags)
        return False

    def _head(self, name: str, spec: Spec) -> str:
        """A single integer is taken for a class, which a gripper's -1 cannot be."""
        if name in self._steps and spec[name].dtype.kind == "i" and spec[name].size == 1:
            with suppress(StreamtrainError):
                for example in self._first_examples():
                    if (self._per_step(example, self._length(example), name).read() < 0).any():
                        return ":mse"
        return ""


def _dataset_folders(path: Path) -> list[Path]:
    """The folders with a features.json at or under `path`; of several versions, the newest."""
    if path.is_dir():
        found = [path / prefix for prefix, _, files in walk(path) if _FEATURES in files]
    else:
        found = [folder for folder in islice(path.parents, 2) if (folder / _FEATURES).exists()][:1]
    if not found:
        raise StreamtrainError(
            f"found no {_FEATURES} for {path}. RLDS records cannot be read without it, "
            "since it alone gives their shapes. Fetch it from where the shards came from."
        )
    newest = {folder.parent if _VERSION.fullmatch(folder.name) else folder: folder for folder in found}
    if older := [folder for folder in found if folder not in newest.values()]:
        warn(f"left out, since there is a newer version: {listing(older, 5)}")
    return list(newest.values())


def _splits(folder: Path, only: Path | None) -> dict[str, list[_Shard]]:
    """The shards that are present, `train` first. `only` is the one shard that the user named, if any."""
    files = in_order(prefix + name for prefix, _, names in walk(folder) for name in names)
    entries = read_json(str(folder / _INFO)).get("splits") if (folder / _INFO).exists() else None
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
        raise StreamtrainError(f"{folder / _INFO} does not describe TFDS splits ({error!r})") from None
    if not splits:
        raise StreamtrainError(
            f"{only} is not one of the shards of {folder}"
            if only
            else f"{folder} describes an RLDS dataset but holds none of its shards. Download them."
        )
    if absent and not only:
        warn(f"{absent} of the {declared} episodes that {folder / _INFO} declares are missing")
    return splits


def _shard_files(folder: Path, files: list[str], entry: dict[str, Any]) -> dict[int, tuple[str, bool]]:
    """By shard index: its path, and whether it is a Parquet file."""
    parts = _TEMPLATE_PARTS | {"SPLIT": re.escape(entry["name"])}
    pieces = re.split(r"\{(\w+)\}", entry.get("filepathTemplate") or _USUAL_TEMPLATE)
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
) -> tuple[list[_Shard], int]:
    """The shards of a split, and the number of declared episodes that they lack."""
    sizes = [os.path.getsize(path) if os.path.exists(path) else 0 for path, _ in present.values()]
    # If the sizes add up, the download is whole and no shard needs to be opened.
    whole = payload >= 0 and sum(sizes) == payload + FRAMING_BYTES * sum(lengths)
    whole = whole and sorted(present) == list(range(len(lengths)))
    shards, first, missing = [], 0, 0
    for index in sorted({*present, *range(len(lengths))}):
        declared = lengths[index] if index < len(lengths) else 0
        count = 0 if index not in present else declared if whole else _count(*present[index])
        if count:
            shards.append(_Shard(present[index][0], first, count, present[index][1]))
        first += max(count, declared)  # so that an episode keeps its key when more shards arrive
        missing += max(declared - count, 0)
    return shards, missing


def _count(path: str, is_parquet: bool) -> int:
    """Damage counts as one more episode, so that it is reported or skipped like any other."""
    try:
        if is_parquet:
            return Table.at(File.at(path)).rows
        return sum(count_records(File.at(path)))
    except StreamtrainError:
        return 1
