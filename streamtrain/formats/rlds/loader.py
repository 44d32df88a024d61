"""RLDS, as Open X-Embodiment uses it: TFDS shards in which each record is one episode."""

import bisect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from streamtrain.data.columns import Column, LazyEpisode
from streamtrain.data.defaults import Defaults, action_fields, role
from streamtrain.data.fields import Spec
from streamtrain.data.health.failures import Mark, is_outcome, name_mark, stored_mark
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.base import FileLoader, on_or_off
from streamtrain.formats.common.columns import Deferred, Repeated
from streamtrain.formats.common.folders import Survey
from streamtrain.formats.common.timestamps import rate_in_episode
from streamtrain.formats.filetypes.arrow import Table
from streamtrain.formats.filetypes.tfrecord import Example, Kind, Record, Span, find_record
from streamtrain.formats.rlds.columns import count_items, feature_column
from streamtrain.formats.rlds.features import read_features
from streamtrain.formats.rlds.shards import FEATURES, INFO, Shard, dataset_folders, shards_by_split
from streamtrain.storage.files import File, Location, exists, is_folder

_STEPS = "steps/"
_SHARD = re.compile(r"\.(tfrecord|parquet|array_record|riegeli)-[0-9]+(-of-[0-9]+)?$", re.IGNORECASE)
_RECORDING_PATH = "episode_metadata/file_path"  # DROID sorts its recordings into success/ and failure/
_PROBED_EPISODES = 5
# Observations in some Open X datasets that restate the command, or tell how the episode will end.
_LEAKS_LABEL = re.compile(r"_to_go$|commanded|sequence_length")


class RLDSLoader(FileLoader):
    """RLDS datasets, read without TensorFlow. Every step is kept, and `is_last` flags those without loss.

    The episodes of `train` are `0`, `1` and so on, and those of another split `test/0`. With several
    datasets, the dataset's folder comes first.

    Args:
        metadata: also give the values of the whole episode, such as `episode_metadata/...`, on every row.
    """

    format_name = "rlds"

    def __init__(self, path: Location, *, metadata: bool | str = False, **options: Any) -> None:
        super().__init__(path, **options)
        self._metadata = on_or_off("metadata", metadata)
        folders = dataset_folders(self.path)
        names = [os.path.relpath(folder, self.path) for folder in folders]
        declared = [read_features(str(folder / FEATURES)) for folder in folders]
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
                f"{folders[0] / FEATURES} declares no sequence of steps, so this TFDS dataset is not RLDS"
            )
        self._shards: dict[str, tuple[str, list[Shard]]] = {}  # by how keys start: the split and its shards
        only = None if is_folder(self.path) or self.path.name in (FEATURES, INFO) else self.path
        for name, folder in zip(names, folders, strict=True):
            for split, shards in shards_by_split(folder, only).items():
                parts = [name] * (len(folders) > 1) + [split] * (split != "train")
                self._shards["/".join(parts)] = split, shards

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        if any(_SHARD.search(file.name) for file in survey.files):
            return True
        described = (file.parent for file in survey.files if file.name in (FEATURES, INFO))
        return any(exists(folder / FEATURES) and exists(folder / INFO) for folder in described)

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

    def _stored_mark(self, key: str) -> Mark | None:
        whole = (name for name in self._features if not name.startswith(_STEPS))
        names = [name for name in whole if is_outcome(name) or name == _RECORDING_PATH]
        values = {name: self._per_episode(self._example(key), 1, name).read() for name in names}
        path = str(values[_RECORDING_PATH].item()) if _RECORDING_PATH in values else ""
        return stored_mark(values, "the episode's metadata") or name_mark(path.split("/"))

    def _stated_metadata(self, part: str) -> Metadata:
        """RLDS describes its features only in prose, but an episode's own values may include the rate."""
        example = next(self._first_examples())
        whole = (name for name in self._features if not name.startswith(_STEPS))
        values = {name: Deferred(partial(self._per_episode, example, 1), name) for name in whole}
        return Metadata(rate_in_episode(values, Metadata()))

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
        """Count a record's steps. Records delimit episodes; flags cannot, as `is_last` is not always set."""
        for name in sorted(self._steps, key=lambda name: name != "is_first"):
            if (length := count_items(example, _STEPS + name, self._steps[name])) is not None:
                return length
        raise StreamtrainError(f"{example.record.label} holds none of the steps that {FEATURES} declares")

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
        return role(name) == "observation" and not is_clock and not _LEAKS_LABEL.search(name)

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
        """Return `:mse` for an integer action with negative values, which cannot be a class."""
        if name in self._steps and spec[name].dtype.kind == "i" and spec[name].size == 1:
            with suppress(StreamtrainError):
                for example in self._first_examples():
                    if (self._per_step(example, self._length(example), name).read() < 0).any():
                        return ":mse"
        return ""
