import json

import numpy as np
import pytest

from streamtrain.data.fields import Output
from streamtrain.formats import open_dataset

NAMES = {
    "aloha_act_recompressed": "aloha",
    "aloha_act_sim_raw": "aloha",
    "aloha_mobile_jpeg": "aloha",
    "flat_d4rl_soccer": "flat",
    "flat_d4rl_timeouts": "flat",
    "flat_npz_imitation_cartpole": "flat",
    "flat_npz_sb_pendulum": "flat",
    "flat_pickle_cartpole": "flat",
    "npz_drqv2": "episodes",
    "rlbench_layout_2020": "rlbench",
    "rlbench_layout_current": "rlbench",
    "rlbench_layout_peract": "rlbench",
    "robomimic_lift_image": "robomimic",
    "robomimic_lift_lowdim": "robomimic",
    "robomimic_states_only": "robomimic",
    "robosuite_raw_lift": "robomimic",
}


def test_no_sample_of_these_formats_is_passed_over(samples):
    entries = json.loads((samples / "manifest.json").read_text())["samples"]
    kinds = {entry["format"] for entry in entries if entry["name"] in NAMES}
    assert {entry["name"] for entry in entries if entry["format"] in kinds} == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_sample_matches_the_manifest(samples, name):
    entry = next(
        s for s in json.loads((samples / "manifest.json").read_text())["samples"] if s["name"] == name
    )
    expected, path = entry["expected"], samples / entry["path"]
    dataset = open_dataset(path)
    assert dataset.loader.format_name == NAMES[name]
    assert dataset.episode_keys == entry["episode_ids"]
    assert dataset.loader.list_splits() == entry.get("masks", {})
    if "fields" in entry:
        found = {field: (list(spec.shape), str(spec.dtype)) for field, spec in dataset.spec.items()}
        assert found == {field: (spec["shape"], spec["dtype"]) for field, spec in entry["fields"].items()}

    episodes = list(dataset)
    actions = [episode[entry["action_field"]].astype(np.float64) for episode in episodes]
    assert [len(action) for action in actions] == entry["episode_lengths"]
    assert actions[0].sum() == pytest.approx(expected["action_sum_first_episode"])
    assert sum(action.sum() for action in actions) == pytest.approx(expected["action_sum_all"])
    assert actions[-1].sum() == pytest.approx(expected["action_sum_last_episode"])
    for row, key in ((0, "first_action_of_first_episode"), (-1, "last_action_of_first_episode")):
        if key in expected:
            np.testing.assert_allclose(actions[0][row], expected[key])
    if "file" in entry:
        assert open_dataset(path / entry["file"]).episode_keys == entry["episode_ids"]
    if name == "flat_npz_imitation_cartpole":  # the manifest's sum includes the final observation
        with np.load(path / entry["file"]) as stored:
            expected["sum_first_episode:obs"] -= stored["obs"][len(actions[0])].sum(dtype=np.float64)
    for key, value in expected.items():
        if key.startswith("sum_first_episode:"):
            assert episodes[0][key.partition(":")[2]].sum(dtype=np.float64) == pytest.approx(value)

    defaults = dataset.loader.default_fields(dataset.spec)
    assert defaults.inputs and set(defaults.inputs) <= set(dataset.spec) - {entry["action_field"]}
    assert [Output.parse(text, dataset.spec) for text in defaults.outputs]

    if name == "npz_drqv2":  # the manifest's last frame is the final observation, which has no action
        episodes = list(open_dataset(path, shift_actions=False))
    check_frames(episodes, expected)


def check_frames(episodes, expected):
    places = {
        "first_frame_of_first_episode": (0, 0),
        "frame_10_of_first_episode": (0, 10),
        "last_frame_of_last_episode": (-1, -1),
    }
    for key in places.keys() & expected.keys():
        episode, row = places[key]
        frame = episodes[episode][expected["image_field"]][row]
        if expected[key]["lossless"]:
            assert frame.sum() == expected[key]["sum"]
        if frame.shape[-1] == 3:
            np.testing.assert_allclose(frame.mean((0, 1)), expected[key]["channel_means"], atol=2)
    first = episodes[0]
    if "front_depth_frame0_unit_range_sum" in expected:
        assert first["front_depth"][0].sum() == pytest.approx(expected["front_depth_frame0_unit_range_sum"])
    if "front_depth_frame0_raw_8bit_sum" in expected:
        assert first["front_depth"][0].sum() * 1000 == pytest.approx(
            expected["front_depth_frame0_raw_8bit_sum"]
        )
    if "front_mask_frame0_handles" in expected:
        assert np.unique(first["front_mask"][0]).tolist() == expected["front_mask_frame0_handles"]
