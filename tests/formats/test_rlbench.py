import pickle
import shutil

import numpy as np
import pytest

from streamtrain.errors import StreamtrainError
from streamtrain.formats import RLBenchLoader, open_dataset
from tests.formats import writers

FIRST = "reach/variation0/episodes/episode0"


def defaults_of(path, fields=None, **options):
    dataset = open_dataset(path, fields, **options)
    return dataset.loader.default_fields(dataset.spec)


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
    defaults = defaults_of(tmp_path)
    assert defaults.inputs == ("joint_positions", "gripper_open", "wrist_rgb", "wrist_depth")
    assert defaults.history == 4
    assert defaults.outputs == (
        "joint_positions@1",
        "gripper_open@1:binary",
        "target_position=task_low_dim_state[0:3]",
        "gripper_position=gripper_pose[0:3]",
    )
    chosen = defaults_of(tmp_path, camera="left_shoulder", predict="velocities")
    assert (chosen.inputs[2], chosen.outputs[0]) == ("left_shoulder_rgb", "joint_velocities@1")
    narrowed = defaults_of(tmp_path, ["left_shoulder_rgb", "gripper_pose"])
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
        open_dataset(tmp_path)[0]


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
def test_bad_pickle_is_named_and_spares_the_others(tmp_path, content, message):
    writers.write_rlbench(tmp_path)
    path = tmp_path / FIRST / "low_dim_obs.pkl"
    path.unlink()
    if content:
        path.write_bytes(content)
    dataset = open_dataset(tmp_path)
    assert len(dataset[1]["front_rgb"]) == 3
    with pytest.raises(StreamtrainError, match=rf"low_dim_obs\.pkl {message}"):
        dataset[0]
