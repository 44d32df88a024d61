"""HDF5 datasets and npz members, in each way that they can be stored."""

import os
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import psutil
import pytest

from streamtrain.errors import StreamtrainError
from streamtrain.formats import open_dataset
from streamtrain.formats.filetypes import hdf5, hdf5_handles
from streamtrain.formats.filetypes.images import PngFiles, decode_rgb
from streamtrain.formats.filetypes.npz import read_members
from streamtrain.storage import files
from streamtrain.storage.files import File
from streamtrain.storage.lru import Lru
from tests.formats import writers

DTYPES = ["<f4", ">f8", "<f2", ">i2", "u1", "?"]


def numbers(dtype):
    return np.random.default_rng(0).integers(0, 2 if dtype == "?" else 200, (7, 4, 3)).astype(dtype)


def located(path, name="x"):
    return hdf5.Group.at(File.at(path)).column(name)


def assert_every_window(column, array):
    native = array.astype(array.dtype.newbyteorder("="))
    for start in range(len(array)):
        for stop in range(start + 1, len(array) + 1):
            np.testing.assert_array_equal(column.read(start, stop), native[start:stop], strict=True)


@pytest.mark.parametrize("user_block", [0, 512])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": (1, 4, 3)}, {"chunks": (3, 4, 3)}, {"chunks": (2, 2, 2)}, {"compression": "gzip"}],
)
def test_hdf5_windows(tmp_path, options, dtype, user_block):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block) as file:
        file.create_dataset("x", data=numbers(dtype), **options)
    assert_every_window(located(tmp_path / "a.h5"), numbers(dtype))


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_chunks_written_out_of_order_and_interleaved(tmp_path, libver):
    array = numbers("u1")
    with h5py.File(tmp_path / "a.h5", "w", rdcc_nbytes=0, libver=libver) as file:
        sets = [
            file.create_dataset(n, array.shape, "u1", chunks=(1, 4, 3), maxshape=(None, 4, 3)) for n in "xy"
        ]
        for row in (3, 4, 0, 6, 1, 2, 5):
            for dataset in sets[: 1 + row % 2]:
                dataset[row] = array[row]
    assert_every_window(located(tmp_path / "a.h5"), array)


@pytest.mark.parametrize("chunks", [None, (1, 4, 3)])
@pytest.mark.parametrize("dtype", ["<f4", "?"])
def test_uncompressed_rows_are_read_without_the_library(tmp_path, monkeypatch, chunks, dtype):
    writers.write_hdf5(tmp_path / "a.h5", {"x": numbers(dtype)}, chunks=chunks)
    located(tmp_path / "a.h5").read()
    monkeypatch.setattr(hdf5_handles, "_handle", None)
    assert_every_window(located(tmp_path / "a.h5"), numbers(dtype))


@pytest.mark.parametrize("user_block", [0, 512])
def test_unwritten_rows_read_as_the_fill_value(tmp_path, user_block):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block) as file:
        file.create_dataset("x", (3, 2), "f4", fillvalue=5)
        file.create_dataset("y", (3, 2), "f4", fillvalue=5, chunks=(1, 2))[1] = 1
    assert located(tmp_path / "a.h5", "x").read().tolist() == [[5, 5]] * 3
    assert located(tmp_path / "a.h5", "y").read().tolist() == [[5, 5], [1, 1], [5, 5]]


def test_links_are_followed_and_a_dangling_one_matters_only_if_asked_for(tmp_path):
    writers.write_hdf5(tmp_path / "elsewhere.bin", {"pad": np.ones(99), "x": numbers("<f4")})
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file["action"] = numbers("u1")
        file["far"] = h5py.ExternalLink("elsewhere.bin", "x")
        file["near"] = h5py.SoftLink("/action")
        file["lost"] = h5py.SoftLink("/nowhere")
        file["group/cycle"] = file["/"]
    expected = {"far": numbers("<f4"), "near": numbers("u1")}
    writers.assert_same(open_dataset(tmp_path, expected)[0], expected)
    with pytest.raises(StreamtrainError, match=r"0\.h5: cannot read 'lost'"):
        open_dataset(tmp_path, ["lost"])


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", DTYPES)
def test_npz_windows(tmp_path, dtype, order, compressed):
    array = np.asarray(numbers(dtype), order=order)
    writers.write_npz(tmp_path / "a.npz", {"first": np.ones(3), "x": array}, compressed)
    assert_every_window(read_members(File.at(tmp_path / "a.npz"))["x"], array)


