"""The base class for text logs with a row per step, whose cells may name image files."""

import re
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column, LazyEpisode
from streamtrain.data.defaults import Defaults, role, words_of
from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.loader import Episode, has_built_in_load, overrides
from streamtrain.data.sample import evenly_spaced
from streamtrain.errors import StreamtrainError, listing, shell_word, warn
from streamtrain.formats.base import FileLoader
from streamtrain.formats.common.columns import broken
from streamtrain.formats.common.folders import existing
from streamtrain.formats.common.image_files import ELSEWHERE, ImageFinder, names_images
from streamtrain.storage.files import COLUMN_BYTES, File, Location
from streamtrain.storage.lru import Lru

_PROBED_TABLES = 8
_DRIVING_WORDS = (["steering"], ["throttle"], ["brake"])
_EPISODE_NUMBER = re.compile(
    r"(episode|ep|traj|trajectory|demo)([_ ]?(id|index|idx|number|no))?", re.IGNORECASE
)
_HAS_NUMBER = re.compile(r"[0-9][^/]*$")
_COMMAND_WORDS = {"cmd", "command", "commands", "commanded"}
_SETPOINT_WORDS = {"des", "desired", "setpoint", "setpoints", "ref", "reference"}
_PAST_WORDS = {"prev", "previous", "last"}
_CLOCK_WORDS = {
    "time", "timestamp", "timestep", "stamp", "date", "datetime", "clock", "elapsed", "dt", "ts", "zeit",
    "step", "frame", "seq", "tick", "sample", "row", "counter", "id", "idx", "index", "unnamed", "episode",
}  # fmt: skip
_TIME_UNITS = re.compile(r"(t_?)?(n|u|m|nano|micro|milli)?(s|secs?|seconds)|millis|micros", re.IGNORECASE)

Fields = dict[str, np.ndarray | str]  # a field that cannot be read is the message that says why

# Text cannot be read by row, so each window of an episode would otherwise parse all of it.
_parsed = Lru(64 * 2**20)


class _Table(NamedTuple):
    fields: Fields
    images: dict[Hashable, tuple[ImageFinder, dict[str, Column | None]]]  # by the folders that may be read


