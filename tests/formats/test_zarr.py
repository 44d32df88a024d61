import pickle
import shutil
import zipfile
from contextlib import suppress

import imagecodecs
import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from streamtrain.errors import StreamtrainError, StreamtrainWarning
from streamtrain.formats import open_dataset
from streamtrain.formats.zarr import array
from streamtrain.formats.zarr.store import FolderStore
from tests.episodes import defaults_of
from tests.formats.reading import read_every_field
from tests.formats.video_writers import frame_of, numbers_in, write_video
from tests.formats.writers import LFS_POINTER
from tests.formats.zarr_writers import ACTION, BLOSC, ENDS, add, edit_header, write_buffer, zipped


def joined(dataset, name="action"):
    return np.concatenate([episode[name] for episode in dataset])


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("zarr_pusht_lowdim", ("state",)),
        ("zarr_zip_pusht", ("img", "keypoint", "state")),
        (
            "zarr_zip_umi_jpegxl",
            ("camera0_rgb", "robot0_eef_pos", "robot0_eef_rot_axis_angle", "robot0_gripper_width"),
        ),
    ],
)
def test_sample(samples, name, inputs):
    dataset = open_dataset(samples / name)
    assert defaults_of(dataset).inputs == inputs


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("part", ["", "é 1.zarr", "é 1.zarr/data/action", "é 1.zarr/meta"])
def test_found_from_above_and_from_inside(tmp_path, part, version):
    root = write_buffer(tmp_path / "é 1.zarr", version=version, **{"obs/joints": ACTION})
    (root / "data/.DS_Store").write_bytes(b"stray")
    dataset = open_dataset(tmp_path / part)
    assert dataset.episode_keys == ["0", "1", "2"] and list(dataset.spec) == ["action", "obs/joints", "state"]
    assert [len(episode["state"]) for episode in dataset] == [5, 3, 4]
    np.testing.assert_array_equal(joined(dataset), ACTION)


@pytest.mark.parametrize(
    ("name", "top", "method", "version"),
    [("a.zarr.zip", "", zipfile.ZIP_STORED, 2), ("A.ZIP", "dé/a.zarr/", zipfile.ZIP_DEFLATED, 2),
     ("a.zip", "", zipfile.ZIP_BZIP2, 3)],
)  # fmt: skip
def test_zips(tmp_path, name, top, method, version):
    path = zipped(write_buffer(tmp_path / "source", version=version), tmp_path / name, top, method)
    shutil.rmtree(tmp_path / "source")
    np.testing.assert_array_equal(joined(pickle.loads(pickle.dumps(open_dataset(tmp_path)))), ACTION)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StreamtrainError, match=f"{name} is truncated"):
        open_dataset(path, format="zarr")


def test_several_stores_and_a_zip_of_one_of_them(tmp_path):
    write_buffer(tmp_path / "val.zarr", ends=[12])
    zipped(write_buffer(tmp_path / "train.zarr"), tmp_path / "train.zarr.zip")
    with pytest.warns(StreamtrainWarning, match="also there unzipped: train.zarr.zip"):
        dataset = open_dataset(tmp_path)
    assert dataset.loader.list_splits() == {
        "train": [f"train.zarr/{n}" for n in range(3)],
        "val": ["val.zarr/0"],
    }
    assert len(dataset["val.zarr/0"]["action"]) == 12


def test_any_layout_reads_as_the_library_wrote_it(tmp_path_factory):
    compressors = [
        None,
        BLOSC,
        *(getattr(numcodecs, n)() for n in ("Zstd", "Zlib", "GZip", "BZ2", "LZMA", "LZ4")),
    ]

    @settings(derandomize=True, deadline=None, database=None, max_examples=60)
    @given(some.data())
    def check(data):
        def one_of(*values):
            return data.draw(some.sampled_from(values))

        shape = data.draw(some.lists(some.integers(1, 5), min_size=1, max_size=3))
        dtype = one_of("<f4", ">f8", "u1", ">i2", "?")
        values = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
        root = tmp_path_factory.mktemp("store")
        add(
            root,
            "x",
            values,
            [data.draw(some.integers(1, 6)) for _ in shape],
            compressors=one_of(*compressors),
            filters=one_of(None, [numcodecs.Delta(dtype)]) if dtype in ("<f4", "u1") else None,
            order=one_of("C", "F"),
            chunk_key_encoding={"name": "v2", "separator": one_of(".", "/")},
        )
        start = data.draw(some.integers(0, shape[0] - 1))
        stop = data.draw(some.integers(start + 1, shape[0]))
        np.testing.assert_array_equal(
            array.open_array(FolderStore(root), "x").read(start, stop), values[start:stop]
        )

    check()


