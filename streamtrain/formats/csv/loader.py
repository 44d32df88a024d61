"""One CSV file per episode, with a row per step."""

import os
import re
from contextlib import suppress
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, LazyEpisode
from streamtrain.data.defaults import Defaults, role, words_of
from streamtrain.data.fields import Spec
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing, shell_word, warn
from streamtrain.formats.base import FileLoader, choice, on_or_off
from streamtrain.formats.common.columns import broken
from streamtrain.formats.common.folders import CSV_SUFFIXES, Survey, find_files
from streamtrain.formats.csv.cells import is_missing
from streamtrain.formats.csv.header import header_metadata, numbered_columns
from streamtrain.formats.csv.table import SEPARATORS, Dialect, read_header, read_table
from streamtrain.storage.files import COLUMN_BYTES, File, Location
from streamtrain.storage.lru import Lru

CSV_SUFFIXES_ON_REQUEST = (".txt", ".dat", ".log")
_DECIMAL_MARKS = {"auto": None, "point": ".", "comma": ","}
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


class CSVLoader(FileLoader):
    """A folder of CSV or TSV files, one per episode. A key is the file's path within the folder.

    Args:
        vectors: take numbered columns such as `q0..q6` as one field `q`.
        separator: `comma`, `semicolon`, `tab`, `pipe`, `space` or a character. Default: found per file.
        decimal: `point` or `comma`. Needed only if a file leaves values such as 1,234 ambiguous.
        encoding: a Python codec. Default: UTF-8, UTF-16 or UTF-32 with a byte-order mark, or Windows-1252.
    """

    format_name = "csv"

    def __init__(
        self,
        path: Location,
        *,
        vectors: bool | str = True,
        separator: str = "auto",
        decimal: str = "auto",
        encoding: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self._vectors = on_or_off("vectors", vectors)
        self._dialect = Dialect(_separator(str(separator)), _decimal(decimal), _encoding(str(encoding)))
        root, names = find_files(self.path, CSV_SUFFIXES)
        names = names or find_files(self.path, CSV_SUFFIXES_ON_REQUEST)[1]
        if not names:
            raise StreamtrainError(f"found no {' or '.join(CSV_SUFFIXES)} files in {self.path}")
        self._root = os.path.join(root, "")
        others = self._other_tables(names)
        if others:
            warn(f"left out, since their columns are not those of the episodes: {listing(others, 5)}")
        self._names = [name for name in names if name not in others]
        self._find_instructions(self._names)

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        return bool(survey.ending(*CSV_SUFFIXES))

    def list_episodes(self) -> list[str]:
        return list(self._names)

    def load(self, key: str) -> Episode:
        fields = self._fields(key).items()
        columns = {name: broken(it) if isinstance(it, str) else ArrayColumn(it) for name, it in fields}
        return LazyEpisode(self._with_instruction(key, columns))

    def default_fields(self, spec: Spec) -> Defaults:
        words = {name: set(words_of(name)) for name, field in spec.items() if field.is_numeric and field.size}
        present = [name for name in words if not words[name] & (_PAST_WORDS | {"next", "future"})]
        present = [name for name in present if not words[name] & _CLOCK_WORDS]
        outputs = [name for name in present if role(name) == "action"]
        outputs = outputs or [name for name in present if words[name] & _COMMAND_WORDS]
        inputs = [
            name
            for name in words
            if role(name) in ("observation", "other")
            and not words[name] & (_COMMAND_WORDS | _SETPOINT_WORDS | _CLOCK_WORDS)
            and not _TIME_UNITS.fullmatch(name)
        ]
        if outputs:
            return Defaults(tuple(inputs), tuple(outputs))
        example = max(inputs, key=lambda name: spec[name].size, default="FIELD")
        note = (
            "no column is named like an action or a command: name one with --outputs, "
            f"or predict the next state with --outputs {shell_word(example + '@1')}"
        )
        return Defaults(tuple(inputs), (), notes=(note,))

    def _stated_metadata(self, part: str) -> Metadata:
        for name in self._names:
            with suppress(StreamtrainError):
                header = read_header(File.at(self._root + name), self._dialect)
                return header_metadata(header, self._fields(name))
        return Metadata()

    def _fields(self, name: str) -> Fields:
        file = File.at(self._root + name)
        key = file, self._dialect, self._vectors
        if (fields := _parsed.get(key)) is None:
            fields = read_table(file, self._dialect)
            _reject_several_episodes(file.path, fields)
            if self._vectors:
                fields = _with_vectors(fields)
            _parsed.put(key, fields, sum(COLUMN_BYTES + getattr(it, "nbytes", 0) for it in fields.values()))
        return fields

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


def _with_vectors(columns: Fields) -> Fields:
    """Join columns that are numbered from 0 or 1 without a gap into vectors, in numeric order."""
    vector_of: dict[str, str] = {}
    vectors: Fields = {}
    for stem, names in numbered_columns(columns).items():
        if (vector := _joined([columns[name] for name in names])) is not None:
            vectors[stem] = vector
            vector_of |= dict.fromkeys(names, stem)
    return {
        vector_of.get(name, name): vectors[vector_of[name]] if name in vector_of else column
        for name, column in columns.items()
    }


def _joined(members: list[np.ndarray | str]) -> np.ndarray | str | None:
    """Stack columns into a vector. None if they are not numbers, like file names in camera0 and camera1."""
    numbers = []
    for member in members:
        if isinstance(member, str):
            return member
        if member.dtype.kind == "U" and all(map(is_missing, member.tolist())):
            member = np.full(len(member), np.nan)
        if member.dtype.kind == "U" or member.ndim > 1:
            return None
        numbers.append(member)
    return np.stack(numbers, axis=1)


def _reject_several_episodes(path: str, columns: Fields) -> None:
    for name, column in columns.items():
        if _EPISODE_NUMBER.fullmatch(name) and not isinstance(column, str):
            filled = column[column == column] if column.dtype.kind == "f" else column[column != ""]
            if (count := len(np.unique(filled))) > 1:
                raise StreamtrainError(
                    f"{path} holds {count} episodes, according to column {name!r}. Save one file per episode."
                )


def _separator(value: str) -> str | None:
    if value == "\\t":
        return "\t"
    if len(value) == 1 and value not in '"\r\n':
        return value
    return SEPARATORS.get(choice("separator", value, ["auto", *SEPARATORS]))


def _decimal(value: str) -> str | None:
    return value if value in (".", ",") else _DECIMAL_MARKS[choice("decimal", value, list(_DECIMAL_MARKS))]


def _encoding(value: str) -> str | None:
    if value == "auto":
        return None
    try:
        "".encode(value)
    except LookupError:
        raise StreamtrainError(
            f"unknown encoding {value!r}. Try utf-8, utf-16, cp1252 or shift_jis."
        ) from None
    return value