class TableLoader(FileLoader):
    """A loader of tables. By default a table is a file, and its key is the file's path within the folder.

    Args:
        images: another folder that holds the named images; `false` keeps the names as text. That is the
            default for a subclass with its own `load` or `format`, which may read the files itself.
    """

    def __init__(self, path: Location, *, images: Location | bool = "auto", **options: Any) -> None:
        super().__init__(path, **options)
        word = str(images).lower()
        is_plain = has_built_in_load(self) and not overrides(self, "format")
        self._reads_images = is_plain if word == "auto" else word != "false"
        self._image_folder = None if word in ("auto", "true", "false") else existing(str(images))

    def list_episodes(self) -> list[str]:
        return list(self._names)

    def load(self, key: str) -> Episode:
        fields, frames = (table := self._table(key)).fields, self._frames(key, table)
        columns: dict[str, Column] = {}
        for name, value in fields.items():
            if name in frames and name not in self._imageless:
                columns[name] = frames[name] or broken(
                    f"no image in column {name!r} of {self._table_path(key)} is found, "
                    f"such as {value[0]}. {ELSEWHERE}"
                )
            else:
                columns[name] = broken(value) if isinstance(value, str) else ArrayColumn(value)
        return LazyEpisode(self._with_instruction(key, columns))

    def default_fields(self, spec: Spec) -> Defaults:
        words = {name: set(words_of(name)) for name, field in spec.items() if field.is_numeric and field.size}
        present = [name for name in words if not words[name] & (_PAST_WORDS | {"next", "future"})]
        present = [name for name in present if not words[name] & _CLOCK_WORDS]
        outputs = [name for name in present if role(name) == "action"]
        outputs = outputs or [name for name in present if words[name] & _COMMAND_WORDS]
        outputs = outputs or [name for name in present if words_of(name)[-1:] in _DRIVING_WORDS]
        inputs = [
            name
            for name in words
            if role(name) in ("observation", "other")
            and name not in outputs
            and not words[name] & (_COMMAND_WORDS | _SETPOINT_WORDS | _CLOCK_WORDS)
            and not _TIME_UNITS.fullmatch(name)
        ]
        if outputs:
            return Defaults(tuple(inputs), tuple(outputs), notes=self._notes())
        states = (name for name in inputs if not image_layout(name, spec[name]))
        example = max(states, key=lambda name: spec[name].size, default="FIELD")
        note = (
            "No column is named like an action or a command: name one with --outputs, "
            f"or predict the next state with --outputs {shell_word(example + '@1')}"
        )
        return Defaults(tuple(inputs), (), notes=(*self._notes(), note))

    def _parse(self, key: str, files: tuple[File, ...]) -> Fields:
        raise NotImplementedError

    def _parsing_options(self, key: str) -> Hashable:
        return ()

    def _table_path(self, key: str) -> Path:
        return self._root / key

    def _files(self, key: str) -> tuple[File, ...]:
        return (File.at(self._table_path(key)),)

    def _use_files(self, root: Path, names: list[str]) -> None:
        self._root = root
        if others := self._other_tables(names):
            warn(f"left out, since their columns are not those of the episodes: {listing(others, 5)}")
        self._use_keys([name for name in names if name not in others])

    def _use_keys(self, keys: list[str]) -> None:
        self._names = keys
        imageless: list[str] | None = None
        for key in evenly_spaced(keys, _PROBED_TABLES):
            with suppress(StreamtrainError):
                own = [name for name, frames in self._frames(key, self._table(key)).items() if not frames]
                if not (imageless := own if imageless is None else [it for it in imageless if it in own]):
                    break
        self._imageless = imageless or []  # these stay text
        self._find_instructions(keys)

    def _notes(self) -> tuple[str, ...]:
        note = f"Left out, since none of their images is found: {listing(self._imageless)}. {ELSEWHERE}"
        return (note,) * bool(self._imageless)

    def _fields(self, key: str) -> Fields:
        return self._table(key).fields

    def _table(self, key: str) -> _Table:
        files = self._files(key)
        entry = files, self.format_name, self._parsing_options(key)
        if (table := _parsed.get(entry)) is None:
            table = _Table(fields := self._parse(key, files), {})
            _reject_several_episodes(files[0].path, fields)
            _parsed.put(entry, table, sum(COLUMN_BYTES + getattr(it, "nbytes", 0) for it in fields.values()))
        return table

    def _frames(self, key: str, table: _Table) -> dict[str, Column | None]:
        """The frames of each column that names images, or None if it has none."""
        if not self._reads_images:
            return {}
        finder, frames = table.images.get(folders := (self._root, self._image_folder), (None, {}))
        if finder is None or finder.is_outdated():
            named: dict[str, Any] = {name: it for name, it in table.fields.items() if names_images(it)}
            finder = ImageFinder(self._table_path(key), *folders)
            frames = dict.fromkeys(named) | finder.columns(named)
            table.images[folders] = finder, frames
        return frames

    def _other_tables(self, names: list[str]) -> list[str]:
        """Find files such as summary.csv: unnumbered among numbered ones, and with different columns."""
        numbered = [name for name in names if _HAS_NUMBER.search(name)]
        suspects = [name for name in names if not _HAS_NUMBER.search(name)]
        if not suspects or len(suspects) > len(numbered):
            return []
        expected: set[str] = set()
        with suppress(StreamtrainError):
            expected = set(self._fields(numbered[0]))
        return [name for name in suspects if expected and not self._resembles(name, expected)]

    def _resembles(self, name: str, expected: set[str]) -> bool:
        try:
            return 2 * len(expected.intersection(self._fields(name))) > len(expected)
        except StreamtrainError:
            return False


def _reject_several_episodes(path: str, columns: Fields) -> None:
    for name, column in columns.items():
        if _EPISODE_NUMBER.fullmatch(name) and not isinstance(column, str):
            filled = column[column == column] if column.dtype.kind == "f" else column[column != ""]
            if (count := len(np.unique(filled))) > 1:
                raise StreamtrainError(
                    f"{path} holds {count} episodes, according to column {name!r}. Save one file per episode."
                )
