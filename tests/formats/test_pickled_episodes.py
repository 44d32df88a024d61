import datetime

import numpy as np
import pytest

from streamtrain.errors import StreamtrainError, StreamtrainWarning
from streamtrain.formats import open_dataset
from streamtrain.formats.filetypes import pickle_records
from tests.episodes import defaults_of
from tests.formats import writers
from tests.formats.reading import read_every_field
from tests.formats.writers import assert_same, plain_episode, write_pickle


def as_steps(episode):
    return [{name: array[row] for name, array in episode.items()} for row in range(len(episode["action"]))]


LAYOUTS = {
    "list of dicts": list,
    "of lists": lambda episodes: tuple({name: list(a) for name, a in e.items()} for e in episodes),
    "lists of steps": lambda episodes: [as_steps(episode) for episode in episodes],
    "by name": lambda episodes: {f"demo_{index}": episode for index, episode in enumerate(episodes)},
    "wrapped": lambda episodes: {"env": "Hopper", "paths": episodes},
    "dict of lists": lambda episodes: {name: [e[name] for e in episodes] for name in episodes[0]},
    "object array": np.array,
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_episodes(tmp_path, layout, seed):
    lengths = np.random.default_rng(seed).integers(2, 7, size=1 + seed)
    episodes = [plain_episode(length, index) for index, length in enumerate(lengths)]
    write_pickle(tmp_path / "expert.PKL", LAYOUTS[layout](episodes), protocol=seed)
    dataset = open_dataset(tmp_path)
    assert dataset.episode_keys == [str(index) for index in range(len(episodes))]
    for found, expected in zip(dataset, episodes, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("plural", ["", "s"])
def test_cs285_and_decision_transformer(tmp_path, plural):
    episode = plain_episode(4) | {"next_observation": np.ones((4, 3)), "terminal": np.array([0.0, 1, 0, 0])}
    episode = {name + plural: array for name, array in episode.items()}
    write_pickle(tmp_path / "expert.pkl", [episode | {"image_obs": np.array([], np.uint8)}] * 2)
    dataset = open_dataset(tmp_path)
    assert len(dataset) == 2  # the list delimits episodes, whatever the flags say
    assert_same(dataset[1], episode)
    defaults = defaults_of(dataset)
    assert (defaults.inputs, defaults.outputs) == ((f"observation{plural}",), (f"action{plural}",))


def test_one_episode_per_file_is_opened_by_reading_only_a_few_files(tmp_path, monkeypatch):
    extras = {"observation": np.arange(7.0), "task": "push", "success": True}
    for number in range(12):
        write_pickle(tmp_path / f"ep_{number}.pkl", plain_episode(6, number) | extras)
    write_pickle(tmp_path / "config.pkl", {"fps": 30})
    calls, real = [], pickle_records.read_pickle
    monkeypatch.setattr(pickle_records, "read_pickle", lambda file: calls.append(file) or real(file))
    with pytest.warns(StreamtrainWarning, match=r"config\.pkl"):
        dataset = open_dataset(tmp_path)
    assert dataset.episode_keys == [f"ep_{number}.pkl" for number in range(12)]
    assert 0 < len(calls) <= 7
    rows = {"observation": np.arange(6.0), "task": np.full(6, "push"), "success": np.ones(6, bool)}
    assert_same(dataset[10], plain_episode(6, 10) | rows)


def test_several_lists_with_a_rejected_one(tmp_path):
    for number in range(1, 8):
        write_pickle(tmp_path / f"part{number}.pkl", [plain_episode()] * 2)
    write_pickle(tmp_path / "part0.pkl", [plain_episode() | {"when": datetime.date(2020, 1, 1)}])
    dataset = open_dataset(tmp_path)
    assert (len(dataset), dataset.episode_keys[:2]) == (15, ["part0.pkl", "part1.pkl/0"])
    for attempt in (lambda: dataset[0], lambda: open_dataset(tmp_path / "part0.pkl")):
        with pytest.raises(StreamtrainError, match=r"part0\.pkl asks for datetime\.date.*allow-list"):
            attempt()


def test_statistics_do_not_hide_the_episodes_beside_them(tmp_path):
    writers.write_npz(tmp_path / "0.npz", plain_episode())
    write_pickle(tmp_path / "stats.pkl", {"action": {"mean": np.ones(2)}})
    assert open_dataset(tmp_path).episode_keys == ["0.npz"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "found no pickled episodes"),
        ([], "found no pickled episodes"),
        ([plain_episode(2) | {"observation": [[1.0], [1.0, 2.0]]}], r"a\.pkl: field 'observation'.*differ"),
        ([plain_episode(2) | {"observation": [1.0, None]}], r"a\.pkl: field 'observation'.*missing"),
        ([plain_episode(2) | {"observation": [[[[0.0] * 999] * 999] * 999] * 2}], "above the limit"),
    ],
)
def test_errors_name_their_cause(tmp_path, value, message):
    write_pickle(tmp_path / "a.pkl", value)
    with pytest.raises(StreamtrainError, match=message):
        read_every_field(tmp_path)