def test_npz_header_that_claims_too_much_is_rejected_before_allocating(tmp_path):
    writers.write_npz(tmp_path / "0.npz", writers.plain_episode())
    with zipfile.ZipFile(tmp_path / "0.npz", "a") as archive, archive.open("huge.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (6, 2**40)}
        )
    assert len(open_dataset(tmp_path, ["action"])[0]["action"]) == 6
    with pytest.raises(StreamtrainError, match=r"'huge' is truncated or damaged.*header claims"):
        open_dataset(tmp_path, ["huge"])


def test_short_reads_are_continued(tmp_path, monkeypatch):
    writers.write_hdf5(tmp_path / "a.h5", {"x": numbers("<f4")})
    real = os.preadv
    monkeypatch.setattr(
        os, "preadv", lambda number, parts, at: real(number, [memoryview(parts[0]).cast("B")[:5]], at)
    )
    np.testing.assert_array_equal(located(tmp_path / "a.h5").read(), numbers("<f4"))


def test_file_cut_after_it_was_opened(tmp_path):
    writers.write_hdf5(tmp_path / "a.h5", {"x": numbers("<f4")})
    column = located(tmp_path / "a.h5")
    column.read()
    os.truncate(tmp_path / "a.h5", column.offset + 10)
    with pytest.raises(StreamtrainError, match=r"a\.h5 is truncated"):
        column.read()


def test_users_can_open_and_rewrite_a_file_that_was_read(tmp_path):
    path = tmp_path / "0.h5"
    first = writers.write_hdf5(path, writers.plain_episode(4), compression="gzip")
    with h5py.File(path):
        dataset = open_dataset(tmp_path)
        writers.assert_same(dataset[0], first)
    second = writers.write_hdf5(path, writers.plain_episode(9, seed=1))
    writers.assert_same(dataset[0], second)


def test_file_locked_by_another_process_is_read(tmp_path):
    expected = writers.write_hdf5(tmp_path / "0.h5", writers.plain_episode())
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "0.h5"], **pipes) as holder:
        assert holder.stdout.readline() == b"\n"
        writers.assert_same(open_dataset(tmp_path)[0], expected)


def test_open_files_and_layouts_are_bounded(tmp_path, monkeypatch):
    for number in range(100):
        writers.write_hdf5(tmp_path / f"{number}.h5", writers.plain_episode(2))
    monkeypatch.setattr(files.known, "capacity", 20_000)
    before = psutil.Process().num_fds()
    dataset = open_dataset(tmp_path)
    held = [dataset.loader.load(key) for key in dataset.episode_keys]
    assert sum(len(episode["action"]) for episode in held) == 200
    assert psutil.Process().num_fds() <= before + 40
    assert len(files.known._entries) < 20


def test_lru_evicts_the_least_recently_used():
    lru = Lru(10)
    for key in "abc":
        lru.put(key, key, 4)
        lru.get("a")
    assert lru.put("large", "large", 11) == "large"
    assert [lru.get(key) for key in ("a", "b", "c", "large")] == ["a", None, "c", None]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 2**40), {"chunks": (1, 8)}, "one row"),
        ((2**22, 1), {"chunks": (1, 1)}, "index of the chunks"),
        ((2**22, 1), {"chunks": (2**22, 1), "compression": "gzip"}, "one chunk"),
    ],
)
def test_hdf5_claims_are_checked_against_the_limit(tmp_path, monkeypatch, shape, options, message):
    monkeypatch.setenv("STREAMTRAIN_MAX_BYTES", "2MiB")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "f4", **options)
    with pytest.raises(StreamtrainError, match=rf"a\.h5.*{message}.*above the limit"):
        located(tmp_path / "a.h5").read(0, 1)


def test_npz_and_png_claims_are_checked_against_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_MAX_BYTES", "2MiB")
    writers.write_npz(tmp_path / "a.npz", {"x": np.zeros((1, 2**22), "u1")}, compressed=True)
    with pytest.raises(StreamtrainError, match=r"a\.npz: array 'x'.*above the limit"):
        read_members(File.at(tmp_path / "a.npz"))["x"].read()
    png = writers.encoded(np.zeros((4, 4, 3), "u1"), "png")
    (tmp_path / "0.png").write_bytes(png[:16] + struct.pack(">II", 9000, 9000) + png[24:])
    with pytest.raises(StreamtrainError, match=r"0\.png.*9000x9000.*above the limit"):
        PngFiles(lambda row: str(tmp_path / "0.png"), 1, (3,), np.dtype("u1"), decode_rgb)
