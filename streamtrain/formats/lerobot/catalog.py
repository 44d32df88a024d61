"""What a LeRobot dataset's `meta/` folder says: which episodes there are, and where each one is stored."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from streamtrain.data.health.failures import is_outcome, stored_mark
from streamtrain.data.limits import check_episode_count
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.common.folders import find_files
from streamtrain.formats.filetypes.arrow_values import pyarrow
from streamtrain.formats.filetypes.json_files import read_json, read_json_lines
from streamtrain.formats.lerobot.table import StepTable
from streamtrain.storage.files import File, exists, is_folder

INFO = "meta/info.json"

_DEFAULT_PATHS = {
    2: {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    3: {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}
_DEFAULT_CHUNK_EPISODES = 1000
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?[0-9]{0,2})d?)?\}")
_EPISODE_FILE = re.compile(r"episode[_-]?([0-9]{1,18})\.parquet$", re.IGNORECASE)
_PLACE_COLUMN = re.compile(
    r"episode_index|length|dataset_from_index|(data|videos/.+)/(chunk_index|file_index|(from|to)_timestamp)"
)
_SPAN = re.compile(r"\s*([0-9]{0,18})(%?)\s*:\s*([0-9]{0,18})(%?)\s*")

Row = Mapping[str, Any]


class Catalog:
    """The metadata of one dataset. It is pickled with the loader, so per-episode values are kept in arrays.

    Attributes:
        files: the data file of each episode that is present, by episode index, relative to `root`.
        absent: how many more episodes the metadata declares.
        marks: how each episode ended, where its metadata says so.
        videos: the fields that are stored as video.
        shares_files: whether a data file holds several episodes, as in v3.0.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info_path = str(root / INFO)
        self.info = read_json(self.info_path)
        self.features: dict[str, Any] = self.info.get("features") or {}
        self._templates = self._read_templates()
        if not isinstance(self.features, dict) or not all(
            isinstance(f, dict) for f in self.features.values()
        ):
            raise StreamtrainError(f"{self.info_path}: `features` must describe each field by its name")
        self.shares_files = "{episode_index" not in self._templates["data_path"]
        rows = {_index(row, "episode_index", root / "meta"): row for row in self._episode_rows()}
        self._positions = {number: position for position, number in enumerate(rows)}
        names = {name for row in rows.values() for name in row if _PLACE_COLUMN.fullmatch(name)}
        self._places = {name: np.array([_number(row.get(name)) for row in rows.values()]) for name in names}
        self._first_tasks = [_first_task(row.get("tasks")) for row in rows.values()]
        marks = ((number, stored_mark(row, "meta/episodes")) for number, row in rows.items())
        self.marks = {number: mark for number, mark in marks if mark}
        self.videos = [name for name, feature in self.features.items() if feature.get("dtype") == "video"]
        total = self.info.get("total_episodes")
        self.declared = max(len(rows), total if type(total) is int else 0)
        self.files = dict(sorted(self._find_episodes().items()))
        self.absent = max(self.declared - len(self.files), 0)

    def place(self, number: int, name: str) -> float | None:
        """A number from the episode's row of metadata."""
        if name not in self._places or number not in self._positions:
            return None
        value = float(self._places[name][self._positions[number]])
        return value if np.isfinite(value) else None

    def steps(self, number: int) -> tuple[StepTable, range]:
        """The table and the rows that hold an episode."""
        table = self._table(self.files[number])
        if not self.shares_files:
            return table, range(table.rows)
        if "episode_index" not in table.types:
            return table, self._rows_by_count(number, table)
        if number not in table.episodes:
            # Merged datasets often name the wrong file. LeRobot reads all files as one, and never notices.
            if number not in self._actual_files:
                raise StreamtrainError(f"{table.file.path} has no rows with episode_index {number}")
            table = self._table(self._actual_files[number])
        rows = table.episodes[number]
        if rows is None:
            raise StreamtrainError(f"{table.file.path}: the rows of episode {number} are not consecutive")
        return table, rows

    def video_path(self, number: int, camera: str) -> str:
        return str(self.root / self.video_name(number, camera))

    def video_name(self, number: int, camera: str) -> str:
        return self._fill("video_path", number, camera)

    def places(self, name: str) -> np.ndarray:
        """A number from the metadata of each episode in `listed`; NaN where there is none."""
        return self._places.get(name, np.full(len(self._positions), np.nan))

    @property
    def listed(self) -> list[int]:
        """The episodes that the metadata describes."""
        return list(self._positions)

    @property
    def shares_videos(self) -> bool:
        return "{episode_index" not in self._templates["video_path"]

    def first_task(self, number: int) -> str:
        return self._first_tasks[self._positions[number]] if number in self._positions else ""

    @cached_property
    def tasks(self) -> dict[int, str]:
        """The text of each `task_index`."""
        lines, table = self.root / "meta/tasks.jsonl", self.root / "meta/tasks.parquet"
        if not exists(table):
            rows = read_json_lines(str(lines)) if exists(lines) else ()
            return {_index(row, "task_index", lines): str(row.get("task", "")) for row in rows}
        stored = StepTable(File.at(table))
        # Where pandas wrote the texts as its index, their column has no proper name.
        name = "task" if "task" in stored.types else "__index_level_0__"
        pairs = zip(stored.whole("task_index").to_pylist(), stored.whole(name).to_pylist(), strict=True)
        return {number: str(text) for number, text in pairs}

    def splits(self) -> dict[str, list[int]]:
        named = self.info.get("splits") or {}
        if not isinstance(named, dict):
            raise StreamtrainError(f'{self.info_path}: `splits` must map names to spans such as "0:40"')
        if list(named) == ["train"]:  # LeRobot ignores it, so tools that add episodes leave it stale
            return {"train": list(self.files)}
        spans = {name: self._span(name, text) for name, text in named.items()}
        return {name: [number for number in self.files if number in span] for name, span in spans.items()}

    def _span(self, name: str, text: object) -> range | list[int]:
        if isinstance(text, list):
            return text
        if not (match := _SPAN.fullmatch(str(text))):
            raise StreamtrainError(
                f'{self.info_path}: the split {name!r} is {text!r}, not a span like "0:40"'
            )
        ends = (match[1], match[2], 0), (match[3], match[4], sys.maxsize)
        return range(
            *(int(n) * self.declared // 100 if n and share else int(n or end) for n, share, end in ends)
        )

    def _read_templates(self) -> dict[str, str]:
        stated = str(self.info.get("codebase_version", "v2"))
        version = {"2": 2, "3": 3}.get(stated.lstrip("vV").partition(".")[0])
        if version is None:
            raise StreamtrainError(
                f"{self.info_path} is of LeRobot {stated}. Versions v2.0, v2.1 and v3.0 can be read."
            )
        return {
            name: str(self.info.get(name) or default) for name, default in _DEFAULT_PATHS[version].items()
        }

    def _episode_rows(self) -> Iterator[Row]:
        lines, folder = self.root / "meta/episodes.jsonl", self.root / "meta/episodes"
        names = find_files(folder, (".parquet",))[1] if is_folder(folder) else []
        if exists(lines) and not (names and self.shares_files):  # a conversion may leave the old list
            yield from read_json_lines(str(lines))
            return
        errors = []
        for name in names:
            try:
                table = StepTable(File.at(folder / name))
                check_episode_count(table.file.path, table.rows, table.file.size)
                # The statistics, which are most of the file, are never read.
                wanted = [
                    it for it in table.types if _PLACE_COLUMN.fullmatch(it) or it == "tasks" or is_outcome(it)
                ]
                yield from pyarrow().table({field: table.whole(field) for field in wanted}).to_pylist()
            except StreamtrainError as error:
                errors.append(error)
        if errors and len(errors) == len(names):
            raise errors[0]
        if errors:
            warn(f"some episodes have no metadata, and so no video: {listing(errors, 2)}")

    def _find_episodes(self) -> dict[int, str]:
        declared = {number: self._fill("data_path", number) for number in self._positions}
        there = {name: self._spelled(name) for name in set(declared.values())}
        found = {number: name for number, stated in declared.items() if (name := there[stated])}
        if declared and len(found) >= self.declared:
            return found
        # Some files are not where the template says, or their metadata is missing.
        others = set(self._data_files()).difference(found.values())
        if self.shares_files:
            unlisted = self._locate_episodes(others)
        else:
            unlisted = {
                int(match[1]): name for name in sorted(others) if (match := _EPISODE_FILE.search(name))
            }
        complete = len(declared) >= max(self.declared, 1)
        return {n: name for n, name in unlisted.items() if n in declared or not complete} | found

    def _spelled(self, name: str) -> str | None:
        stem, extension = os.path.splitext(name)
        spellings = name, stem + extension.upper()
        return next((n for n in spellings if exists(f"{self.root}/{n}", follow_links=False)), None)

    def _data_files(self) -> list[str]:
        folder = self.root / "data"
        return [f"data/{name}" for name in find_files(folder, (".parquet",))[1]] if is_folder(folder) else []

    @cached_property
    def _actual_files(self) -> dict[int, str]:
        return self._locate_episodes(set(self._data_files()))

    def _locate_episodes(self, names: set[str]) -> dict[int, str]:
        found: dict[int, str] = {}
        for name in sorted(names):
            with suppress(StreamtrainError):  # its episodes then count as absent
                found |= dict.fromkeys(self._table(name).episodes, name)
        return found

    def _table(self, name: str) -> StepTable:
        return StepTable.at(File.at(f"{self.root}/{name}"))

    def _rows_by_count(self, number: int, table: StepTable) -> range:
        """An episode's rows by `dataset_from_index`, which counts over the whole dataset, not the file."""
        same_file = (other for other, name in self.files.items() if name == self.files[number])
        origin = min(self.place(other, "dataset_from_index") or 0 for other in same_file)
        start, length = self.place(number, "dataset_from_index"), self.place(number, "length")
        if start is None or length is None or not 0 <= length <= table.rows - (start - origin):
            raise StreamtrainError(
                f"{table.file.path} has no episode_index column, and the metadata gives no rows within it"
            )
        return range(int(start - origin), int(start - origin + length))

    def _fill(self, which: str, number: int, camera: str = "") -> str:
        """Fill in a path template. `str.format` would let a dataset access attributes of Python objects."""
        template, size = self._templates[which], self.info.get("chunks_size")
        chunk = number // (size if type(size) is int and size > 0 else _DEFAULT_CHUNK_EPISODES)
        values: dict[str, Any] = {"episode_index": number, "episode_chunk": chunk, "video_key": camera}
        if "{episode_index" in template:  # hand-made datasets mix the names of the two generations
            values["chunk_index"] = chunk
        for name in ("chunk_index", "file_index"):
            stated = self.place(number, f"videos/{camera}/{name}" if camera else f"data/{name}")
            if stated is not None:
                values[name] = int(stated)

        def value(match: re.Match[str]) -> str:
            if match[1] not in values:
                raise StreamtrainError(
                    f"{self.info_path}: {which} needs {match[1]!r}, which episode {number}'s metadata lacks"
                )
            return format(values[match[1]], match[2] or "")

        return inside(_PLACEHOLDER.sub(value, template), f"{self.info_path}: {which}")


def inside(name: str, source: str) -> str:
    """Reject a stored path that leaves the dataset. Links may leave it, as in Hugging Face's cache."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise StreamtrainError(f"{source} leads to {name!r}, which is outside the dataset")
    return str(path)


def _index(row: Row, name: str, source: Path) -> int:
    value = _number(row.get(name))
    if not (0 <= value < 2**53 and value.is_integer()):
        raise StreamtrainError(f"{source}: {name} must be a whole number, not {row.get(name)!r}")
    return int(value)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def _first_task(tasks: object) -> str:
    first = next(iter(tasks), "") if isinstance(tasks, list) else tasks
    return sys.intern(str(first or ""))