def test_shards(tmp_path):
    add(write_buffer(tmp_path, version=3), "data/action", ACTION, (2, 2), version=3, shards=(8, 2))
    np.testing.assert_array_equal(joined(open_dataset(tmp_path)), ACTION)


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k", "png", "jpeg", "webp"])
def test_an_image_in_each_chunk(tmp_path, codec):
    add(write_buffer(tmp_path), "data/img", np.zeros((12, 32, 32, 3), np.uint8), (1, 32, 32, 3))
    edit_header(tmp_path, "data/img", compressor={"id": f"imagecodecs_{codec}", "level": 50})
    encode = getattr(imagecodecs, f"{codec}_encode")
    for n in range(12):
        (tmp_path / f"data/img/{n}.0.0.0").write_bytes(encode(frame_of(n)))
    assert numbers_in(joined(open_dataset(tmp_path), "img")) == list(range(12))
    (tmp_path / "data/img/0.0.0.0").write_bytes(encode(frame_of(0, side=64)))
    with pytest.raises(StreamtrainError, match=r"img/0\.0\.0\.0 is truncated or damaged"):
        open_dataset(tmp_path)[0]


@pytest.mark.parametrize("largest_in_memory", [2**20, 10])
def test_a_chunk_is_decoded_once_for_all_its_episodes(tmp_path, monkeypatch, largest_in_memory):
    add(write_buffer(tmp_path), "data/action", ACTION, (20, 2))
    dataset = open_dataset(tmp_path, ["action"])
    calls, decode = [], array.decode_v2
    monkeypatch.setattr(array, "_LARGEST_IN_MEMORY", largest_in_memory)
    monkeypatch.setattr(array, "decode_v2", lambda *args: calls.append(1) or decode(*args))
    np.testing.assert_array_equal(joined(dataset), ACTION)
    assert len(calls) == 1


def test_a_missing_chunk_is_not_zeros(tmp_path):
    (write_buffer(tmp_path) / "data/action/1.0").unlink()
    assert open_dataset(tmp_path)[0] and open_dataset(tmp_path, ["state"])[2]
    with pytest.raises(StreamtrainError, match=r"action/1\.0 is missing.*missing_chunks=fill"):
        open_dataset(tmp_path)[1]
    edit_header(tmp_path, "data/action", fill_value="NaN")
    assert np.isnan(open_dataset(tmp_path, missing_chunks="fill")[2]["action"]).all()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"compressor": {"id": "pickle"}}, "'pickle', which could run code"),
        ({"dtype": "|O", "filters": [{"id": "pickle"}]}, "'pickle', which could run code"),
        ({"chunks": [2**40, 2]}, "above the limit"),
        ({"chunks": [6, 2]}, "truncated or damaged"),
        ({"dimension_separator": "/../"}, "not a Zarr header"),
        ({"shape": [3 + 1, 2]}, "has 4 rows, but the episode ends at row 5"),
    ],
)
def test_a_header_is_not_trusted(tmp_path, entries, message):
    edit_header(write_buffer(tmp_path), "data/action", **entries)
    assert open_dataset(tmp_path, ["state"])[0]
    with pytest.raises(StreamtrainError, match=message):
        read_every_field(tmp_path)


def test_bad_files_are_named(tmp_path):
    chunk = write_buffer(tmp_path) / "data/action/0.0"
    for content, message in (
        (chunk.read_bytes()[:-9], "truncated"),
        (LFS_POINTER, "a Git LFS pointer"),
        (b"", "empty"),
    ):
        chunk.write_bytes(content)
        with pytest.raises(StreamtrainError, match=f"action/0.0 is {message}"):
            open_dataset(tmp_path)[0]
    (tmp_path / "data/action/.zarray").unlink()
    with pytest.raises(StreamtrainError, match=r"action/\.zarray is missing"):
        open_dataset(tmp_path, ["action"])[0]
    add(tmp_path, "meta/episode_ends", [5, 3, 4])
    with pytest.raises(StreamtrainError, match="cumulative"):
        open_dataset(tmp_path)


