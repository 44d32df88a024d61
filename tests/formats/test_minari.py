import json
import shutil

import cloudpickle
import h5py
import numpy as np
import pytest

import streamtrain as st
from streamtrain.data.fields import Output
from streamtrain.errors import StreamtrainWarning
from tests.episodes import defaults_of
from tests.formats.minari_writers import DISCRETE, box, episode, numbered, to_hdf5, write_minari
from tests.formats.writers import LFS_POINTER, encoded

STORAGES = ["hdf5", "old hdf5", "arrow", "parquet"]


@pytest.mark.parametrize("storage", STORAGES)
def test_order_rows_and_paths(tmp_path, storage):
    root = write_minari(tmp_path / "näme space" / "a-v0", storage, numbered(11), box(2, 3))
    for path in (tmp_path, root, root / "data", *(file for file in root.glob("data/*.*"))):
        dataset = st.open_dataset(path)
        assert dataset.episode_keys == [str(number) for number in range(11)]
    last = cloudpickle.loads(cloudpickle.dumps(dataset))[10]
    np.testing.assert_array_equal(last["observations"], np.full((3, 2, 3), 10, np.float32), strict=True)
    assert last["rewards"].dtype == np.float64
    assert last["actions"].tolist() == [1, 2, 3]
    assert last["terminations"].tolist() == [False, False, True]


@pytest.mark.parametrize("storage", STORAGES)
def test_nested_spaces_images_text_and_infos(tmp_path, storage):
    plain = np.full((4, 32, 32, 3), (200, 30, 30), np.uint8)
    noisy = np.random.default_rng(0).integers(0, 256, (4, 32, 32), np.uint8)
    observations = {
        "pair": (np.arange(4), np.eye(4)),
        "alike": [encoded(frame, "jpeg") for frame in plain],
        "grey": [encoded(frame // (row * 50 + 1), "jpeg") for row, frame in enumerate(noisy)],
        "raw": plain,
        "ram": np.tile(np.array([255, 216, 255, 0], np.uint8), (4, 32)),  # starts as a JPEG does
        "mission": ["go", "gö on", "go", "stop"],
    }
    spaces = {"pair": {"type": "Tuple", "subspaces": [DISCRETE, box(4)]}, "mission": {"type": "Text"}}
    spaces |= {name: box(32, 32, 3, dtype="uint8") for name in ("alike", "raw")}
    spaces |= {"grey": box(32, 32, dtype="uint8"), "ram": box(128, dtype="uint8")}
    stored = episode(observations, infos={"success": np.arange(4) > 2, "sometimes": [1, 2]})
    dataset = st.open_dataset(
        write_minari(tmp_path, storage, [stored], {"type": "Dict", "subspaces": spaces})
    )
    found = {name.removeprefix("observations/"): values for name, values in dataset[0].items()}
    assert found["pair/0"].tolist() == [0, 1, 2]
    assert found["mission"].tolist() == ["go", "gö on", "go"]
    assert found["grey"].shape == (3, 32, 32) and found["ram"].shape == (3, 128)
    np.testing.assert_allclose(found["alike"], plain[:3], atol=3)
    np.testing.assert_array_equal(found["raw"], plain[:3])
    assert "infos/success" in found and "infos/sometimes" not in found
    inputs = defaults_of(dataset).inputs
    assert {name.removeprefix("observations/") for name in inputs} == {
        "pair/0",
        "pair/1",
        "alike",
        "grey",
        "raw",
        "ram",
    }


@pytest.mark.parametrize("storage", ["old hdf5", "arrow"])
@pytest.mark.parametrize(
    ("space", "actions", "head"),
    [
        (DISCRETE, np.ones(3, int), "categorical"),
        (DISCRETE, np.ones((3, 1)), "categorical"),
        (DISCRETE | {"start": -1}, np.array([-1, 0, 1]), "mse"),
        ({"type": "MultiDiscrete", "nvec": [3, 4]}, np.ones((3, 2), int), "categorical"),
        ({"type": "MultiBinary", "n": 2}, np.ones((3, 2), np.int8), "binary"),
        (box(1, dtype="int64"), np.ones((3, 1), int), "mse"),
    ],
)
def test_the_action_space_decides_the_head(tmp_path, storage, space, actions, head):
    dataset = st.open_dataset(
        write_minari(tmp_path, storage, [episode(np.ones(4), actions=actions)], box(), space)
    )
    (output,) = defaults_of(dataset).outputs
    assert Output.parse(output, dataset.spec).head == head


@pytest.mark.parametrize("storage", STORAGES)
def test_missing_episodes_give_one_warning(tmp_path, storage):
    write_minari(tmp_path, storage, numbered(2), box(2, 3), declared=5)
    with pytest.warns(StreamtrainWarning, match="3 of the 5 episodes") as caught:
        assert len(st.open_dataset(tmp_path)) == 2
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_bad_episode_files_are_named(tmp_path, storage):
    write_minari(tmp_path, storage, numbered(3), box(2, 3))
    cut, pointer, sound = (tmp_path / f"data/{number}/part-0.{storage}" for number in range(3))
    cut.write_bytes(cut.read_bytes()[:-20])
    pointer.write_bytes(LFS_POINTER)
    for key, message in (("0", "truncated"), ("1", "a Git LFS pointer")):
        with pytest.raises(st.StreamtrainError, match=f"part-0.{storage} is {message}"):
            st.open_dataset(tmp_path)[key]
    assert st.open_dataset(sound).episode_keys == st.open_dataset(sound.parent).episode_keys == ["2"]


def test_several_datasets(tmp_path):
    write_minari(tmp_path / "expert-v0", "hdf5", numbered(2), box(2, 3))
    write_minari(tmp_path / "human-v0", "arrow", numbered(1), box(2, 3))
    assert st.open_dataset(tmp_path).episode_keys == ["expert-v0/0", "expert-v0/1", "human-v0/0"]
    write_minari(tmp_path / "other-v0", "arrow", numbered(1), box(6))
    with pytest.raises(st.StreamtrainError, match="different spaces"):
        st.open_dataset(tmp_path)


def test_episodes_behind_external_links_and_a_renamed_file(tmp_path):
    main = write_minari(tmp_path, "old hdf5", numbered(1), box(2, 3)) / "data/main_data.hdf5"
    with h5py.File(main.with_name("additional_data_0.hdf5"), "w") as more, h5py.File(main, "a") as file:
        to_hdf5(more, {"episode_0": numbered(8)[7]})
        file["episode_1"] = h5py.ExternalLink("additional_data_0.hdf5", "/episode_0")
    for path in (tmp_path, shutil.copy(main, main.with_name("door.H5"))):
        assert [each["observations"].max() for each in st.open_dataset(path)] == [0, 7]


@pytest.mark.parametrize("space", ["{", '{"type": "Box"}', '{"type": "Dict", "subspaces": 3}', "[1]"])
def test_a_damaged_space_is_named(tmp_path, space):
    write_minari(tmp_path, "arrow", numbered(1), box(2, 3))
    (tmp_path / "data/metadata.json").write_text(json.dumps({"action_space": space}))
    with pytest.raises(st.StreamtrainError, match="cannot read the action_space"):
        st.open_dataset(tmp_path)


def test_folders_name_the_splits(tmp_path):
    for name, count in (("train", 2), ("val", 1)):
        write_minari(tmp_path / name, "hdf5", numbered(count), box(2, 3))
    assert st.open_dataset(tmp_path).loader.list_splits() == {
        "train": ["train/0", "train/1"],
        "val": ["val/0"],
    }
