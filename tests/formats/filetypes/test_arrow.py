import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from hypothesis.extra.numpy import array_shapes, arrays

import streamtrain as st
from streamtrain.formats.filetypes.arrow import Table
from streamtrain.formats.filetypes.arrow_values import to_numpy
from streamtrain.storage.files import File

COLUMNS = {
    "a.b": [[row, -row] for row in range(10)],
    "nest": [{"deep": {"x": row / 2}, "text": "é" * row} for row in range(10)],
    "data": [bytes([row, 0]) for row in range(10)],
}


def write(path):
    table = pa.table(COLUMNS)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=3)
    else:
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return path


@pytest.mark.parametrize("name", ["é.parquet", "é.arrow"])
def test_rows_across_groups(tmp_path, name):
    table = Table.at(File.at(write(tmp_path / name)))
    assert list(table.types) == ["a.b", "nest/deep/x", "nest/text", "data"]
    assert table.column("a.b", 2, 9).read(1, 5).tolist() == COLUMNS["a.b"][3:7]
    assert table.column("nest/deep/x").read(5, 7).tolist() == [2.5, 3]
    assert table.column("nest/text", 1, 3).read().tolist() == ["é", "éé"]
    assert table.column("data").read(9).tolist() == [b"\t\0"]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(arrays(some.sampled_from(["?", "u1", "i8", "f4"]), array_shapes(max_dims=4)), some.data())
def test_nested_lists_keep_their_values(values, data):
    array = pa.array(values.ravel())
    for side in values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, side)
        kinds = [array.type, pa.list_(array.type.value_type), pa.large_list(array.type.value_type)]
        array = array.cast(data.draw(some.sampled_from(kinds)))
    start, cut = sorted(data.draw(some.integers(0, len(values) - 1)) for _ in range(2))
    chunked = pa.chunked_array([array[start:cut], array[cut:]])
    np.testing.assert_array_equal(to_numpy(chunked, "x"), values[start:], strict=True)


def test_nulls_and_other_types():
    np.testing.assert_array_equal(to_numpy(pa.array([[1.0, None], None]), "x"), [[1, np.nan], [np.nan] * 2])
    assert to_numpy(pa.array(["a", None, "a"]).dictionary_encode(), "x").tolist() == ["a", "", "a"]
    assert to_numpy(pa.array([5], pa.timestamp("ms")), "x").tolist() == [5]
    for values, message in (
        ([1, None], "missing values"),
        ([[1], [1, 2]], "differing"),
        ([{"a": 1}], "struct"),
    ):
        with pytest.raises(st.StreamtrainError, match=f"^here .*{message}"):
            to_numpy(pa.array(values), "here")


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_damage_gives_values_or_a_message(tmp_path, suffix):
    sound = np.frombuffer(write(tmp_path / f"sound{suffix}").read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    for attempt in range(150):
        data = sound.copy()
        data[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        (tmp_path / f"{attempt}{suffix}").write_bytes(data.tobytes())
        with contextlib.suppress(st.StreamtrainError):
            table = Table.at(File.at(tmp_path / f"{attempt}{suffix}"))
            for name in table.types:
                table.column(name).read()
