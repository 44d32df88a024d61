"""Small files that claim far more than they hold are rejected at once, with the limit in the message."""

import functools
import zipfile

import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pytest
import zarr

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.settings.config_file import read_config
from tests.formats import writers
from tests.formats.lerobot_writers import write_lerobot, write_table
from tests.formats.zarr_writers import add, edit_header, write_buffer

EPISODE = writers.plain_episode()


def nested(wrap, levels, innermost=1.0):
    return functools.reduce(lambda inner, _: wrap(inner), range(levels), innermost)


def hdf5_groups(folder, levels, names, top="/"):
    path = folder / "episode_0.hdf5"
    writers.write_hdf5(path, EPISODE) if top == "/" else writers.write_robomimic(path, {0: 5})
    with h5py.File(path, "a") as file:
        group = file[top]
        for _ in range(levels):
            inner = group.create_group(names[0])
            for name in names[1:]:
                group[name] = inner
            group = inner


def hdf5_unwritten(folder, *shape, prefix=""):
    with h5py.File(folder / "episode_0.hdf5", "w") as file:
        for name in ("observation", "actions"):
            file.create_dataset(prefix + name, shape, "f4", chunks=(1000, *(1 for _ in shape[1:])))


def npz_headers(folder, *shape):
    with zipfile.ZipFile(folder / "episode_0.npz", "w") as archive:
        for name in ("observation", "action"):
            with archive.open(f"{name}.npy", "w") as member:
                header = {"descr": "<f8", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)


def pickled(folder, extra):
    writers.write_pickle(folder / "a.pkl", [EPISODE | {"extra": extra}])


def zarr_claim(folder, shape):
    root = write_buffer(folder / "a.zarr", [shape[0]])
    for name in ("action", "state"):
        edit_header(root, f"data/{name}", shape=shape)


def zarr_groups(folder, levels, links):
    group = write_buffer(folder / "a.zarr") / "data"
    for _ in range(levels):
        (group / "a").mkdir()
        for name in links:
            (group / name).symlink_to("a")
        group /= "a"


def zarr_episodes(folder):
    root = write_buffer(folder / "a.zarr")
    add(root, "meta/episode_ends", np.full(500_000, 12), (500_000,))


def parquet_rows(folder, name):
    path = next(write_lerobot(folder, "v3.0", lengths=(5,)).glob(f"{name}/chunk-000/*"))
    write_table(path, pa.table(dict.fromkeys(["episode_index", "action"], pa.nulls(6_000_000, pa.int8()))))


def flat_episodes(folder):
    ones = np.ones(400_000, bool)
    writers.write_npz(folder / "all.npz", dict.fromkeys(["observations", "actions", "terminals"], ones), True)


def csv_cells(folder):
    header = ",".join(["action", *(f"note {number}x" for number in range(3000))])
    (folder / "0.csv").write_text(header + "\n" + "1\n" * 9000)


