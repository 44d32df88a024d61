import json

import numpy as np
import pytest

from streamtrain.data.fields import Output
from streamtrain.formats import open_dataset

NAMES = [
    "minari_arrow_cartpole",
    "minari_arrow_jpeg",
    "minari_hdf5_jpeg",
    "minari_hdf5_raw_images_052",
    "minari_parquet_blackjack",
    "rlds_pusht_dict_action",
]


@pytest.mark.parametrize("name", NAMES)
def test_sample_matches_the_manifest(samples, name):
    entry = next(
        s for s in json.loads((samples / "manifest.json").read_text())["samples"] if s["name"] == name
    )
    expected, action = entry["expected"], entry["action_field"]
    dataset = open_dataset(samples / entry["path"])
    assert dataset.loader.format_name == name.partition("_")[0]
    assert open_dataset(samples / name).episode_keys == dataset.episode_keys
    lengths = {split: [len(each[action]) for each in part] for split, part in dataset.splits.items()}
    assert lengths == entry.get("splits", {})
    dataset = dataset.splits.get("train", dataset)
    assert dataset.episode_keys == entry["episode_ids"]
    found = {n: (list(f.shape), str(f.dtype) if f.is_numeric else "string") for n, f in dataset.spec.items()}
    assert found == {field: (spec["shape"], spec["dtype"]) for field, spec in entry["fields"].items()}

    episodes = list(dataset)
    assert [len(each[action]) for each in episodes] == entry["episode_lengths"]
    assert sum(each[action].sum(dtype=float) for each in episodes) == pytest.approx(
        expected["action_sum_all"]
    )
    assert episodes[0][action][-1].tolist() == expected["last_action_of_first_episode"]
    if name.startswith("rlds"):  # for Minari, the manifest counts the final observation, which is dropped
        for key, value in expected.items():
            if key.startswith("sum_first_episode:"):
                assert episodes[0][key.partition(":")[2]].sum(dtype=float) == pytest.approx(value)
    if frame := expected.get("first_frame_of_first_episode"):
        pixels = episodes[0][expected["image_field"]][0]
        np.testing.assert_allclose(pixels.mean((0, 1)), frame["channel_means"], atol=0.5)
        assert not frame["lossless"] or pixels.sum() == frame["sum"]

    defaults = dataset.loader.default_fields(dataset.spec)
    assert defaults.inputs and all(field.startswith("observation") for field in defaults.inputs)
    assert action in [Output.parse(text, dataset.spec).field for text in defaults.outputs]
