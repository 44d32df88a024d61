"""A repeated run reuses the pass over the episodes, unless anything that shapes its result has changed."""

import warnings

import numpy as np
import pytest

import streamtrain as st
from streamtrain.planning import scanning
from streamtrain.stream.pool import Pool
from tests.episodes import random_episodes, write_npz
from tests.formats.writers import write_rlbench

EPISODES = random_episodes([5, 6, 7, 8])


class Doubled(st.EpisodeLoader):
    def __init__(self, path):
        self.path = path

    def list_episodes(self):
        return sorted(path.name for path in self.path.glob("*.npz"))

    def list_files(self, key):
        return [self.path / key]

    def load(self, key):
        return dict(np.load(self.path / key))

    def format(self, episode):
        return {name: 2 * rows for name, rows in episode.items()}


@pytest.fixture
def demos(tmp_path):
    return write_npz(tmp_path / "demos", EPISODES)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """`planned(source, **settings)` gives whether `fit` reads the episodes, and all that it then knows."""
    scans, scan = [], scanning.scan
    monkeypatch.setattr(scanning, "scan", lambda *arguments: scans.append(1) or scan(*arguments))

    def planned(source, **settings):
        scans.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = st.Trainer(source, run_dir=tmp_path / "run", epochs=1, quiet=True, **settings)
            plan = trainer._plan(Pool(0), None)
        return bool(scans), {
            "record": plan.dataset_record(),
            "layout": plan.layout(),
            "means": {name: it.mean.tolist() for name, it in plan.task.statistics.items()},
            "problems": plan.problems,
            "skipped": plan.train.error_policy.skipped,
            "watched": plan.train.scan.files,
            "warnings": [str(it.message) for it in caught],
        }

    return planned


def test_a_repeated_run_reads_nothing_and_finds_the_same(planned, demos):
    write_npz(demos, [*EPISODES, EPISODES[0], EPISODES[1] | {"action": np.full((6, 2), np.nan, "f")}])
    (was_read, first), again = planned(demos, on_error="skip"), planned(demos, on_error="skip")
    assert was_read and again == (False, first)
    assert first["problems"] and list(first["skipped"]) == ["episode_5.npz"]
    assert planned(demos, on_error="skip", learning_rate=0.5, units=3) == (False, first)
    with pytest.raises(st.StreamtrainError, match="episode_5"):
        planned(demos)


@pytest.mark.parametrize(
    "settings",
    [
        {"val_fraction": 0.5},
        {"outputs": ["action[0:1]"]},
        {"chunk": 2},
        {"relative_to": {"action": "observation[0:2]"}},
        {"define": {"first": "observation[0:1]"}, "inputs": ["first"]},
        {"exclude": [2]},
        {"trim_idle": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_settings_get_their_own_results(planned, demos, settings):
    planned(demos)
    assert planned(demos, **settings) == planned(demos, **settings, cache=0)


@pytest.mark.parametrize("change", ["rewritten", "added", "removed", "repaired"])
def test_changed_episodes_are_read_again(planned, demos, change):
    if change == "repaired":
        (demos / "episode_1.npz").write_bytes(b"cut")
    _, before = planned(demos, on_error="skip", val_fraction=0)
    if change == "removed":
        (demos / "episode_3.npz").unlink()
    else:
        np.savez(demos / f"episode_{4 if change == 'added' else 1}.npz", **random_episodes([6], seed=1)[0])
    was_read, after = planned(demos, on_error="skip", val_fraction=0)
    assert was_read and before != after == planned(demos, on_error="skip", val_fraction=0, cache=0)[1]


def test_a_frame_that_is_missing_from_its_folder_is_noticed(planned, tmp_path):
    write_rlbench(tmp_path / "demos", {0: 5, 1: 4})
    assert [planned(tmp_path / "demos", val_fraction=0)[0] for _ in range(2)] == [True, False]
    next(tmp_path.rglob("episode1/front_rgb/3.png")).unlink()
    with pytest.raises(st.StreamtrainError, match="episode1"):
        planned(tmp_path / "demos", val_fraction=0)


def test_own_code_is_trusted_only_with_a_version(planned, demos, monkeypatch):
    assert [planned(Doubled(demos))[0] for _ in range(2)] == [True, True]
    for version in (1, "next"):
        monkeypatch.setattr(Doubled, "cache_version", version)
        assert [planned(Doubled(demos))[0] for _ in range(2)] == [True, False]
