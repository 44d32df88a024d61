import contextlib
import json
import zlib

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtrain as st
from streamtrain.errors import StreamtrainWarning
from streamtrain.formats.filetypes.tfrecord import Example, Kind, Record, Span, masked_crc32c
from streamtrain.storage.files import File
from tests.episodes import defaults_of
from tests.formats.rlds_writers import example, flags, group, image, sequence, tensor, write_rlds
from tests.formats.writers import LFS_POINTER, encoded

STEPS = {"action": tensor("float32", 2), "observation": group({"state": tensor("float32", 3)})}


def episode(mark, length=4):
    state = np.full((length, 3), mark, np.float32)
    return {**flags(length), "steps/action": state[:, :2] + 0.5, "steps/observation/state": state}


def marks(dataset):
    return [int(each["observation/state"][0, 0]) for each in dataset]


@pytest.fixture
def folder(tmp_path):
    splits = {
        "val": [[episode(9)]],
        "train": [[episode(0), episode(1)], [episode(2)], [episode(3), episode(4)]],
    }
    return write_rlds(tmp_path / "dé mo" / "1.0.0", STEPS, splits)


def test_keys_splits_and_defaults(folder, tmp_path):
    for path in (tmp_path, folder, folder / "features.json", folder / "dataset_info.json"):
        dataset = st.open_dataset(path)
        assert dataset.episode_keys == ["0", "1", "2", "3", "4", "val/0"]
    assert marks(cloudpickle.loads(cloudpickle.dumps(dataset))) == [0, 1, 2, 3, 4, 9]
    assert marks(dataset.splits["val"]) == [9]
    defaults = defaults_of(dataset)
    assert (defaults.inputs, defaults.outputs, defaults.no_loss) == (
        ("observation/state",),
        ("action",),
        "is_last",
    )
    assert st.open_dataset(folder / "demo-train.tfrecord-00002-of-00003").episode_keys == ["3", "4"]


def test_a_whole_download_is_opened_without_reading_a_shard(folder, monkeypatch):
    monkeypatch.delattr(File, "read_into")
    assert len(st.open_dataset(folder)) == 6


def test_a_partial_download_keeps_its_keys(folder):
    (folder / "demo-train.tfrecord-00000-of-00003").unlink()
    with pytest.warns(StreamtrainWarning, match="2 of the 6 episodes") as caught:
        dataset = st.open_dataset(folder)
    assert len(caught) == 1
    assert dataset.episode_keys == ["2", "3", "4", "val/0"]
    assert marks(dataset) == [2, 3, 4, 9]


def test_shards_are_counted_without_dataset_info(folder):
    (folder / "dataset_info.json").unlink()
    assert marks(st.open_dataset(folder)) == [0, 1, 2, 3, 4, 9]
    (folder / "features.json").unlink()
    with pytest.raises(st.StreamtrainError, match=r"found no features\.json"):
        st.open_dataset(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: zlib.compress(data), "not an uncompressed TFRecord"),
    ],
)
def test_a_bad_shard_is_named_and_blocks_no_other(folder, damage, message):
    shard = folder / "demo-train.tfrecord-00001-of-00003"
    shard.write_bytes(damage(shard.read_bytes()))
    dataset = st.open_dataset(folder)
    with pytest.raises(st.StreamtrainError, match=f"00001-of-00003 is .*{message}"):
        dataset["2"]
    assert marks(dataset.select([3])) == [3]


def test_several_datasets_and_versions(folder, tmp_path):
    write_rlds(folder.with_name("0.9.0"), STEPS, {"train": [[episode(7)]]})
    write_rlds(tmp_path / "more" / "1.0.0", STEPS, {"train": [[episode(8)]]})
    with pytest.warns(StreamtrainWarning, match="newer version"):
        dataset = st.open_dataset(tmp_path)
    assert marks(dataset.splits["train"]) == [0, 1, 2, 3, 4, 8]
    assert dataset.episode_keys[-1] == "more/1.0.0/0"
    write_rlds(tmp_path / "more" / "1.0.0", {"action": tensor("int32")}, {"train": [[episode(8)]]})
    with pytest.warns(StreamtrainWarning), pytest.raises(st.StreamtrainError, match="different features"):
        st.open_dataset(tmp_path)


def test_other_containers(tmp_path):
    write_rlds(tmp_path, STEPS, {"train": [[episode(0), episode(1)]]})
    (tmp_path / "demo-train.tfrecord-00000-of-00001").unlink()
    shard = tmp_path / "demo-train.parquet-00000-of-00001"
    pq.write_table(pa.table({"data": [example(episode(5)), example(episode(6))]}), shard)
    assert marks(st.open_dataset(tmp_path)) == [5, 6]
    shard.rename(tmp_path / "demo-train.array_record-00000-of-00001")
    with pytest.raises(st.StreamtrainError, match="stored as array_record"):
        st.open_dataset(tmp_path)


