"""A flipped bit in data that has a checksum is never returned as a value."""

import zipfile

import h5py
import numcodecs
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

import streamtrain as st
from streamtrain.storage import checksums
from streamtrain.storage.files import File, known
from tests.episodes import collect
from tests.formats import rlds_writers, writers
from tests.formats.lerobot_writers import write_lerobot
from tests.formats.zarr_writers import add, write_buffer, zipped

pytestmark = pytest.mark.filterwarnings("ignore::streamtrain.errors.StreamtrainWarning")

EPISODE = writers.plain_episode(3000)


def flip(path, bit):
    with open(path, "r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


def whole(path):
    return path, range(path.stat().st_size)


def npz(folder, compressed=False):
    writers.write_npz(folder / "episode_0.npz", EPISODE, compressed)
    return whole(folder / "episode_0.npz")


def calvin(folder):
    writers.write_calvin(folder, [(3, 5)])
    return whole(folder / "episode_0000004.npz")


def tfrecord(folder):
    stored = rlds_writers.flags(3000) | {"steps/action": EPISODE["observation"]}
    rlds_writers.write_rlds(folder, {"action": rlds_writers.tensor("float32", 3)}, {"train": [[stored]]})
    return whole(next(folder.glob("*.tfrecord*")))


def hdf5(folder, **options):
    writers.write_hdf5(path := folder / "episode_0.hdf5", EPISODE, chunks=True, **options)
    with h5py.File(path) as file:
        chunk = file["action"].id.get_chunk_info(0)
    return path, range(chunk.byte_offset, chunk.byte_offset + chunk.size)


def parquet(folder):
    path = next(write_lerobot(folder, lengths=(3000,)).rglob("episode_*.parquet"))
    pq.write_table(pq.read_table(path), path, write_page_checksum=True)
    chunk = pq.read_metadata(path).row_group(0).column(1)
    return path, range(
        chunk.dictionary_page_offset, chunk.dictionary_page_offset + chunk.total_compressed_size
    )


def png(folder):
    writers.write_rlbench(folder, {0: 4}, cameras=("front",))
    return whole(next(folder.rglob("front_rgb/1.png")))


def zarr_chunk(folder, version, codec):
    root = write_buffer(folder / "a.zarr", [3000], version, **EPISODE, state=EPISODE["action"])
    add(root, "data/action", EPISODE["action"], (3000, 2), version, compressors=codec)
    return whole(root / ("data/action/0.0" if version == 2 else "data/action/c/0/0"))


def zarr_zip(folder):
    chunk, _ = zarr_chunk(folder / ".hidden", 2, None)
    path = zipped(folder / ".hidden/a.zarr", folder / "a.zarr.zip")
    start = path.read_bytes().index(chunk.read_bytes())
    return path, range(start, start + chunk.stat().st_size)


DAMAGEABLE = {
    "npz": npz,
    "compressed npz": lambda folder: npz(folder, True),
    "calvin": calvin,
    "tfrecord": tfrecord,
    "hdf5 fletcher32": lambda folder: hdf5(folder, fletcher32=True),
    "hdf5 gzip": lambda folder: hdf5(folder, compression="gzip"),
    "parquet": parquet,
    "png": png,
    "zarr 2 gzip": lambda folder: zarr_chunk(folder, 2, numcodecs.GZip()),
    "zarr 2 zlib": lambda folder: zarr_chunk(folder, 2, numcodecs.Zlib()),
    "zarr 2 zstd": lambda folder: zarr_chunk(folder, 2, numcodecs.Zstd(checksum=True)),
    "zarr 3 crc32c": lambda folder: zarr_chunk(folder, 3, zarr.codecs.Crc32cCodec()),
    "zarr 3 gzip": lambda folder: zarr_chunk(folder, 3, zarr.codecs.GzipCodec()),
    "zarr zip": zarr_zip,
}


def count_caught(folder, name, flips):
    """How many random flips give an error. Every other one must leave all the values as they were."""
    path, places = DAMAGEABLE[name](folder)
    dataset = st.open_dataset(folder)
    expected, caught = dataset[0], 0
    for bit in np.random.default_rng(0).integers(8 * places.start, 8 * places.stop, flips).tolist():
        flip(path, bit)
        try:
            found = st.open_dataset(folder, expected, format=dataset.loader.format_name)[0]
        except st.StreamtrainError:
            caught += 1
        else:
            writers.assert_same(found, expected)
        flip(path, bit)
    return caught


@pytest.mark.parametrize("name", DAMAGEABLE)
def test_a_flipped_bit_is_caught_or_changes_nothing(tmp_path, name):
    assert count_caught(tmp_path, name, 10) >= 5


@pytest.mark.parametrize("name", ["npz", "compressed npz", "tfrecord"])
def test_the_first_window_is_not_returned_if_a_later_one_is_damaged(tmp_path, name):
    path, places = DAMAGEABLE[name](tmp_path)
    if name != "tfrecord":
        with zipfile.ZipFile(path) as archive:
            places = range(archive.getinfo("reward.npy").header_offset)
    flip(path, 8 * (places.stop - 100) + 1)
    with pytest.raises(st.StreamtrainError, match=rf"{path.name}.*damaged"):
        dataset = st.open_dataset(tmp_path, ["action"])
        next(st.EpisodeStream(dataset, 1, window=2, shuffle=False, workers=0))


@pytest.mark.parametrize("name", ["npz", "tfrecord"])
def test_a_version_of_a_large_file_is_verified_once_for_all_runs(tmp_path, monkeypatch, name):
    monkeypatch.setattr(checksums, "_LEAST_SHARED_BYTES", 0)
    path, _ = DAMAGEABLE[name](tmp_path)
    fields = ["observation" if name == "npz" else "action"]
    collect(st.open_dataset(tmp_path, fields), window=1000, workers=0)
    verified, blocks = [], File.blocks
    monkeypatch.setattr(File, "blocks", lambda *arguments: verified.append(1) or blocks(*arguments))
    known.clear()
    collect(st.open_dataset(tmp_path, fields), window=1000, workers=0)
    assert not verified
    path.write_bytes(path.read_bytes())
    collect(st.open_dataset(tmp_path, fields), window=1000, workers=0)
    assert len(verified) == 1


def test_checksums_are_verified_without_a_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_LEAST_SHARED_BYTES", 0)
    path, _ = tfrecord(tmp_path)
    monkeypatch.setenv("STREAMTRAIN_CACHE_HOME", str(path / "cannot be made"))
    np.testing.assert_array_equal(st.open_dataset(tmp_path)[0]["action"], EPISODE["observation"])
    flip(path, 8 * 20_000)
    with pytest.raises(st.StreamtrainError, match="fail their checksum"):
        st.open_dataset(tmp_path)[0]


def test_a_damaged_default_input_is_not_left_out(tmp_path):
    small = writers.plain_episode() | {"observation/goal": np.ones((6, 1))}
    writers.write_npz(path := tmp_path / "data/episode_0.npz", small)
    flip(path, 8 * path.read_bytes().index(small["observation"].tobytes()))
    with pytest.raises(st.StreamtrainError, match="'observation' is truncated or damaged"):
        st.Trainer(path.parent, run_dir=tmp_path / "run", workers=0).fit()
