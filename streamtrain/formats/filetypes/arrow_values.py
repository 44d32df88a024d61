"""Converting Arrow types and arrays to NumPy."""

import math
from typing import Any

import numpy as np

from streamtrain.data.limits import check_size
from streamtrain.errors import StreamtrainError, require


def pyarrow() -> Any:
    return require("pyarrow", "arrow", "Reading Parquet and Arrow files")


def to_numpy(array: Any, label: str) -> np.ndarray:
    """Convert an Arrow array or chunked array to `[rows, ...]`, with an axis for each level of lists.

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
    if is_list(array.type):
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
    """The dtype that `to_numpy` gives an Arrow type that is not a list. Times stay counts of their unit."""
    types = pyarrow().types
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    if types.is_integer(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return np.dtype(f"{'u' if types.is_unsigned_integer(kind) else 'i'}{kind.bit_width // 8}")
    if types.is_decimal(kind) or types.is_null(kind):
        return np.dtype(np.float64)
    if is_text(kind):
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
    inner = innermost(kind)
    return not pyarrow().types.is_nested(inner) and not pyarrow().types.is_interval(inner)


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


def plain(kind: Any) -> Any:
    """The type of the values behind an extension type or a dictionary."""
    if isinstance(kind, pyarrow().BaseExtensionType):
        return plain(kind.storage_type)
    return plain(kind.value_type) if pyarrow().types.is_dictionary(kind) else kind


def innermost(kind: Any) -> Any:
    kind = plain(kind)
    return innermost(kind.value_type) if is_list(kind) else kind


def is_list(kind: Any) -> bool:
    types = pyarrow().types
    tests = types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view
    return any(test(kind) for test in tests) or types.is_large_list_view(kind)


def is_text(kind: Any) -> bool:
    types = pyarrow().types
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)