def test_the_first_generation_of_features_json(folder):
    def old(name, content):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}

    steps = old("FeaturesDict", {"action": old("Tensor", {"shape": [None], "dtype": "float32"})})
    steps["content"]["is_first"] = old("Tensor", json.dumps({"shape": {}, "dtype": "bool"})) | {
        "proto_cls": "T"
    }
    features = old("FeaturesDict", {"steps": old("Dataset", {"feature": steps, "length": None})})
    (folder / "features.json").write_text(json.dumps(features))
    assert st.open_dataset(folder)[1]["action"].tolist() == [[1.5, 1.5]] * 4


def every_kind():
    """Declared features, stored lists, and the arrays that they stand for."""
    rng = np.random.default_rng(0)
    rgba = rng.integers(0, 256, (3, 4, 5, 4), np.uint8)
    depth, exact = rng.random((3, 4, 5, 1), np.float32), rng.random((3, 2, 2))
    deep, signed = rng.integers(0, 2**16, (3, 4, 5, 1), np.uint16), rng.integers(-999, 999, (3, 2), np.int32)
    flat = np.full((3, 8, 8, 3), 128, np.uint8)
    raw = [row.tobytes() for row in exact]
    kinds = {
        "rgb": (image("uint8", -1, -1, 3), [encoded(row[..., :3]) for row in rgba], rgba[..., :3]),
        "rgba": (image("uint8", 4, 5, 4), [encoded(row) for row in rgba], rgba),
        "grey": (image("uint8", 4, 5, 1), [encoded(row[..., 0]) for row in rgba], rgba[..., :1]),
        "deep": (image("uint16", 4, 5, 1), [encoded(row[..., 0]) for row in deep], deep),
        "depth": (image("float32", 4, 5, 1), [encoded(row.view(np.uint8)) for row in depth], depth),
        "jpeg": (image("uint8", 8, 8, 3), [encoded(row[..., 0], "jpeg") for row in flat], flat),
        "zlib": (tensor("float64", -1, 2, encoding="zlib"), [*map(zlib.compress, raw)], exact),
        "bytes": (tensor("float64", 2, 2, encoding="bytes"), raw, exact),
        "rounded": (tensor("float64", 2, 2), exact, exact.astype(np.float32).astype(np.float64)),
        "signed": (tensor("int32", 2), signed, signed),
        "unsized": (tensor("uint8", 4, -1, 4), rgba, rgba),
        "text": ({"text": {}}, ["é".encode(), b"", b"go"], np.array(["é", "", "go"])),
    }
    declared = {name: kind[0] for name, kind in kinds.items()}
    stored = {f"steps/{name}": kind[1] for name, kind in kinds.items()} | flags(3)
    expected = {name: kind[2] for name, kind in kinds.items()} | {"free": exact, "nested": signed}
    declared |= {"free": tensor("float64", -1, -1, encoding="bytes"), "nested": sequence(tensor("int32"))}
    stored |= {"steps/free/value": raw, "steps/free/shape": np.full((3, 2), 2)}
    stored |= {"steps/nested/ragged_flat_values": signed, "steps/nested/ragged_row_lengths_0": np.full(3, 2)}
    return declared, stored, expected


def test_every_kind_of_feature(tmp_path):
    declared, stored, expected = every_kind()
    loader = st.open_dataset(write_rlds(tmp_path, declared, {"train": [[stored]]})).loader
    for name, values in expected.items():
        np.testing.assert_array_equal(loader.load("0")[name], values, name, strict=True)
        np.testing.assert_array_equal(loader.load("0").entries[name].read(1, 3), values[1:], name)


def test_a_window_reads_and_decodes_only_its_own_frames(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (20, 128, 128, 3), np.uint8)
    stored = {**flags(20), "steps/image": [b"x" * 50_000] + [encoded(frame) for frame in frames[1:]]}
    write_rlds(tmp_path, {"image": image("uint8", 128, 128, 3)}, {"train": [[stored]]})
    st.open_dataset(tmp_path).loader.load("0")  # verifies the record's checksum, once
    sizes, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *args: (sizes.append(args[1].nbytes), read_into(*args)))
    column = st.open_dataset(tmp_path).loader.load("0").entries["image"]
    assert (column.read(7, 9) == frames[7:9]).all()
    assert 0 < sum(sizes) < frames.nbytes / 4
    with pytest.raises(st.StreamtrainError, match="step 0 cannot be decoded"):
        column.read()


