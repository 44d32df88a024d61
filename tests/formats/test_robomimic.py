import h5py
import numpy as np
import pytest

from streamtrain.data.dataset import Dataset
from streamtrain.errors import StreamtrainError, StreamtrainWarning
from streamtrain.formats import RobomimicLoader, hdf5, open_dataset
from tests.formats import writers

ARM = ("obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos")


def inputs_of(dataset):
    return dataset.loader.default_fields(dataset.spec).inputs


def test_demos_and_splits(tmp_path):
    masks = {"train": ["demo_10", "demo_0"], "valid": [], "20_percent": ["demo_2"]}
    demos = writers.write_robomimic(tmp_path / "a.hdf5", masks=masks, images=True)
    dataset = open_dataset(tmp_path)
    assert dataset.episode_keys == ["demo_0", "demo_2", "demo_10"]
    for _ in range(2):  # the second time from remembered offsets
        for key, demo in demos.items():
            writers.assert_same(dataset[key], demo)
    assert dataset.loader.list_splits() == masks | {"train": ["demo_0", "demo_10"]}


def test_only_the_fields_asked_for_are_located_and_only_once(tmp_path, monkeypatch):
    writers.write_robomimic(tmp_path / "a.hdf5", {0: 3})
    located, real = [], hdf5._locate
    monkeypatch.setattr(hdf5, "_locate", lambda *given: located.append(given[-1]) or real(*given))
    dataset = open_dataset(tmp_path, ["actions"])
    assert len(dataset[0]["actions"]) == len(dataset[0]["actions"]) == 3
    assert located == ["data/demo_0/actions"]


def test_several_files_with_a_bad_and_a_foreign_one(tmp_path):
    writers.write_robomimic(
        tmp_path / "task_2.hdf5", {0: 3, 1: 4}, {"train": ["demo_0"], "valid": ["demo_1"]}
    )
    demos = writers.write_robomimic(tmp_path / "task_10.hdf5", {0: 5}, seed=1)
    (tmp_path / "task_1.hdf5").write_bytes(writers.LFS_POINTER)
    writers.write_hdf5(tmp_path / "weights.h5", {"kernel": np.ones(3)})
    with pytest.warns(StreamtrainWarning, match=r"weights\.h5"):
        dataset = open_dataset(tmp_path)
    keys = ["task_1.hdf5", "task_2.hdf5/demo_0", "task_2.hdf5/demo_1", "task_10.hdf5/demo_0"]
    assert dataset.episode_keys == keys
    assert dataset.loader.list_splits() == {"train": [keys[0], keys[1], keys[3]], "valid": [keys[2]]}
    writers.assert_same(dataset[3], demos["demo_0"])
    with pytest.raises(StreamtrainError, match=r"task_1\.hdf5 is a Git LFS pointer"):
        dataset[0]


def test_two_conversions_of_the_same_demos_are_refused(tmp_path):
    writers.write_robomimic(tmp_path / "low_dim.hdf5")
    writers.write_robomimic(tmp_path / "image.hdf5", images=True)
    with pytest.raises(StreamtrainError, match=r"image\.hdf5 and low_dim\.hdf5.*same demos"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path / "image.hdf5")) == 3


def test_default_inputs(tmp_path):
    path = tmp_path / "a.hdf5"
    writers.write_robomimic(path, images=True)
    assert inputs_of(open_dataset(path)) == (*ARM, "obs/agentview_image")
    assert inputs_of(open_dataset(path, [*ARM, "obs/object", "obs/robot0_joint_vel"])) == (*ARM, "obs/object")
    assert inputs_of(open_dataset(path, ["states", "next_obs/object", "rewards", "actions"])) == ("states",)

    class Renamed(RobomimicLoader):
        def format(self, episode):
            return {"hand": episode[ARM[0]], "action": episode["actions"]}

    dataset = Dataset(Renamed(path))
    defaults = dataset.loader.default_fields(dataset.spec)
    assert (defaults.inputs, defaults.outputs) == (("hand",), ("action",))


def test_isaac_lab_and_mimicgen_extras(tmp_path):
    steps = [
        "actions",
        "obs/actions",
        "obs/eef_pos",
        "obs/object",
        "obs/datagen_info/target",
        "states/arm/pos",
    ]
    arrays = dict.fromkeys(steps, np.ones((5, 2)))
    extras = {"initial_state/arm/pos": np.ones((1, 2)), "src_demo_inds": np.arange(2), "obs/task": ["go"] * 5}
    writers.write_hdf5(tmp_path / "a.hdf5", {f"data/demo_0/{n}": a for n, a in (arrays | extras).items()})
    dataset = open_dataset(tmp_path)
    more = {"initial_state/arm/pos": np.ones((5, 2)), "obs/task": np.full(5, "go")}
    for _ in range(2):
        writers.assert_same(dataset[0], arrays | more)
    assert inputs_of(dataset) == ("obs/eef_pos", "obs/object")


def test_short_field_is_named(tmp_path):
    writers.write_robomimic(tmp_path / "a.hdf5")
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        del file["data/demo_2/obs/object"]
        file["data/demo_2/obs/object"] = np.ones((6, 10))
    assert len(open_dataset(tmp_path, ARM)["demo_2"][ARM[0]]) == 7
    with pytest.raises(StreamtrainError, match=r"demo_2.*'obs/object' has 6 rows"):
        open_dataset(tmp_path)["demo_2"]