@pytest.mark.filterwarnings("ignore::streamtrain.errors.StreamtrainWarning")
@pytest.mark.parametrize(
    "target", ["a.zip", "a/data/action/.zarray", "a/data/action/0.0", "a/meta/episode_ends/0"]
)
def test_damage_gives_episodes_or_a_message(tmp_path, target):
    zipped(write_buffer(tmp_path / "a"), tmp_path / "a.zip", method=zipfile.ZIP_DEFLATED)
    whole, rng = np.fromfile(tmp_path / target, np.uint8), np.random.default_rng(0)
    for _ in range(200):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
        damaged.tofile(tmp_path / target)
        with suppress(StreamtrainError):
            loader = open_dataset(tmp_path / target.partition("/")[0], format="zarr").loader
            dict(loader.load("0"))


def test_ends_and_rows_that_disagree(tmp_path):
    assert len(joined(open_dataset(write_buffer(tmp_path / "interrupted", ends=[5, 8])))) == 8
    with pytest.warns(StreamtrainWarning, match="2 episode"):
        assert len(open_dataset(write_buffer(tmp_path / "short", ends=[*ENDS, 20, 30]))) == 3
    with pytest.raises(StreamtrainError, match="one too many for each episode"):
        open_dataset(write_buffer(tmp_path / "final", state=np.ones((15, 2))), ["state"])[0]


@pytest.mark.parametrize("text", [str, np.dtypes.StringDType()])
def test_text_and_per_episode_values_are_never_inputs(tmp_path, text):
    words = np.array(["push", "plus à gauche"] * 6, text)
    dataset = open_dataset(write_buffer(tmp_path, words=words, score=[7, 8, 9], n_contacts=ACTION, gain=0.5))
    assert dataset[1]["score"].tolist() == [8] * 3 and dataset[1]["gain"].tolist() == [0.5] * 3
    assert joined(dataset, "words").tolist() == words.tolist()
    assert defaults_of(dataset).inputs == ("state",)


def test_umi_names_the_flag_that_it_needs(tmp_path):
    shutil.rmtree(write_buffer(tmp_path, robot0_eef_pos=ACTION, robot0_demo_end_pose=ACTION) / "data/action")
    dataset = open_dataset(tmp_path)
    defaults = defaults_of(dataset)
    assert (defaults.inputs, defaults.outputs) == (("robot0_eef_pos", "state"), ())
    assert defaults.notes[0].endswith("--outputs robot0_eef_pos@1")


def test_videos_beside_the_store(tmp_path):
    write_buffer(tmp_path / "replay_buffer.zarr", ends=[5, 8, 28], timestamp=1.7e9 + np.arange(28) / 10)
    write_video(tmp_path / "videos/0/1.mp4", range(20), fps=30, g="12")
    write_video(tmp_path / "videos/0/3.MP4", range(50, 55))
    write_video(tmp_path / "videos/1/1.mp4", range(100, 105), fps=30)
    write_video(tmp_path / "videos/2/1.mp4", range(5), fps=30)
    assert numbers_in(open_dataset(tmp_path)[0]["camera_3"]) == [50, 51, 52, 53, 54]
    dataset = open_dataset(tmp_path / "replay_buffer.zarr", ["camera_1"])
    assert [numbers_in(dataset[n]["camera_1"]) for n in (0, 1)] == [[0, 3, 6, 9, 12], [100, 103, 104]]
    with pytest.raises(StreamtrainError, match="ends 18 steps before"):
        dataset[2]
    with pytest.raises(StreamtrainError, match=r"1/3\.mp4 is missing"):
        open_dataset(tmp_path)[1]


@pytest.mark.parametrize("top", ["", "pour/"])
def test_videos_inside_a_zip_are_not_dropped_silently(tmp_path, top):
    write_buffer(tmp_path / "pour/replay_buffer.zarr")
    write_video(tmp_path / "pour/videos/0/1.mp4", range(5))
    with pytest.warns(UserWarning, match=r"1 video\(s\) in .*pour\.zip are not read\. Unzip"):
        assert list(open_dataset(zipped(tmp_path / "pour", tmp_path / "pour.zip", top)).spec) == [
            "action",
            "state",
        ]
