import numpy as np
import pytest

from streamtrain.errors import StreamtrainError, StreamtrainWarning
from streamtrain.formats import open_dataset
from tests.episodes import defaults_of
from tests.formats import writers


def test_episodes_splits_and_defaults(tmp_path):
    train = writers.write_calvin(tmp_path / "task_D_D" / "training", [(10, 13), (2, 4)])
    writers.write_calvin(tmp_path / "task_D_D" / "validation", [(0, 1)])
    dataset = open_dataset(tmp_path / "task_D_D")
    splits = {"train": ["training/2", "training/10"], "validation": ["validation/0"]}
    assert dataset.loader.list_splits() == splits
    assert list(open_dataset(tmp_path).splits) == list(splits)
    for first, episode in train.items():
        writers.assert_same(dataset[f"training/{first}"], episode)
    defaults = defaults_of(dataset)
    assert (defaults.inputs, defaults.outputs) == (("rgb_static", "robot_obs"), ("rel_actions",))
    for name in ("ep_start_end_ids.npy", "episode_0000003.npz"):
        assert open_dataset(tmp_path / "task_D_D" / "training" / name).episode_keys == ["2", "10"]


def test_partial_download(tmp_path):
    episodes = writers.write_calvin(tmp_path, [(0, 3)])
    np.save(tmp_path / "ep_start_end_ids.npy", [(0, 3), (4, 9), (20, 30)])
    (tmp_path / "episode_0000003.npz").unlink()
    with pytest.warns(StreamtrainWarning, match=r"2 episode\(s\)"):
        dataset = open_dataset(tmp_path)
    window = dataset.loader.load("0").entries["robot_obs"].read(1, 3)
    np.testing.assert_array_equal(window, episodes[0]["robot_obs"][1:3])
    with pytest.raises(StreamtrainError, match=r"episode_0000003\.npz is missing"):
        dataset[0]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("ep_start_end_ids.npy", lambda path: path.unlink(), "lacks ep_start_end_ids"),
        ("ep_start_end_ids.npy", lambda path: path.write_bytes(writers.LFS_POINTER), "Git LFS pointer"),
        ("ep_start_end_ids.npy", lambda path: path.write_bytes(path.read_bytes()[:-3]), "truncated"),
        ("ep_start_end_ids.npy", lambda path: np.save(path, [(0, 2), (2, 3)]), "overlaps"),
        ("ep_start_end_ids.npy", lambda path: np.save(path, [1.5]), "pairs of step numbers"),
        ("episode_0000002.npz", lambda path: writers.write_npz(path, {"x": 1}), "2.npz has no field"),
        (
            "episode_0000002.npz",
            lambda path: writers.write_npz(path, {"actions": [1.0]}),
            "in the first step",
        ),
    ],
)
def test_errors_name_their_cause(tmp_path, name, spoil, message):
    writers.write_calvin(tmp_path, [(0, 3)])
    spoil(tmp_path / name)
    with pytest.raises(StreamtrainError, match=message):
        open_dataset(tmp_path)[0]
