"""Comparing a sample dataset with its entry in the manifest."""

import json

import numpy as np
import pytest

from streamtrain.formats import open_dataset


def checked_sample(samples, name):
    entry = next(
        s for s in json.loads((samples / "manifest.json").read_text())["samples"] if s["name"] == name
    )
    dataset, expected = open_dataset(samples / entry["path"]), entry["expected"]
    assert dataset.episode_keys == entry["episode_ids"]
    found = {field: (list(spec.shape), str(spec.dtype)) for field, spec in dataset.spec.items()}
    assert found == {field: (spec["shape"], spec["dtype"]) for field, spec in entry["fields"].items()}
    episodes = list(dataset)
    sums = [episode[entry["action_field"]].sum(dtype=np.float64) for episode in episodes]
    assert [len(episode[entry["action_field"]]) for episode in episodes] == entry["episode_lengths"]
    wanted = [expected[f"action_sum_{which}"] for which in ("first_episode", "last_episode", "all")]
    assert [sums[0], sums[-1], sum(sums)] == pytest.approx(wanted)
    for key, end in (("first_frame_of_first_episode", 0), ("last_frame_of_last_episode", -1)):
        if key in expected:
            frame = episodes[end][expected["image_field"]][end].astype(np.float64)
            assert frame.sum() == pytest.approx(
                expected[key]["sum"], rel=0 if expected[key]["lossless"] else 1e-3
            )
            np.testing.assert_allclose(frame.mean((0, 1)), expected[key]["channel_means"], atol=0.5)
    return dataset
