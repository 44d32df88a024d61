"""LeRobot datasets v2.0, v2.1 and v3.0: steps in Parquet, and images in Parquet or in video."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.defaults import Defaults, guess_defaults, role
from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.health.failures import Mark
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.data.text_columns import TextColumn
from streamtrain.errors import StreamtrainError, warn
from streamtrain.formats.base import FileLoader, choice, switch
from streamtrain.formats.common.columns import Deferred, broken, constant
from streamtrain.formats.common.folders import Survey, in_order, splits_by_folder, suffix, walk
from streamtrain.formats.filetypes.arrow_values import is_array, is_binary
from streamtrain.formats.lerobot.cameras import images, surplus_frames, video
from streamtrain.formats.lerobot.catalog import INFO, Catalog
from streamtrain.formats.lerobot.metadata import catalog_metadata
from streamtrain.formats.lerobot.shared_videos import misplaced
from streamtrain.formats.lerobot.table import StepTable
from streamtrain.storage.files import Location, exists, is_folder

_PARTS = ("data", "images", "meta", "videos")
_STATES = ("observation.state", "observation.environment_state")
# Labels added after the fact, and the index that pandas writes.
_NEVER_INPUT = re.compile(r"(annotation|complementary_info|language|task|subtask)(\W|_|$)|__index_level_")


class LeRobotLoader(FileLoader):
    """LeRobot datasets. A key is the episode's index, or `<folder>/<index>` if there are several.

    Args:
        instructions: add the text of each step's task, as the field `task`. `auto` does so if there are
            several tasks, and always for a command.
        match: how rows find their video frames: by `frame` number, by `timestamp`, or `auto`, which is
            by number where an episode has as many frames as rows.
    """

    format_name = "lerobot"

    def __init__(
        self, path: Location, *, instructions: bool | str = "auto", match: str = "auto", **options: Any
    ) -> None:
        super().__init__(path, **options)
        self._instructions = switch("instructions", instructions)
        self._match = choice("match", match, ("auto", "frame", "timestamp"))
        self._catalogs: dict[str, Catalog] = {}  # by the start of their keys
        self._errors: dict[str, str] = {}  # datasets that cannot be opened
        roots = list(_roots(self.path))
        for root in roots:
            name = root.relative_to(self.path).as_posix() if len(roots) > 1 else ""
            try:
                self._catalogs[name and f"{name}/"] = Catalog(root)
            except StreamtrainError as error:
                self._errors[name] = str(error)
        if not self._catalogs:
            raise StreamtrainError(next(iter(self._errors.values()), f"found no {INFO} at {self.path}"))
        if self._instructions is None and len({*chain(*map(_task_texts, self._catalogs.values()))}) > 1:
            self._instructions = True
        self._metadata_by_part = {
            prefix: catalog_metadata(catalog) for prefix, catalog in self._catalogs.items()
        }
        self._misplaced = {
            (f"{prefix}{number}", camera): message
            for prefix, catalog in self._catalogs.items()
            for camera in catalog.videos * catalog.shares_videos
            for number, message in misplaced(catalog, camera).items()
        }
        absent = sum(catalog.absent for catalog in self._catalogs.values())
        if not any(catalog.files for catalog in self._catalogs.values()):
            raise StreamtrainError(
                f"{self.path} declares {absent} episode(s), but holds no data file. Download data/ as well."
            )
        if absent and not self._is_one_file():
            warn(
                f"{absent} episode(s) that the metadata of {self.path} declares are missing, "
                "as after a partial download. They are left out."
            )

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        folders = {file.parent for file in survey.files if file.parent.name == "meta"}
        return any(map(_enclosing, (survey.path, *folders)))

    def list_episodes(self) -> list[str]:
        keys = []
        for prefix in in_order([*self._catalogs, *self._errors]):
            if prefix in self._errors:  # listed as one episode, to be reported or skipped like any other
                keys.append(prefix)
            else:
                keys += [f"{prefix}{number}" for number in self._numbers(self._catalogs[prefix])]
        return keys

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        if self._is_one_file():
            return {}
        splits = splits_by_folder(self.list_episodes())
        named = {prefix: catalog.splits() for prefix, catalog in self._catalogs.items()}
        if splits or not any(named.values()):
            return splits
        for prefix, catalog in self._catalogs.items():
            for name, numbers in (named[prefix] or {"train": list(catalog.files)}).items():
                splits.setdefault(name, []).extend(f"{prefix}{number}" for number in numbers)
        if self._errors and "train" in splits:  # otherwise they would be left out silently
            splits["train"] += self._errors
        return splits

    def load(self, key: str) -> Episode:
        if key in self._errors:
            raise StreamtrainError(self._errors[key])
        catalog, number = self._place(key)
        table, rows = catalog.steps(number)
        if not rows:
            raise StreamtrainError(f"it is empty: {table.file.path} has no rows")
        kinds = {name: feature.get("dtype") for name, feature in catalog.features.items()}
        stored, image = partial(_stored, table, rows), partial(images, catalog, number, table, rows)
        columns: dict[str, Column] = {}
        for name, kind in table.types.items():
            parent = name.rpartition("/")[0]
            if "image" in (kinds.get(name), kinds.get(parent)) and (is_binary(kind) or parent in kinds):
                whole = parent if parent in kinds else name
                columns[whole] = Deferred(image, whole)
            elif not is_binary(kind) and "video" not in (kinds.get(name), kinds.get(parent)):
                columns[name] = Deferred(stored, name)
        for name, kind in kinds.items():
            if kind == "video":
                columns[name] = Deferred(partial(self._video, key, table, rows), name)
            elif kind == "image" and name not in columns:
                columns[name] = broken(f"{table.file.path} has no column {name!r}, which {INFO} declares")
        if self._instructions:
            columns.setdefault("task", Deferred(partial(_instructions, catalog, table, rows), number))
        return self._matched_by_name(key, columns)

    def default_fields(self, spec: Spec) -> Defaults:
        allowed = {name: field for name, field in spec.items() if not _NEVER_INPUT.match(name)}
        guess = guess_defaults(allowed)
        seen = [name for name in allowed if role(name) in ("observation", "other")]
        cameras = [name for name in seen if image_layout(name, spec[name])]
        # Like LeRobot's policies. Efforts and velocities beside the state often give the action away.
        states = [name for name in _STATES if name in guess.inputs] if _STATES[0] in guess.inputs else []
        inputs = tuple(dict.fromkeys((*(states or guess.inputs), *cameras)))
        if guess.outputs:
            return Defaults(inputs, guess.outputs)
        state = next((name for name in inputs if name not in cameras), "FIELD")
        note = f"This dataset stores no action. To predict the next state, pass --outputs {state}@1"
        return Defaults(inputs, (), notes=(note,))

    def _give_instruction(self) -> None:
        if self._instructions is None and any(map(_task_texts, self._catalogs.values())):
            self._instructions = True

    def _place(self, key: str) -> tuple[Catalog, int]:
        return self._catalogs[self._metadata_part_of(key)], int(key.rpartition("/")[2])

    def _metadata_parts(self) -> Sequence[str]:
        return list(self._catalogs)

    def _metadata_part_of(self, key: str) -> str:
        return key[: key.rfind("/") + 1]

    def _stated_metadata(self, part: str) -> Metadata:
        return self._metadata_by_part[part]

    def _stored_mark(self, key: str) -> Mark | None:
        catalog, number = self._place(key)
        return catalog.marks.get(number)

    def _video(self, key: str, table: StepTable, rows: range, camera: str) -> Column:
        return video(*self._place(key), table, rows, self._match, camera, self._misplaced.get((key, camera)))

    def _surplus_frames(self, key: str, camera: str) -> str | None:
        catalog, number = self._place(key)
        return (
            surplus_frames(catalog, number, camera)
            if self._match == "auto" and camera in catalog.videos
            else None
        )

    def _is_one_file(self) -> bool:
        """Whether `path` is a data file, in which case only its episodes are read."""
        catalog = self._catalogs.get("")
        if catalog is None or suffix(self.path.name) != ".parquet" or catalog.root not in self.path.parents:
            return False
        return self.path.relative_to(catalog.root).as_posix() in catalog.files.values()

    def _numbers(self, catalog: Catalog) -> list[int]:
        if not self._is_one_file():
            return list(catalog.files)
        chosen = self.path.relative_to(catalog.root).as_posix()
        return [number for number, name in catalog.files.items() if name == chosen]


def _stored(table: StepTable, rows: range, name: str) -> Column:
    kind = table.types[name]
    try:
        if is_array(kind):
            return table.column(name, rows.start, rows.stop)
    except StreamtrainError:
        if "string" not in str(kind):
            raise
    # Structured language, such as a list of messages for each step, has no shape. As JSON it is one text.
    values = table.read(name, rows.start, rows.stop).to_pylist()
    return ArrayColumn(np.array([json.dumps(value, ensure_ascii=False, default=str) for value in values]))


def _task_texts(catalog: Catalog) -> set[str]:
    """The episodes are usable without their task table, so a damaged one counts as empty here."""
    with suppress(StreamtrainError, LookupError):
        return set(catalog.tasks.values() or map(catalog.first_task, catalog.files)) - {""}
    return set()


def _instructions(catalog: Catalog, table: StepTable, rows: range, number: int) -> Column:
    first_task = catalog.first_task(number)
    if "task_index" not in table.types:
        return constant(first_task, len(rows))
    indices = table.numpy("task_index", rows.start, rows.stop).ravel()
    starts = [0, *(np.flatnonzero(np.diff(indices)) + 1).tolist()]
    return TextColumn(
        [catalog.tasks.get(it, first_task) for it in indices[starts].tolist()], starts, len(rows)
    )


def _is_root(folder: Path) -> bool:
    marks = ("data", "meta/episodes", "meta/episodes.jsonl", "meta/tasks.jsonl", "meta/tasks.parquet")
    return exists(folder / INFO, follow_links=False) and any(exists(folder / mark) for mark in marks)


def _enclosing(path: Path) -> Path | None:
    """The dataset that `path` is, or is a part of."""
    parents = (part.parent for part in (path, *path.parents) if part.name in _PARTS)
    return next(filter(_is_root, (path, *parents)), None)


def _roots(path: Path) -> Iterator[Path]:
    if root := _enclosing(path):
        yield root
    elif is_folder(path):
        for prefix, folders, _ in walk(path):
            if _is_root(path / prefix):
                folders.clear()
                yield path / prefix
