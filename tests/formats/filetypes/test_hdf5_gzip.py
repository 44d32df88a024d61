"""Gzip chunks that streamtrain inflates itself give what the HDF5 library gives."""

import threading
import zlib

import h5py
import numpy as np
import pytest

from streamtrain.errors import StreamtrainError
from streamtrain.formats.filetypes import hdf5
from streamtrain.storage.files import File

VALUES = np.random.default_rng(0).integers(1000, size=(11, 50, 45), dtype=np.int32)


def column_of(path):
    return hdf5.Group.at(File.at(path)).column("it")


@pytest.mark.parametrize("chunks", [(1, 50, 45), (4, 50, 45), (3, 20, 32), (11, 7, 45)])
def test_every_window_of_any_tiling(tmp_path, chunks, monkeypatch):
    with h5py.File(path := tmp_path / "0.h5", "w", userblock_size=512) as file:
        file.create_dataset("it", data=VALUES, chunks=chunks, compression="gzip")
    monkeypatch.delattr(hdf5._LibraryColumn, "read_into")
    for start in range(11):
        for stop in range(start + 1, 12):
            np.testing.assert_array_equal(column_of(path).read(start, stop), VALUES[start:stop])


def test_chunks_that_are_unwritten_unfiltered_or_damaged(tmp_path):
    with h5py.File(path := tmp_path / "0.h5", "w") as file:
        stored = file.create_dataset(
            "it", (4, 50, 45), "i4", chunks=(1, 50, 45), compression="gzip", fillvalue=7
        )
        stored[0] = VALUES[0]
        stored.id.write_direct_chunk((1, 0, 0), VALUES[1].tobytes(), filter_mask=1)
        stored.id.write_direct_chunk((3, 0, 0), zlib.compress(VALUES[3].tobytes())[:-1] + b"?")
    np.testing.assert_array_equal(column_of(path).read(0, 2), VALUES[:2])
    np.testing.assert_array_equal(column_of(path).read(1, 3), [VALUES[1], np.full((50, 45), 7)])
    with pytest.raises(StreamtrainError, match="cannot read 'it'"):
        column_of(path).read(3, 4)


def test_chunks_are_not_read_while_another_thread_is_in_the_library(tmp_path, monkeypatch):
    """h5py takes its lock for every call but this one, and the library is not thread-safe."""
    with h5py.File(path := tmp_path / "0.h5", "w") as file:
        file.create_dataset("it", data=VALUES, chunks=(1, 50, 45), compression="gzip")
    inflate, entered = hdf5._GzipColumn._inflate, []
    other = threading.Thread(target=lambda: entered.append(h5py.h5s.create_simple((1,))))

    def watched(*arguments):
        other.start()
        other.join(0.2)
        assert not entered
        inflate(*arguments)

    monkeypatch.setattr(hdf5._GzipColumn, "_inflate", watched)
    np.testing.assert_array_equal(column_of(path).read(0, 11), VALUES)
    other.join()
    assert entered
