import pickle
import shutil

import numpy as np
import pytest

from streamtrain.errors import StreamtrainError
from streamtrain.formats import RLBenchLoader, open_dataset
from tests.episodes import defaults_of
from tests.formats import writers
from tests.formats.writers import rlbench_object, write_rlbench_pickle

FIRST = "reach/variation0/episodes/episode0"


@pytest.mark.parametrize("grey_depth", [False, True])
def test_every_field_is_exact_and_in_numeric_order(tmp_path, grey_depth):
    episodes = writers.write_rlbench(
        tmp_path, {0: 12, 2: 2, 10: 3}, cameras=["overhead"], grey_depth=grey_depth
    )
    dataset = open_dataset(tmp_path)
    assert dataset.episode_keys == list(episodes)
    for key, expected in episodes.items():
        writers.assert_same(dataset[key], expected)


def test_one_episode_by_its_folder_or_its_pickle(tmp_path):
    episodes = writers.write_rlbench(tmp_path)
    for path in (tmp_path / FIRST, tmp_path / FIRST / "low_dim_obs.pkl"):
        dataset = open_dataset(path)
        assert dataset.episode_keys == ["episode0"]
        writers.assert_same(dataset[0], episodes[FIRST])


def test_changing_an_episode_does_not_change_the_next_load(tmp_path):
    episodes = writers.write_rlbench(tmp_path, {0: 3})
    loader = RLBenchLoader(tmp_path)
    loader.load(FIRST)["joint_positions"][:] = 0
    np.testing.assert_array_equal(loader.load(FIRST)["joint_positions"], episodes[FIRST]["joint_positions"])


def test_defaults(tmp_path):
    writers.write_rlbench(tmp_path, {0: 2}, cameras=["left_shoulder", "wrist"])
    defaults = defaults_of(open_dataset(tmp_path))
    assert defaults.inputs == ("joint_positions", "gripper_open", "wrist_rgb", "wrist_depth")
    assert defaults.history == 4
    assert defaults.outputs == (
        "joint_positions@1",
        "gripper_open@1:binary",
        "target_position=task_low_dim_state[0:3]",
        "gripper_position=gripper_pose[0:3]",
    )
    chosen = defaults_of(open_dataset(tmp_path, camera="left_shoulder", predict="velocities"))
    assert (chosen.inputs[2], chosen.outputs[0]) == ("left_shoulder_rgb", "joint_velocities@1")
    narrowed = defaults_of(open_dataset(tmp_path, ["left_shoulder_rgb", "gripper_pose"]))
    assert (narrowed.inputs, narrowed.outputs) == (("left_shoulder_rgb",), defaults.outputs[3:])
    with pytest.raises(StreamtrainError, match=r"unknown camera 'wirst'\. Did you mean wrist"):
        open_dataset(tmp_path, camera="wirst")


def flip_a_bit(frame):
    data = bytearray(frame.read_bytes())
    data[200] ^= 1
    frame.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda frame: frame.unlink(), r"3\.png is missing"),
        (lambda frame: frame.write_bytes(writers.LFS_POINTER), r"3\.png is a Git LFS pointer"),
        (lambda frame: frame.write_bytes(frame.read_bytes()[:200]), r"3\.png is truncated"),
        (lambda frame: frame.write_bytes(writers.encoded(np.ones((4, 4), "u1"), "png")), r"3\.png has 4x4"),
        (flip_a_bit, r"3\.png is truncated or damaged.*checksum"),
        (lambda frame: shutil.copy(frame, frame.with_name("5.png")), "more frames than the 5 steps"),
    ],
)
def test_bad_frames_matter_only_for_their_camera(tmp_path, spoil, message):
    episodes = writers.write_rlbench(tmp_path, {0: 5})
    spoil(tmp_path / FIRST / "wrist_rgb" / "3.png")
    np.testing.assert_array_equal(
        open_dataset(tmp_path, ["front_rgb"])[0]["front_rgb"], episodes[FIRST]["front_rgb"]
    )
    with pytest.raises(StreamtrainError, match=f"wrist_rgb.*{message}"):
        open_dataset(tmp_path, ["wrist_rgb"])[0]


def test_a_window_reads_only_its_own_frames(tmp_path):
    episodes = writers.write_rlbench(tmp_path, {0: 5})
    for row in (1, 4):
        (tmp_path / FIRST / "front_depth" / f"{row}.png").unlink()
    window = RLBenchLoader(tmp_path).load(FIRST).entries["front_depth"].read(2, 4)
    np.testing.assert_array_equal(window, episodes[FIRST]["front_depth"][2:4])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (pickle.dumps(3), "does not hold an RLBench demo"),
        (pickle.dumps([]), "is empty"),
    ],
)
def test_bad_pickle_is_named_and_does_not_affect_the_others(tmp_path, content, message):
    writers.write_rlbench(tmp_path)
    path = tmp_path / FIRST / "low_dim_obs.pkl"
    path.unlink()
    if content:
        path.write_bytes(content)
    dataset = open_dataset(tmp_path)
    assert len(dataset[1]["front_rgb"]) == 3
    with pytest.raises(StreamtrainError, match=rf"low_dim_obs\.pkl {message}"):
        dataset[0]


