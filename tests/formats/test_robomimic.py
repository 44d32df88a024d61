import h5py
import numpy as np
import pytest

from streamtrain.data.dataset import Dataset
from streamtrain.errors import StreamtrainError, StreamtrainWarning
from streamtrain.formats import RobomimicLoader, open_dataset
from streamtrain.formats.filetypes import hdf5
from tests.episodes import defaults_of
from tests.formats import writers

ARM = ("obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos")


def test_demos_and_splits(tmp_path):
    masks = {"train": ["demo_10", "demo_0"], "valid": [], "20_percent": ["demo_2"]}
    demos = writers.write_robomimic(tmp_path / "a.hdf5", masks=masks, images=True)
    dataset = open_dataset(tmp_path)
    assert dataset.episode_keys == ["demo_0", "demo_2", "demo_10"]
    for _ in range(2):  # the second time from cached offsets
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


def test_two_conversions_of_the_same_demos_are_rejected(tmp_path):
    writers.write_robomimic(tmp_path / "low_dim.hdf5")
    writers.write_robomimic(tmp_path / "image.hdf5", images=True)
    with pytest.raises(StreamtrainError, match=r"image\.hdf5 and low_dim\.hdf5.*same demos"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path / "image.hdf5")) == 3


def test_default_inputs(tmp_path):
    path = tmp_path / "a.hdf5"
    writers.write_robomimic(path, images=True)
    assert defaults_of(open_dataset(path)).inputs == (*ARM, "obs/agentview_image")
    assert defaults_of(open_dataset(path, [*ARM, "obs/object", "obs/robot0_joint_vel"])).inputs == (
        *ARM,
        "obs/object",
    )
    assert defaults_of(open_dataset(path, ["states", "next_obs/object", "rewards", "actions"])).inputs == (
        "states",
    )

    class Renamed(RobomimicLoader):
        def format(self, episode):
            return {"hand": episode[ARM[0]], "action": episode["actions"]}

    dataset = Dataset(Renamed(path))
    defaults = defaults_of(dataset)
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
    assert defaults_of(dataset).inputs == ("obs/eef_pos", "obs/object")


def test_short_field_is_named(tmp_path):
    writers.write_robomimic(tmp_path / "a.hdf5")
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        del file["data/demo_2/obs/object"]
        file["data/demo_2/obs/object"] = np.ones((6, 10))
    assert len(open_dataset(tmp_path, ARM)["demo_2"][ARM[0]]) == 7
    with pytest.raises(StreamtrainError, match=r"demo_2.*'obs/object' has 6 rows"):
        open_dataset(tmp_path)["demo_2"]


def write_libero(path, **attributes):
    rng = np.random.default_rng(0)
    vectors = ("actions", "states", "robot_states", "obs/ee_pos", "obs/joint_states", "obs/gripper_states")
    demo = {name: rng.normal(size=(5, 3)) for name in vectors}
    demo |= dict.fromkeys(("rewards", "dones"), np.array([0, 0, 0, 0, 1], np.uint8))
    for name in ("obs/agentview_rgb", "obs/eye_in_hand_rgb"):
        demo[name] = rng.integers(256, size=(5, 8, 6, 3), dtype=np.uint8)
    writers.write_hdf5(path, {f"data/demo_0/{name}": array for name, array in demo.items()})
    with h5py.File(path, "a") as file:
        file["data"].attrs.update(attributes)
    return demo


@pytest.mark.parametrize("convention", ["opengl", np.bytes_("opengl"), "opencv"])
def test_libero_is_upright_and_shifted(tmp_path, convention):
    problem = '{"language_instruction": "open the drawer"}'
    stored = write_libero(tmp_path / "a.hdf5", macros_image_convention=convention, problem_info=problem)
    late = ("actions", "states", "rewards", "dones")
    expected = {name: array[1:] if name in late else array[:-1] for name, array in stored.items()}
    if convention != "opencv":
        expected |= {name: array[:, ::-1] for name, array in expected.items() if name.endswith("rgb")}
    dataset = open_dataset(tmp_path)
    writers.assert_same(dataset[0], expected | {"language_instruction": np.full(4, "open the drawer")})
    cameras = ("obs/agentview_rgb", "obs/eye_in_hand_rgb")
    assert defaults_of(dataset).inputs == (*cameras, "obs/joint_states", "obs/gripper_states")
    assert "shift_actions=false" in defaults_of(dataset).notes[-1]
    writers.assert_same(open_dataset(tmp_path, stored, flip_frames="false", shift_actions="no")[0], stored)


def test_libero_fields_without_its_attributes_are_as_stored(tmp_path):
    stored = write_libero(tmp_path / "a.hdf5")
    dataset = open_dataset(tmp_path)
    writers.assert_same(dataset[0], stored)
    assert "flip_frames=true" in defaults_of(dataset).notes[0]
    flipped = open_dataset(tmp_path, flip_frames=True)[0]["obs/agentview_rgb"]
    np.testing.assert_array_equal(flipped, stored["obs/agentview_rgb"][:, ::-1])


def test_isaac_lab_success_and_one_observation_vector(tmp_path):
    arrays = dict.fromkeys(("actions", "obs", "states/arm/pos", "processed_actions"), np.ones((4, 2)))
    writers.write_hdf5(tmp_path / "a.hdf5", {f"data/demo_0/{name}": a for name, a in arrays.items()})
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        file["data/demo_0"].attrs["success"] = False
    dataset = open_dataset(tmp_path)
    writers.assert_same(dataset[0], arrays | {"success": np.zeros(4, bool)})
    assert defaults_of(dataset).inputs == ("obs",)


def test_without_masks_the_files_name_the_splits(tmp_path):
    for seed, name in enumerate(("train", "val")):
        writers.write_robomimic(tmp_path / f"{name}.hdf5", {0: 3}, seed=seed)
    splits = open_dataset(tmp_path).loader.list_splits()
    assert splits == {"train": ["train.hdf5/demo_0"], "val": ["val.hdf5/demo_0"]}
