"""One CSV file per episode, with a row per step."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError
from streamtrain.formats.base import choice, on_or_off
from streamtrain.formats.common.folders import CSV_SUFFIXES, Survey, find_files
from streamtrain.formats.common.tables import Fields, TableLoader
from streamtrain.formats.csv.cells import is_missing
from streamtrain.formats.csv.header import header_metadata, numbered_columns
from streamtrain.formats.csv.table import SEPARATORS, Dialect, read_header, read_table
from streamtrain.storage.files import File, Location

CSV_SUFFIXES_ON_REQUEST = (".txt", ".dat", ".log")
_DECIMAL_MARKS = {"auto": None, "point": ".", "comma": ","}


class CSVLoader(TableLoader):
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
        self._use_files(root, names)

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        return bool(survey.ending(*CSV_SUFFIXES))

    def _stated_metadata(self, part: str) -> Metadata:
        for name in self._names:
            with suppress(StreamtrainError):
                header = read_header(File.at(self._root / name), self._dialect)
                return header_metadata(header, self._fields(name))
        return Metadata()

    def _parsing_options(self, key: str) -> Hashable:
        return self._dialect, self._vectors

    def _parse(self, key: str, files: tuple[File, ...]) -> Fields:
        fields = read_table(files[0], self._dialect)
        return _with_vectors(fields) if self._vectors else fields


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
