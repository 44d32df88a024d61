"""Parquet and Arrow IPC files as columns, read in the calling thread.

`Table.at(file)` reads a file's footer. `table.column(name)` gives one field, with the members of structs
joined by `/`. `to_numpy` converts any Arrow array.
"""

import bisect
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.limits import check_size
from streamtrain.errors import StreamtrainError, require, unknown
from streamtrain.formats.disk import COLUMN_BYTES, File, known, read_bytes, unreadable
from streamtrain.formats.lru import Lru

_PARQUET_START = b"PAR1"
_IPC_START = b"ARROW1"
_CHUNK_BYTES = 1000  # about what the footer's entry for one column of one row group costs in memory

# Parquet can only decode a row group of a column from its start, so the latest ones are kept.
_groups = Lru(64 * 2**20)


def pyarrow() -> Any:
    return require("pyarrow", "arrow", "Reading Parquet and Arrow files")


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
                self.schema, self.footer = reader.schema, None
                counts = [reader.get_batch(index).num_rows for index in range(reader.num_record_batches)]
            else:
                reader = _parquet_reader(source, None)
                self.schema, self.footer = reader.schema_arrow, reader.metadata
                counts = [self.footer.row_group(index).num_rows for index in range(reader.num_row_groups)]
            leaves = list(_leaves(self.schema, ()))
        self.starts = [0, *accumulate(counts)]
        self.types = {"/".join(path): kind for path, kind in leaves}
        self._paths = {"/".join(path): path for path, _ in leaves}

    @classmethod
    def at(cls, file: File) -> "Table":
        if (table := known.get((file, "table"))) is None:
            table = cls(file)
            weight = len(table.types) * (COLUMN_BYTES + _CHUNK_BYTES * len(table.starts))
            known.put((file, "table"), table, COLUMN_BYTES + weight)
        return table

    @property
    def rows(self) -> int:
        return self.starts[-1]

    def label(self, name: str) -> str:
        return f"{self.file.path}: field {name!r}"

    def metadata(self, name: str) -> dict[bytes, bytes]:
        """What the writer noted on a field."""
        top, *inner = self._paths[name]
        field = self.schema.field(top)
        for member in inner:
            field = field.type.field(member)
        return field.metadata or {}

    def column(self, name: str, start: int = 0, stop: int | None = None) -> Column:
        """Rows `start` to `stop` of a field. Binary values come as objects, for `pictures.as_frames`."""
        stop = self.rows if stop is None else stop
        if _is_text(_innermost(self._type(name))):  # read now, since the longest text decides the dtype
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
                chunks += self._rows_of_group(name, group, low - top, high - top).chunks
        return pyarrow().chunked_array(chunks, kind)

    def _type(self, name: str) -> Any:
        if name not in self.types:
            raise StreamtrainError(f"{self.file.path}: {unknown('field', name, self.types)}")
        return self.types[name]

    def _rows_of_group(self, name: str, group: int, start: int, stop: int) -> Any:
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
        if len(rows) != stop - start:
            raise StreamtrainError(
                f"{self.label(name)} has fewer rows than the file claims, so it is damaged"
            )
        return rows

    def _decoded_group(self, path: tuple[str, ...], group: int) -> Any:
        key = self.file, path, group
        if (values := _groups.get(key)) is not None:
            return values
        dotted = ".".join(path)
        with self._opened() as source:
            reader = _parquet_reader(source, self.footer)
            # Not the column's own size: on a damaged footer, asking for that aborts the process.
            entry = reader.metadata.row_group(group)
            check_size(f"{self.file.path}, row group {group}", max(entry.total_byte_size, entry.num_rows))
            values = _member(reader.read_row_group(group, [dotted], use_threads=False), path)
            return _groups.put(key, values, COLUMN_BYTES + values.get_total_buffer_size())

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """The file. The library's errors are reported as its faults."""
        library = pyarrow()
        try:
            # Mapped, an IPC file costs only the pages that are touched, until the last array of it goes.
            with (library.memory_map if self.is_ipc else library.OSFile)(
                os.fsencode(self.file.path)
            ) as source:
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
        self.dtype = numpy_dtype(_innermost(table.types[name]), table.label(name))

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        sides, kind = [], _plain(self.table.types[self.name])
        while _is_list(kind):
            if not hasattr(kind, "list_size"):  # only a value tells how long such lists are
                first = self.table.numpy(self.name, self.start, self.start + min(self.length, 1))
                return (self.length, *first.shape[1:])
            sides.append(kind.list_size)
            kind = _plain(kind.value_type)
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