def test_bare_list_of_2019_gets_the_current_names(tmp_path):
    old = {"joint_angles": [0.5] * 7, "end_effector_pose": [1] * 7, "end_effector_angles": [0.25] * 2}
    old |= {"end_effector_open": 1, "low_dim_state": [2.0] * 3, "wrist_rgb": None}
    write_rlbench_pickle(tmp_path / FIRST / "low_dim_obs.pkl", [rlbench_object("Observation", **old)] * 2)
    expected = {
        "joint_positions": np.full((2, 7), 0.5),
        "gripper_pose": np.ones((2, 7)),
        "gripper_joint_positions": np.full((2, 2), 0.25),
        "gripper_open": np.ones(2),
        "task_low_dim_state": np.full((2, 3), 2.0),
    }
    writers.assert_same(open_dataset(tmp_path)[0], expected)
    with pytest.raises(StreamtrainError, match="predict=positions"):
        defaults_of(open_dataset(tmp_path, predict="commands"))


def test_bimanual_fork(tmp_path):
    def step(row):
        arms = {
            arm: rlbench_object(
                "UnimanualObservationData", joint_positions=np.full(7, sign * row), gripper_open=1.0
            )
            for arm, sign in (("left", -1.0), ("right", 1.0))
        }
        misc = {f"{arm}_executed_demo_joint_position_action": np.full(7, 9.0) for arm in arms if row == 1}
        return rlbench_object("BimanualObservation", perception_data={}, misc=misc, **arms)

    demo = rlbench_object("Demo", _observations=[step(row) for row in range(3)])
    write_rlbench_pickle(tmp_path / FIRST / "low_dim_obs.pkl", demo)
    for kind in ("rgb", "depth", "point_cloud"):
        (tmp_path / FIRST / f"wrist_left_{kind}").mkdir()
    for row in range(3):
        frame = writers.encoded(np.full((4, 4, 3), row, np.uint8), "png")
        (tmp_path / FIRST / "wrist_left_rgb" / f"rgb_{row:04}.png").write_bytes(frame)
    episode = open_dataset(tmp_path)[0]
    assert episode["wrist_left_rgb"][:, 0, 0, 0].tolist() == [0, 1, 2]
    assert episode["misc/left_joint_position_action"][:, 0].tolist() == [0, 9, -2]
    defaults = defaults_of(open_dataset(tmp_path, predict="commands"))
    arms = [f"{arm}/{name}" for arm in ("left", "right") for name in ("joint_positions", "gripper_open")]
    assert defaults.inputs == (*arms, "wrist_left_rgb")
    assert defaults.outputs[:2] == ("misc/left_joint_position_action@1", "left/gripper_open@1:binary")


def test_frames_numbered_from_one_with_gaps_and_strays(tmp_path):
    expected = writers.write_rlbench(tmp_path, {0: 3})[FIRST]["front_rgb"]
    folder = tmp_path / FIRST / "front_rgb"
    for old, new in (("2.png", "10.PNG"), ("1.png", "2.png"), ("0.png", "1.png")):
        (folder / old).rename(folder / new)
    for stray in ("._1.png", "preview.png", "3.png.tmp"):
        (folder / stray).write_bytes(b"junk")
    np.testing.assert_array_equal(open_dataset(tmp_path)[0]["front_rgb"], expected)


def test_instructions_and_a_file_that_holds_none(tmp_path):
    writers.write_rlbench(tmp_path, {0: 2})
    path = tmp_path / "reach" / "variation0" / "variation_descriptions.pkl"
    write_rlbench_pickle(path, ["reach it", "touch it"])
    episode = open_dataset(tmp_path / FIRST)[0]
    assert episode["instruction"].tolist() == ["reach it"] * 2
    assert episode["variation_descriptions"][0] == "reach it\ntouch it"
    for size in (4, 400):
        write_rlbench_pickle(path, rlbench_object("Observation", front_rgb=np.zeros((size, size))))
        assert "instruction" not in open_dataset(tmp_path)[0]
    path.write_bytes(writers.LFS_POINTER)
    assert len(open_dataset(tmp_path, ["gripper_open"])[0]["gripper_open"]) == 2
    with pytest.raises(StreamtrainError, match="Git LFS pointer"):
        open_dataset(tmp_path, ["instruction"])


def test_peract_tasks_in_split_folders(tmp_path):
    keys = [
        f"{top}/all_variations/episodes/episode0" for top in ("d/train/open", "d/train/push", "d/val/open")
    ]
    for number, key in enumerate(keys):
        writers.write_rlbench_episode(
            tmp_path / key, 2, cameras=["wrist"] if number == 1 else ["front", "wrist"]
        )
        writers.write_pickle(tmp_path / key / "variation_number.pkl", number)
        writers.write_pickle(tmp_path / key / "variation_descriptions.pkl", [f"task {number}"] * (number + 1))
    dataset = open_dataset(tmp_path)
    assert dataset.loader.list_splits() == {"train": keys[:2], "val": keys[2:]}
    assert (dataset[1]["variation_number"].tolist(), dataset[1]["instruction"][0]) == ([1, 1], "task 1")
    defaults = defaults_of(open_dataset(tmp_path))
    assert defaults.inputs[2:] == ("wrist_rgb", "wrist_depth")
    assert not any("task_low_dim_state" in output for output in defaults.outputs)


def test_depth_in_metres(tmp_path):
    fraction = writers.write_rlbench(tmp_path, {0: 2})[FIRST]["front_depth"]
    with pytest.raises(StreamtrainError, match="front_camera_far"):
        open_dataset(tmp_path, ["front_depth"], depth="metres")
    planes = [{"front_camera_near": 0.5, "front_camera_far": far} for far in (2.5, 4.5)]
    steps = [rlbench_object("Observation", misc=misc) for misc in planes]
    write_rlbench_pickle(tmp_path / FIRST / "low_dim_obs.pkl", steps)
    metres = open_dataset(tmp_path, ["front_depth"], depth="metres")[0]["front_depth"]
    np.testing.assert_allclose(metres, 0.5 + fraction * np.array([2, 4])[:, None, None], rtol=1e-6)
