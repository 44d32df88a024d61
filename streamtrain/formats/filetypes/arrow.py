"""Parquet and Arrow IPC files as columns, read in the calling thread.

`Table.at(file)` reads a file's footer. `table.column(name)` gives one field, with the members of structs
joined by `/`.
"""

import bisect
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.limits import check_claim, check_size
from streamtrain.errors import StreamtrainError, require, unknown
from streamtrain.formats.filetypes.arrow_values import (
    innermost,
    is_list,
    is_text,
    numpy_dtype,
    plain,
    pyarrow,
    to_numpy,
)
from streamtrain.storage.files import COLUMN_BYTES, File, known, read_bytes, unreadable
from streamtrain.storage.lru import Lru

_PARQUET_START = b"PAR1"
_IPC_START = b"ARROW1"
BATCH_BYTES = 2**18  # read at a time from a row group that is too large to hold
_CHUNK_BYTES = 1000  # about what the footer's entry for one column of one row group costs in memory

# Parquet can only decode a row group of a column from its start, so the latest ones are kept.
_groups = Lru(64 * 2**20)


class Table:
    """The footer of a Parquet or Arrow IPC file. It holds no open file.

    Attributes:
        types: the Arrow type of each field, by `/`-joined name. No type is a struct.
        starts: the first row of each row group or record batch, and then the number of rows.
    """

    def __init__(self, file: File) -> None:
        self.file = file
        start = read_bytes(file.path, len(_IPC_START))
        named_ipc = not file.path.lower().endswith((".parquet", ".pq"))
        self.is_ipc = start == _IPC_START or (named_ipc and not start.startswith(_PARQUET_START))
        with self._opened() as source:
            if self.is_ipc:
                reader = _ipc_reader(source)
                self.schema, footer = reader.schema, None
                counts = [reader.get_batch(index).num_rows for index in range(reader.num_record_batches)]
            else:
                reader = _parquet_reader(source, None)
                self.schema, footer = reader.schema_arrow, reader.metadata
                counts = [footer.row_group(index).num_rows for index in range(reader.num_row_groups)]
            leaves = list(_leaves(self.schema, ()))
        check_claim(file.path, (sum(counts),), 1, file.size)
        self._footer: Any = footer
        self.starts = [0, *accumulate(counts)]
        self.types = {"/".join(path): kind for path, kind in leaves}
        self._paths = {"/".join(path): path for path, _ in leaves}

    @classmethod
    def at(cls, file: File) -> "Table":
        if (table := known.get((file, "table"))) is None:
            table = cls(file)
            known.put((file, "table"), table, table.weight)
        return table

    @property
    def weight(self) -> int:
        """The approximate memory that this table takes, in bytes."""
        return COLUMN_BYTES + len(self.types) * (COLUMN_BYTES + _CHUNK_BYTES * len(self.starts))

    @property
    def rows(self) -> int:
        return self.starts[-1]

    def label(self, name: str) -> str:
        return f"{self.file.path}: field {name!r}"

    def metadata(self, name: str) -> dict[bytes, bytes]:
        """The Arrow metadata of a field."""
        top, *inner = self._paths[name]
        field = self.schema.field(top)
        for member in inner:
            field = field.type.field(member)
        return field.metadata or {}

    def column(self, name: str, start: int = 0, stop: int | None = None) -> Column:
        """Rows `start` to `stop` of a field. Binary values come as objects, for `images.as_frames`."""
        stop = self.rows if stop is None else stop
        if is_text(innermost(self._type(name))):  # read now, since the longest text decides the dtype
            return ArrayColumn(self.numpy(name, start, stop))
        return _TableColumn(self, name, start, stop)

    def numpy(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows of a field as an array, which may be read-only."""
        return to_numpy(self.read(name, start, stop), self.label(name))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Any:
        """Rows of a field as an Arrow chunked array. Only the row groups that hold them are read."""
        stop = self.rows if stop is None else stop
        kind, chunks = self._type(name), []
        if not 0 <= start <= stop <= self.rows:
            raise StreamtrainError(f"{self.file.path} has {self.rows} rows, and so no rows {start} to {stop}")
        for group in range(
            bisect.bisect_right(self.starts, start) - 1, bisect.bisect_left(self.starts, stop)
        ):
            top = self.starts[group]
            low, high = max(start, top), min(stop, self.starts[group + 1])
            if low < high:
                chunks += self.rows_of_group(name, group, low - top, high - top).chunks
        rows = pyarrow().chunked_array(chunks, kind)
        if len(rows) != stop - start:
            raise StreamtrainError(
                f"{self.label(name)} has fewer rows than the file claims, so it is damaged"
            )
        return rows

    def whole(self, name: str) -> Any:
        """Read a whole top-level column of a Parquet file, without using the caches."""
        self._type(name)
        check_size(self.label(name), 8 * self.rows)
        with self._opened() as source:
            return (
                _parquet_reader(source, self._footer, BATCH_BYTES)
                .read([name], use_threads=False)
                .column(name)
            )

    def batches(self, name: str, group: int, height: int) -> Generator[Any, None, None]:
        """A field of one Parquet row group as arrays of `height` rows, without holding all of it."""
        path = self._paths[name]
        with self._opened() as source:
            reader = _parquet_reader(source, self._footer, BATCH_BYTES)
            for batch in reader.iter_batches(height, [group], [".".join(path)], False):
                yield _member(batch, path)

    def decoded_size(self, name: str, group: int) -> int:
        """The approximate decoded size of a field in one Parquet row group, in bytes."""
        chunks = map(self._footer.row_group(group).column, self._parquet_columns[name])
        # Repeated values are stored once, so the stored size can be far below the decoded one.
        return sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)

    @cached_property
    def _parquet_columns(self) -> dict[str, list[int]]:
        """The Parquet columns that make up each field."""
        with self._opened() as source:
            leaves = list(enumerate(_parquet_reader(source, self._footer).reader.column_paths))
        return {
            name: [index for index, leaf in leaves if tuple(leaf[: len(path)]) == path]
            for name, path in self._paths.items()
        }

    def _type(self, name: str) -> Any:
        if name not in self.types:
            raise StreamtrainError(f"{self.file.path}: {unknown('field', name, self.types)}")
        return self.types[name]

    def rows_of_group(self, name: str, group: int, start: int, stop: int) -> Any:
        """Read rows of one row group, counted from its start. A subclass may cache groups differently."""
        path = self._paths[name]
        if self.is_ipc:
            with self._opened() as source:
                batch = _ipc_reader(source).get_batch(group)
                batch.validate()
                whole = _member(pyarrow().Table.from_batches([batch]), path)
                rows = whole.slice(start, stop - start)
                rows.validate(full=True)  # the library trusts a file's offsets, and crashes on wrong ones
        else:
            rows = self._decoded_group(path, group).slice(start, stop - start)
        return rows

    def _decoded_group(self, path: tuple[str, ...], group: int) -> Any:
        key = self.file, path, group
        if (values := _groups.get(key)) is not None:
            return values
        dotted = ".".join(path)
        with self._opened() as source:
            reader = _parquet_reader(source, self._footer)
            # Not the column's own size: on a damaged footer, asking for that aborts the process.
            entry = reader.metadata.row_group(group)
            check_size(f"{self.file.path}, row group {group}", max(entry.total_byte_size, entry.num_rows))
            values = _member(reader.read_row_group(group, [dotted], use_threads=False), path)
            return _groups.put(key, values, COLUMN_BYTES + values.get_total_buffer_size())

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Yield the file as a pyarrow source. pyarrow's errors become ones that name the file."""
        library = pyarrow()
        try:
            # A mapped IPC file takes memory only for the pages that are read, while their arrays live.
            opener = library.memory_map if self.is_ipc else library.OSFile
            with opener(os.fsencode(self.file.local_path())) as source:
                yield source
        except (library.ArrowException, OSError, ValueError, KeyError) as error:
            kind, magic = ("an Arrow file", _IPC_START) if self.is_ipc else ("a Parquet file", _PARQUET_START)
            raise unreadable(self.file.path, kind, str(error).strip().partition("\n")[0], magic) from None


class _TableColumn(Column):
    def __init__(self, table: Table, name: str, start: int, stop: int) -> None:
        self.table = table
        self.name = name
        self.start = start
        self.length = stop - start
        self.dtype = numpy_dtype(innermost(table.types[name]), table.label(name))

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        sides, kind = [], plain(self.table.types[self.name])
        while is_list(kind):
            if not hasattr(kind, "list_size"):  # only a value tells how long such lists are
                first = self.table.numpy(self.name, self.start, self.start + min(self.length, 1))
                return (self.length, *first.shape[1:])
            sides.append(kind.list_size)
            kind = plain(kind.value_type)
        return (self.length, *sides)

    def read_into(self, out: np.ndarray, start: int) -> None:
        first = self.start + start
        rows = self.table.numpy(self.name, first, first + len(out))
        if rows.shape != out.shape:
            raise StreamtrainError(
                f"{self.table.label(self.name)} has steps of shape {list(rows.shape[1:])} from row {first} "
                f"on, but began with {list(out.shape[1:])}"
            )
        out[...] = rows


def _leaves(fields: Any, parents: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for field in fields:
        if pyarrow().types.is_struct(field.type):
            yield from _leaves(field.type, (*parents, field.name))
        else:
            yield (*parents, field.name), field.type


def _member(table: Any, path: tuple[str, ...]) -> Any:
    values = table.column(path[0])
    for name in path[1:]:
        values = values.flatten()[values.type.get_field_index(name)]
    return values


def _ipc_reader(source: Any) -> Any:
    ipc = pyarrow().ipc
    return ipc.open_file(source, options=ipc.IpcReadOptions(use_threads=False))


def _parquet_reader(source: Any, footer: Any, buffer_size: int = 0) -> Any:
    parquet = require("pyarrow.parquet", "arrow", "Reading Parquet files")
    return parquet.ParquetFile(
        source, metadata=footer, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True
    )
