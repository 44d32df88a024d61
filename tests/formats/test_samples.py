import re
import shutil

import numpy as np
import pytest

from streamtrain.data.fields import Output
from streamtrain.formats import open_dataset
from tests.episodes import defaults_of
from tests.formats.manifest import every_sample

FORMAT_OF = {"npz": "episodes", "robosuite": "robomimic"}  # otherwise the first word of the sample's name
LEAKS = re.compile(r"act(s|ions?)\b|next|rew|return|done|termina|trunc|timeout|discount|is_last|success")


@every_sample
def test_sample_matches_the_manifest(samples, entry):
    name, expected, path = entry["name"], entry["expected"], samples / entry["path"]
    dataset, action, word = open_dataset(path), entry["action_field"], name.partition("_")[0]
    assert dataset.loader.format_name == FORMAT_OF.get(word, word)
    assert open_dataset(samples / name).episode_keys == dataset.episode_keys
    if "splits" in entry:
        lengths = {split: [len(each[action]) for each in part] for split, part in dataset.splits.items()}
        assert lengths == entry["splits"]
        dataset = dataset.splits["train"]
    elif word != "lerobot":
        assert dataset.loader.list_splits() == entry.get("masks", {})
    assert dataset.episode_keys == entry["episode_ids"]
    if "file" in entry:
        assert open_dataset(path / entry["file"]).episode_keys == entry["episode_ids"]
    if "fields" in entry:
        found = {
            n: (list(f.shape), str(f.dtype) if f.is_numeric else "string") for n, f in dataset.spec.items()
        }
        if word == "lerobot":  # from the task table, which the manifest does not count as a field
            assert found.pop("task") == ([], "string")
        assert found == {field: (spec["shape"], spec["dtype"]) for field, spec in entry["fields"].items()}

    episodes = list(dataset)
    actions = [episode[action].astype(np.float64) for episode in episodes]
    assert [len(action) for action in actions] == entry["episode_lengths"]
    assert actions[0].sum() == pytest.approx(expected["action_sum_first_episode"])
    assert sum(action.sum() for action in actions) == pytest.approx(expected["action_sum_all"])
    assert actions[-1].sum() == pytest.approx(expected["action_sum_last_episode"])
    for row, key in ((0, "first_action_of_first_episode"), (-1, "last_action_of_first_episode")):
        if key in expected:
            np.testing.assert_allclose(actions[0][row], expected[key])
    if name == "flat_npz_imitation_cartpole":  # the manifest's sum includes the final observation
        with np.load(path / entry["file"]) as stored:
            final = stored["obs"][len(actions[0])].sum(dtype=np.float64)
        expected = expected | {"sum_first_episode:obs": expected["sum_first_episode:obs"] - final}
    for key, value in expected.items():
        if (
            key.startswith("sum_first_episode:") and word != "minari"
        ):  # there it includes the final observation
            assert episodes[0][key.partition(":")[2]].sum(dtype=np.float64) == pytest.approx(value)

    if name == "npz_drqv2":  # the manifest's last frame is the final observation, which has no action
        episodes = list(open_dataset(path, shift_actions=False))
    if word == "minari":  # likewise
        expected = {key: value for key, value in expected.items() if key != "last_frame_of_last_episode"}
    check_frames(episodes, expected, tolerance=2 if word == "aloha" else 0.5)


def check_frames(episodes, expected, tolerance):
    places = {
        "first_frame_of_first_episode": (0, 0),
        "frame_10_of_first_episode": (0, 10),
        "last_frame_of_last_episode": (-1, -1),
    }
    for key in places.keys() & expected.keys():
        episode, row = places[key]
        frame = episodes[episode][expected["image_field"]][row]
        if expected[key]["lossless"]:
            assert frame.sum(dtype=np.float64) == expected[key]["sum"]
        if frame.shape[-1] == 3:
            np.testing.assert_allclose(
                frame.mean((0, 1), np.float64), expected[key]["channel_means"], atol=tolerance
            )
    first = episodes[0]
    if pixel := expected.get("pixel_2_2_of_first_frame_true_rgb"):
        np.testing.assert_allclose(first[expected["image_field"]][0, 2, 2], pixel, atol=4)
    if "front_depth_frame0_unit_range_sum" in expected:
        assert first["front_depth"][0].sum() == pytest.approx(expected["front_depth_frame0_unit_range_sum"])
    if "front_depth_frame0_raw_8bit_sum" in expected:
        assert first["front_depth"][0].sum() * 1000 == pytest.approx(
            expected["front_depth_frame0_raw_8bit_sum"]
        )
    if "front_mask_frame0_handles" in expected:
        assert np.unique(first["front_mask"][0]).tolist() == expected["front_mask_frame0_handles"]


@every_sample
def test_default_inputs_leak_nothing(samples, entry):
    dataset = open_dataset(samples / entry["path"])
    defaults = defaults_of(dataset)
    assert defaults.inputs and set(defaults.inputs) <= set(dataset.spec)
    assert not [name for name in defaults.inputs if LEAKS.search(name)]
    outputs = [Output.parse(text, dataset.spec) for text in defaults.outputs]
    assert not {output.field for output in outputs if not output.shift} & set(defaults.inputs)
    if "umi" not in entry["name"]:  # which stores no action
        assert outputs and entry["action_field"] not in defaults.inputs
        assert entry["name"].startswith("rlbench") or entry["action_field"] in [
            each.field for each in outputs
        ]


@every_sample
def test_untidy_copy_opens_from_the_folder_above(samples, entry, tmp_path):
    copy = tmp_path / "mes données"
    for file in (samples / entry["name"]).rglob("*"):
        if file.is_file():
            place = copy / file.relative_to(samples / entry["name"])
            place.parent.mkdir(parents=True, exist_ok=True)
            shout = re.fullmatch(r"\.(hdf5|npz|pkl|png|parquet|arrow|mp4|zip)", place.suffix)
            shutil.copyfile(file, place.with_suffix(place.suffix.upper()) if shout else place)
            for stray in (f"._{file.name}", f"{file.name}.part", ".DS_Store", "preview.png", "notes.txt"):
                (place.parent / stray).write_bytes(b"stray")
    clean, untidy = open_dataset(samples / entry["name"]), open_dataset(tmp_path)
    assert (len(untidy), untidy.spec) == (len(clean), clean.spec)
    np.testing.assert_equal(dict(untidy[len(clean) - 1]), dict(clean[len(clean) - 1]))
