import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from streamtrain.errors import StreamtrainError, StreamtrainWarning
from streamtrain.formats import open_dataset
from streamtrain.formats.common import boundaries, spill
from streamtrain.formats.filetypes import npz, pickle_records
from tests.episodes import defaults_of
from tests.formats import writers
from tests.formats.reading import read_every_field
from tests.formats.writers import assert_same

WRITERS = {
    "hdf5": writers.write_hdf5,
    "npz": writers.write_npz,
    "NPZ": lambda path, arrays: writers.write_npz(path, arrays, compressed=True),
    "pkl": lambda path, arrays: writers.write_pickle(path, {name: list(a) for name, a in arrays.items()}),
}
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
numbers = itertools.count()


def marks(rows, *places):
    return np.isin(np.arange(rows), places)


def d4rl(rows, *terminals):
    steps = np.arange(rows, dtype=np.float32)[:, None]
    return {"observations": steps + np.ones(2), "actions": -steps, "terminals": marks(rows, *terminals)}


def lengths_of(path, **options):
    return [len(episode["actions"]) for episode in open_dataset(path, **options)]


@seeded
@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=6),
    kind=st.sampled_from(list(WRITERS)),
    marking=st.sampled_from(["flags", "column flags", "starts", "indices", "ends", "numbers"]),
    tail=st.booleans(),
)
@example(lengths=[2], kind="pkl", marking="indices", tail=False)
def test_cutting_gives_back_the_episodes_that_were_joined(tmp_path, lengths, kind, marking, tail):
    rng = np.random.default_rng(lengths)
    ends, rows, final = np.cumsum(lengths), sum(lengths), int(marking == "indices")
    observations = [rng.normal(size=(length + final, 3)) for length in lengths]
    actions = [rng.integers(9, size=length) for length in lengths]
    last, timeouts = marks(rows, *(ends - 1)[: len(ends) - tail]), rng.random(rows) < 0.5
    flags = {"terminals": last & ~timeouts, "timeouts": last & timeouts}
    arrays = {"obs": np.concatenate(observations), "acts": np.concatenate(actions)} | {
        "flags": flags,
        "column flags": {name: flag[:, None].astype("f4") for name, flag in flags.items()},
        "starts": {"episode_starts": marks(rows, 0, *ends), "episode_returns": np.ones(len(ends))},
        "indices": {"indices": ends[:-1], "terminal": np.ones(len(ends), bool)},
        "ends": {"episode_ends": ends},
        "numbers": {"episode_index": np.repeat(np.arange(len(ends)), lengths)},
    }[marking]
    path = tmp_path / f"data{next(numbers)}.{kind}"
    WRITERS[kind](path, arrays)
    dataset = open_dataset(path, format="flat")
    assert dataset.episode_keys == [str(index) for index in range(len(lengths))]
    for episode, seen, done in zip(dataset, observations, actions, strict=True):
        assert_same(
            {name: episode[name] for name in ("obs", "acts")}, {"obs": seen[: len(done)], "acts": done}
        )
    defaults = dataset.loader.default_fields(dataset.spec)
    assert (defaults.inputs, defaults.outputs) == (("obs",), ("acts",))


@seeded
@given(flags=st.lists(st.booleans(), min_size=1, max_size=30), limit=st.integers(1, 8))
def test_step_limit_agrees_with_counting(flags, limit):
    expected, steps = [], 0
    for row, flag in enumerate(flags, 1):
        steps += 1
        if flag or steps == limit or row == len(flags):
            expected.append(row)
            steps = 0
    assert boundaries.limited(boundaries.ends_after(np.array(flags)), limit).tolist() == expected


def test_d4rl_extras_and_defaults(tmp_path):
    steps = d4rl(7, 1) | {"timeouts": marks(7, 4), "rewards": np.ones((7, 1)), "infos/qpos": np.ones((7, 2))}
    steps |= {"next_observations": np.zeros((7, 2)), "obs2": np.zeros((7, 2))}
    writers.write_hdf5(
        tmp_path / "a.hdf5", steps | {"metadata/policy/bias": np.ones(7), "metadata/name": "SAC"}
    )
    assert lengths_of(tmp_path) == [2, 3, 2]
    assert_same(open_dataset(tmp_path)[1], {name: array[2:5] for name, array in steps.items()})
    defaults = defaults_of(open_dataset(tmp_path))
    assert (defaults.inputs, defaults.outputs) == (("observations",), ("actions",))
    assert "truncated" in defaults.notes[0]
    assert lengths_of(tmp_path, end_flags="timeouts") == [5, 2]
    assert lengths_of(tmp_path, end_flags="none", max_steps="3") == [3, 3, 1]


def test_next_observations_reveal_unflagged_timeouts(tmp_path):
    arrays = d4rl(12, 2)
    arrays["next_observations"] = arrays["observations"] + 1 + marks(12, 2, 7)[:, None]
    writers.write_hdf5(tmp_path / "a.hdf5", arrays)
    assert lengths_of(tmp_path) == [3, 5, 4]
    assert lengths_of(tmp_path, cut_at_jumps="false") == [3, 9]
    writers.write_hdf5(tmp_path / "b.hdf5", arrays | {"next_observations": np.zeros((12, 2))})
    with pytest.warns(StreamtrainWarning, match="shuffled"):
        assert lengths_of(tmp_path / "b.hdf5") == [3, 9]