def to_numpy(array: Any, label: str) -> np.ndarray:
    """An Arrow array or chunked array as `[rows, ...]`, with an axis for each level of lists.

    Text becomes NumPy text and binary values become objects. A null becomes NaN, or empty text or bytes;
    among integers and flags, which have no such value, it is an error that starts with `label`.
    """
    library = pyarrow()
    if isinstance(array, library.ChunkedArray):
        parts = [to_numpy(chunk, label) for chunk in array.chunks if len(chunk)]
        if len({part.shape[1:] for part in parts}) > 1:
            raise _ragged(label)
        if not parts:
            return to_numpy(library.nulls(0, array.type), label)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    if isinstance(array, library.ExtensionArray):
        return to_numpy(array.storage, label)
    if isinstance(array, library.DictionaryArray):
        return to_numpy(array.dictionary_decode(), label)
    if _is_list(array.type):
        return _lists_to_numpy(array, label)
    dtype = numpy_dtype(array.type, label)
    if dtype.kind == "U":
        try:
            return np.array([text or "" for text in array.to_pylist()], dtype)
        except UnicodeDecodeError:
            raise StreamtrainError(f"{label} is damaged: its text is not UTF-8") from None
    if dtype.kind == "O":
        return np.fromiter((data or b"" for data in array.to_pylist()), dtype, len(array))
    if library.types.is_null(array.type):
        return np.full(len(array), np.nan, dtype)
    if array.null_count and dtype.kind != "f":
        raise _has_nulls(label)
    if library.types.is_decimal(array.type):
        array = array.cast(library.float64())
    elif library.types.is_temporal(array.type):
        array = array.view(library.from_numpy_dtype(dtype))
    return array.to_numpy(zero_copy_only=False).astype(dtype, copy=False)


def numpy_dtype(kind: Any, label: str) -> np.dtype:
    """What `to_numpy` makes of an Arrow type that is not a list. Times stay counts of their unit."""
    types = pyarrow().types
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    if types.is_integer(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return np.dtype(f"{'u' if types.is_unsigned_integer(kind) else 'i'}{kind.bit_width // 8}")
    if types.is_decimal(kind) or types.is_null(kind):
        return np.dtype(np.float64)
    if _is_text(kind):
        return np.dtype(str)
    if is_binary(kind):
        return np.dtype(object)
    raise StreamtrainError(f"{label} holds {kind}, which cannot be made an array")


def is_binary(kind: Any) -> bool:
    types = pyarrow().types
    tests = types.is_binary, types.is_large_binary, types.is_fixed_size_binary, types.is_binary_view
    return any(test(kind) for test in tests)


def is_array(kind: Any) -> bool:
    """Whether `to_numpy` takes this type. It does not take structs, lists of them, maps or unions."""
    innermost = _innermost(kind)
    return not pyarrow().types.is_nested(innermost) and not pyarrow().types.is_interval(innermost)


def _lists_to_numpy(array: Any, label: str) -> np.ndarray:
    present = len(array) - array.null_count
    values = to_numpy(array.flatten(), label)  # without those of null lists
    side = getattr(array.type, "list_size", None)
    if side is None:
        lengths = array.value_lengths().drop_null().to_numpy()
        side = int(lengths[0]) if present else 0
        if (lengths != side).any():
            raise _ragged(label)
    rows = values.reshape(present, side, *values.shape[1:])
    if present == len(array):
        return rows
    if rows.dtype.kind not in "fUO":
        raise _has_nulls(label)
    shape = (len(array), *rows.shape[1:])
    check_size(label, math.prod(shape) * rows.itemsize)
    filled = np.full(shape, {"f": np.nan, "U": "", "O": b""}[rows.dtype.kind], rows.dtype)
    filled[array.is_valid().to_numpy(zero_copy_only=False)] = rows
    return filled


def _ragged(label: str) -> StreamtrainError:
    return StreamtrainError(f"{label} holds lists of differing lengths, so its steps differ in shape")


def _has_nulls(label: str) -> StreamtrainError:
    return StreamtrainError(f"{label} has missing values (nulls)")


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


def _plain(kind: Any) -> Any:
    """The type of the values behind an extension type or a dictionary."""
    if isinstance(kind, pyarrow().BaseExtensionType):
        return _plain(kind.storage_type)
    return _plain(kind.value_type) if pyarrow().types.is_dictionary(kind) else kind


def _innermost(kind: Any) -> Any:
    kind = _plain(kind)
    return _innermost(kind.value_type) if _is_list(kind) else kind


def _is_list(kind: Any) -> bool:
    types = pyarrow().types
    tests = types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view
    return any(test(kind) for test in tests) or types.is_large_list_view(kind)


def _is_text(kind: Any) -> bool:
    types = pyarrow().types
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def _ipc_reader(source: Any) -> Any:
    ipc = pyarrow().ipc
    return ipc.open_file(source, options=ipc.IpcReadOptions(use_threads=False))


def _parquet_reader(source: Any, footer: Any) -> Any:
    parquet = require("pyarrow.parquet", "arrow", "Reading Parquet files")
    return parquet.ParquetFile(source, metadata=footer, pre_buffer=False, page_checksum_verification=True)