def test_claimed_sizes_are_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_MAX_BYTES", "2MiB")
    declared = {"open": tensor("uint8", -1, encoding="zlib"), "small": tensor("uint8", 4, encoding="zlib")}
    declared["huge"] = image("uint8", 10**6, 10**6, 3)
    stored = flags(1) | {f"steps/{name}": [zlib.compress(bytes(2**23))] for name in declared}
    loaded = st.open_dataset(write_rlds(tmp_path, declared, {"train": [[stored]]})).loader.load("0")
    for name, message in {"open": "above the limit", "huge": "above the limit", "small": "4 bytes"}.items():
        with pytest.raises(st.StreamtrainError, match=message):
            loaded[name]


def test_defaults_and_episode_metadata(tmp_path):
    names = ("state", "timestamp", "episode_success", "vector_to_go", "last_action", "image_1")
    declared = {"observation": group(dict.fromkeys(names, tensor("float32"))), "reward": tensor("float32")}
    declared["action"] = group({"gripper": tensor("int32"), "mode": tensor("int32")})
    stored = (
        flags(2) | {f"steps/observation/{name}": np.ones(2) for name in names} | {"steps/reward": np.ones(2)}
    )
    stored |= {"steps/action/gripper": np.array([1, -1]), "steps/action/mode": np.array([0, 2])}
    stored |= {"episode_metadata/has_image_1": np.array([0]), "episode_metadata/path": [b"a.npy"]}
    whole = {"episode_metadata": group({"has_image_1": tensor("bool"), "path": {"text": {}}})}
    dataset = st.open_dataset(write_rlds(tmp_path, declared, {"train": [[stored]]}, whole), metadata="true")
    assert dataset[0]["episode_metadata/path"].tolist() == ["a.npy"] * 2
    defaults = defaults_of(dataset)
    assert defaults.inputs == ("observation/state",)
    assert defaults.outputs == ("action/gripper:mse", "action/mode")


def test_the_checksum_is_crc32c():
    crc = 0xE3069283  # the standard check value
    assert masked_crc32c(b"123456789") == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def opened(content):
    return Example(
        Record(File("memory", len(content), hash(content), (0, 0)), 0, Span(0, len(content)), content)
    )


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    some.lists(some.integers(-(2**63), 2**63 - 1)),
    some.lists(some.floats(width=32, allow_nan=False)),
    some.lists(some.binary(max_size=300)),
    some.booleans(),
)
def test_lists_survive_the_wire_format(integers, floats, strings, packed):
    lists = {"i": np.array(integers, np.int64), "f": np.array(floats, np.float32), "é/b": strings}
    parsed = opened(example(lists, packed))
    for name, kind, values in zip(
        lists, (Kind.INTEGERS, Kind.FLOATS, Kind.BYTES), (integers, floats, strings), strict=True
    ):
        assert parsed.values(name, kind).read().tolist() == values
        assert parsed.values(name, kind).read(len(values) // 2).tolist() == values[len(values) // 2 :]


def test_windows_of_a_long_list_of_integers():
    rng = np.random.default_rng(0)
    values = rng.integers(-5, 40_000, 100_000)
    column = opened(example({"i": values})).values("i", Kind.INTEGERS)
    for start, stop in np.sort(rng.integers(0, len(values) + 1, (20, 2))).tolist():
        assert (column.read(start, stop) == values[start:stop]).all()


@pytest.mark.filterwarnings("ignore::streamtrain.errors.StreamtrainWarning")
@pytest.mark.parametrize("name", ["demo-train.tfrecord-00000-of-00001", "features.json", "dataset_info.json"])
def test_damage_gives_values_or_a_message(tmp_path, name):
    declared, stored, _ = every_kind()
    rng = np.random.default_rng(1)
    for attempt in range(80):
        path = write_rlds(tmp_path / str(attempt), declared, {"train": [[stored]]}) / name
        data = np.frombuffer(path.read_bytes(), np.uint8).copy()
        if name.endswith("json"):
            data[rng.choice(np.flatnonzero(data > ord("-")))] = rng.choice(list(b"0179x"))
        else:
            data[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        path.write_bytes(data.tobytes())
        with contextlib.suppress(st.StreamtrainError):
            loader = st.open_dataset(path.parent).loader
            loaded = loader.load(loader.list_episodes()[0])
            for field in loaded:
                with contextlib.suppress(st.StreamtrainError):
                    loaded[field]