PAST_LIMITS = {
    "hdf5 shared groups": lambda folder: hdf5_groups(folder, 30, "ab"),
    "hdf5 deep groups": lambda folder: hdf5_groups(folder, 100, "a"),
    "robomimic shared groups": lambda folder: hdf5_groups(folder, 30, "ab", "data/demo_0/obs"),
    "hdf5 rows": lambda folder: hdf5_unwritten(folder, 50_000_000),
    "hdf5 bytes": lambda folder: hdf5_unwritten(folder, 1000, 1000, 1000),
    "robomimic rows": lambda folder: hdf5_unwritten(folder, 50_000_000, 2, prefix="data/demo_0/"),
    "npz rows of no width": lambda folder: npz_headers(folder, 90_000_000, 0),
    "npz wide rows of no depth": lambda folder: npz_headers(folder, 5, 10**11, 0),
    "pickle shared dicts": lambda folder: pickled(folder, nested(lambda it: {"a": it, "b": it}, 30)),
    "pickle fewer shared dicts": lambda folder: pickled(folder, nested(lambda it: {"a": it, "b": it}, 17)),
    "pickle shared lists": lambda folder: pickled(folder, nested(lambda it: [it] * 10, 9)),
    "pickle shared arrays": lambda folder: pickled(folder, [[np.ones(4000)] * 200] * 200),
    "pickle rows of no width": lambda folder: pickled(folder, np.empty((10**11, 0))),
    "zarr rows of no width": lambda folder: zarr_claim(folder, [90_000_000, 0]),
    "zarr shared groups": lambda folder: zarr_groups(folder, 30, "b"),
    "zarr episodes": zarr_episodes,
    "parquet rows": lambda folder: parquet_rows(folder, "data"),
    "lerobot episodes": lambda folder: parquet_rows(folder, "meta/episodes"),
    "flat episodes": flat_episodes,
    "csv cells": csv_cells,
    "csv wide text": lambda folder: (folder / "0.csv").write_text(
        f"action,note\n1,{'x' * 20_000}\n" + "1,a\n" * 7000
    ),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", PAST_LIMITS)
def test_inspect_and_fit_name_the_limit(tmp_path, capsys, name):
    (folder := tmp_path / "data").mkdir()
    PAST_LIMITS[name](folder)
    for command in (["inspect"], ["fit", "--run-dir", str(tmp_path / "run")]):
        assert main([*command, "--episodes-dir", str(folder), "--workers", "0"]) == 2
        assert "the limit of" in "".join(capsys.readouterr())


def test_a_config_file_of_nested_aliases_names_the_limit(tmp_path):
    text = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(st.StreamtrainError, match="the limit of"):
        read_config(tmp_path / "config.yaml")


def test_a_raised_limit_admits_a_file_that_is_mostly_unwritten(tmp_path, monkeypatch):
    hdf5_unwritten(tmp_path, 6_000_000)
    with pytest.raises(st.StreamtrainError, match="STREAMTRAIN_MAX_BYTES"):
        st.open_dataset(tmp_path, ["actions"])
    monkeypatch.setenv("STREAMTRAIN_MAX_BYTES", "9G")
    (tmp_path / "episode_0.hdf5").touch()
    assert len(st.open_dataset(tmp_path, ["actions"])[0]["actions"]) == 6_000_000


def test_ordinary_sharing_is_read(tmp_path):
    (tmp_path / "config.yaml").write_text("inputs: &fields [a, b]\ngoal: *fields")
    assert read_config(tmp_path / "config.yaml") == {"inputs": ["a", "b"], "goal": ["a", "b"]}
    info = {f"setting {number}": number for number in range(100)}
    steps = [{"obs": EPISODE["observation"][0], "action": 1.0, "info": info} for _ in range(3000)]
    writers.write_pickle(tmp_path / "pickles/a.pkl", [steps, steps])
    assert [len(episode["action"]) for episode in st.open_dataset(tmp_path / "pickles")] == [3000, 3000]
    hdf5_groups(tmp_path / "hdf5", 3, "ab")
    writers.assert_same(st.open_dataset(tmp_path / "hdf5")[0], EPISODE)


def test_a_long_constant_field_passes_beside_real_data(tmp_path):
    rows = 1_500_000
    arrays = {"action": np.random.default_rng(0).random(rows, np.float32), "flag": np.zeros(rows, bool)}
    writers.write_hdf5(tmp_path / "hdf5/0.h5", arrays, compression="gzip")
    add(tmp_path / "zarr", "meta/episode_ends", [rows])
    for name, values in arrays.items():
        add(tmp_path / "zarr", f"data/{name}", values, (rows,))
    for name in ("hdf5", "zarr"):
        writers.assert_same(st.open_dataset(tmp_path / name)[0], arrays)


def test_a_zarr_3_chunk_is_not_unpacked_past_its_size(tmp_path):
    root = write_buffer(tmp_path / "a.zarr", version=3)
    add(root, "data/action", np.ones((12, 2)), version=3, compressors=zarr.codecs.ZstdCodec())
    (root / "data/action/c/0/0").write_bytes(numcodecs.Zstd().encode(bytes(2**24)))
    with pytest.raises(st.StreamtrainError, match=r"c/0/0 is truncated or damaged.*too small"):
        st.open_dataset(root)[0]