def test_ambiguous_ends_name_the_option(tmp_path):
    for name, arrays in {"long": d4rl(2500), "short": d4rl(20), "some": d4rl(20, 2)}.items():
        writers.write_hdf5(tmp_path / f"{name}.hdf5", arrays)
    with pytest.raises(StreamtrainError, match=r"long\.hdf5.*--format-options max_steps=N"):
        open_dataset(tmp_path / "long.hdf5")
    assert lengths_of(tmp_path / "long.hdf5", max_steps="1000") == [1000, 1000, 500]
    with pytest.warns(StreamtrainWarning, match="max_steps=N"):
        assert lengths_of(tmp_path / "short.hdf5") == [20]
    assert "max_steps=N" in defaults_of(open_dataset(tmp_path / "some.hdf5")).notes[0]
    assert lengths_of(tmp_path / "some.hdf5", max_steps=10) == [3, 10, 7]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("stem", "done"),
    [
        ("episode_{}", (5,)),
        ("episode_{}", (2,)),
        ("{}", (2, 5)),
        ("ep{}/data", (1, 3)),
        ("pick{}", (1, 2, 4, 5)),
    ],
)
def test_files_of_one_episode_with_a_done_column_are_not_detected_as_flat(tmp_path, kind, stem, done):
    for number in range(2):
        WRITERS[kind](
            tmp_path / f"{stem.format(number)}.{kind}", writers.plain_episode(6) | {"done": marks(6, *done)}
        )
    assert open_dataset(tmp_path).episode_keys == [f"{stem.format(number)}.{kind}" for number in range(2)]


def test_several_files_with_a_bad_and_a_foreign_one(tmp_path):
    for name in ("train", "val"):
        writers.write_npz(tmp_path / f"{name}.npz", writers.plain_episode(6) | {"done": marks(6, 2, 5)})
    splits = {"train": ["train.npz/0", "train.npz/1"], "val": ["val.npz/0", "val.npz/1"]}
    assert open_dataset(tmp_path).loader.list_splits() == splits
    writers.write_npz(tmp_path / "stats.npz", {"mean": np.ones(3)})
    (tmp_path / "more.hdf5").write_bytes(writers.LFS_POINTER)
    with pytest.warns(StreamtrainWarning, match=r"stats\.npz"):
        dataset = open_dataset(tmp_path)
    assert dataset.episode_keys == ["more.hdf5", *splits["train"], *splits["val"]]
    assert len(dataset["val.npz/1"]["action"]) == 3
    with pytest.raises(StreamtrainError, match=r"more\.hdf5 is a Git LFS pointer"):
        dataset[0]


def test_pickled_list_of_transitions(tmp_path):
    steps = [
        {"obs": {"arm": np.full(2, row)}, "action": np.ones(2), "done": row == 2, "info": {"x": [0] * row}}
        for row in range(5)
    ]
    writers.write_pickle(tmp_path / "demos.pkl", steps)
    assert [episode["obs/arm"][:, 0].tolist() for episode in open_dataset(tmp_path)] == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"timeouts": marks(5)}, {}, r"a\.npz: field 'timeouts' has the shape \[5\]"),
        ({"terminals": np.ones((8, 4))}, {}, r"'terminals' has the shape \[8, 4\]"),
        ({"episode_ends": np.array([5, 3])}, {}, "'episode_ends' does not cut"),
        ({"episode_ends": np.array([3, 9])}, {}, "'episode_ends' does not cut"),
        ({"observations": np.ones((5, 2))}, {}, r"a\.npz: field 'observations' has 5 rows"),
        ({}, {"max_steps": "0"}, "whole number above 0"),
        ({}, {"end_flags": "terminal"}, "Did you mean terminals"),
        ({}, {"cut_at_jumps": True}, "needs observations and next_observations"),
    ],
)
def test_errors_name_their_cause(tmp_path, change, options, message):
    writers.write_npz(tmp_path / "a.npz", d4rl(8, 3) | change)
    with pytest.raises(StreamtrainError, match=message):
        read_every_field(tmp_path, **options)


@pytest.mark.parametrize("memory", [0, 2**20])
@pytest.mark.parametrize("kind", ["NPZ", "pkl"])
def test_a_file_is_unpacked_once_however_little_room_there_is(tmp_path, monkeypatch, kind, memory):
    arrays = d4rl(40, *range(3, 40, 4)) | {"big_endian": np.arange(40, dtype=">i2")}
    WRITERS[kind](tmp_path / f"a.{kind}", arrays)
    spill._cache.clear()
    monkeypatch.setattr(spill, "MEMORY_BYTES", memory)
    monkeypatch.setattr(spill, "DISK_BYTES", 0)
    owner, name = (pickle_records, "read_pickle") if kind == "pkl" else (npz._ZippedColumn, "blocks")
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    episodes = list(open_dataset(tmp_path))
    assert len(calls) == (1 if kind == "pkl" else len(arrays))
    assert spill._cache.store.memory <= memory
    for field, array in arrays.items():
        np.testing.assert_array_equal(np.concatenate([episode[field] for episode in episodes]), array)


def test_unpacked_files_are_evicted_but_their_columns_stay_readable(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "MEMORY_BYTES", 0)
    monkeypatch.setattr(spill, "DISK_BYTES", 1000)
    for number in range(12):
        writers.write_pickle(tmp_path / f"part{number}.pkl", d4rl(20, 9) | {"actions": np.full(20, number)})
    loader = open_dataset(tmp_path).loader
    held = [loader.load(f"part{number}.pkl/1") for number in range(12)]
    assert len(spill._cache.files) <= 3
    assert [episode["actions"][0] for episode in held] == list(range(12))
