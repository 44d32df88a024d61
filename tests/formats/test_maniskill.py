"""ManiSkill's trajectories."""

import pytest

import streamtrain as st
from tests.episodes import defaults_of, problems_of
from tests.formats.log_writers import write_maniskill


def test_the_final_observation_is_dropped_and_the_json_is_used(tmp_path):
    dataset = st.open_dataset(write_maniskill(tmp_path / "trajectory.h5").parent)
    assert (dataset.episode_keys, dataset.rate) == (["traj_0", "traj_1"], 25)
    assert (
        dataset[1]["obs"].ravel().tolist()
        == dataset[1]["actions"][:, 0].tolist()
        == [100, 101, 102, 103, 104]
    )
    chosen = defaults_of(dataset)
    assert (chosen.inputs, chosen.outputs) == (
        ("obs",),
        ("actions",),
    ) and "pd_joint_delta_pos" in chosen.notes[0]
    assert [it["episode"] for it in problems_of(dataset, "failed")] == ["traj_1"]


def test_with_cameras_the_inputs_are_the_colour_frames_and_the_robot(tmp_path):
    used = ("obs/agent/qpos", "obs/sensor_data/base_camera/rgb")
    others = ("obs/sensor_data/base_camera/segmentation", "obs/sensor_param/base/intrinsic_cv")
    assert defaults_of(st.open_dataset(write_maniskill(tmp_path / "a.h5", used + others))).inputs == used


def test_without_observations_fit_says_how_to_get_them(tmp_path):
    with pytest.raises(
        st.StreamtrainError, match=r"replay_trajectory --traj-path \S+a\.h5 .*--obs-mode state"
    ):
        st.Trainer(write_maniskill(tmp_path / "a.h5", ()), run_dir=tmp_path / "run", workers=0).fit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "pd_ee_delta_pos"}, "several control modes"),
        ({"observed": ()}, "same trajectories with different"),
    ],
)
def test_a_replay_beside_its_original_is_refused(tmp_path, options, message):
    write_maniskill(tmp_path / "trajectory.h5", **options)
    write_maniskill(tmp_path / "trajectory.state.pd_joint_delta_pos.h5")
    with pytest.raises(st.StreamtrainError, match=message):
        st.open_dataset(tmp_path)


def test_a_truncated_file_among_others_is_a_bad_episode(tmp_path):
    write_maniskill(tmp_path / "a.h5")
    (cut := write_maniskill(tmp_path / "b.h5")).write_bytes(cut.read_bytes()[:500])
    dataset = st.open_dataset(tmp_path)
    assert dataset.episode_keys == ["a.h5/traj_0", "a.h5/traj_1", "b.h5"]
    with pytest.raises(st.StreamtrainError, match="truncated"):
        dataset["b.h5"]
