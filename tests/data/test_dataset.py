import numpy as np
import pytest

import streamtrain as st
from streamtrain.data.columns import ArrayColumn, LazyEpisode
from streamtrain.data.defaults import guess_defaults
from streamtrain.data.fields import FieldSpec, Output
from tests.episodes import Counting, InMemory, collect

VECTOR = FieldSpec((4,), np.dtype("float32"))


def test_a_dataset_shows_its_episodes_and_fields():
    dataset = st.Dataset(Counting([2, 3]))
    assert (len(dataset), dataset.episode_keys) == (2, ["e0", "e1"])
    assert dataset[1]["action"].tolist() == dataset["e1"]["action"].tolist() == [[1000.5], [1001.5], [1002.5]]
    assert repr(dataset) == "Dataset(Counting, 2 episodes, {observation: float32[2], action: float32[1]})"


def test_split_and_sample_are_seeded_and_disjoint():
    dataset = st.Dataset(Counting([1] * 20))
    train, validation = dataset.split(0.9, seed=1)
    assert (len(train), len(validation)) == (18, 2)
    assert sorted(train.episode_keys + validation.episode_keys) == sorted(dataset.episode_keys)
    assert dataset.split(0.9, seed=1)[1].episode_keys == validation.episode_keys
    assert dataset.split(0.9, seed=2)[1].episode_keys != validation.episode_keys
    assert [len(part) for part in dataset.sample(2).split(0.99)] == [1, 1]
    assert len(set(dataset.sample(7, seed=3).episode_keys)) == 7
    with pytest.raises(st.StreamtrainError, match="21 of the 20"):
        dataset.sample(21)


def test_episodes_are_selected_by_their_number_not_their_position():
    class Numbered(st.EpisodeLoader):
        def list_episodes(self):
            return [f"episode_{number}.hdf5" for number in (0, 2, 10, 11)]

        def load(self, key):
            return {"number": [int(key[8:-5])]}

    dataset = st.Dataset(Numbered())
    assert [episode["number"][0] for episode in dataset.select([2, "11"])] == [2, 11]
    for absent in (1, 5):
        with pytest.raises(st.StreamtrainError, match="unknown episode"):
            dataset.select([absent])


def test_only_the_fields_and_rows_in_use_are_read():
    reads = []

    class Spy(ArrayColumn):
        def read_into(self, out, start):
            reads.append((int(self.array[0]), len(out)))
            super().read_into(out, start)

    class Lazy(st.EpisodeLoader):
        def list_episodes(self):
            return ["only"]

        def load(self, key):
            return LazyEpisode({name: Spy(np.full(8, index)) for index, name in enumerate("abc")})

        def format(self, episode):
            return episode | {"d": episode["b"] * 2}

    dataset = st.Dataset(Lazy(), fields=["a", "d"])
    assert collect(dataset, batch_size=1, window=4, workers=0)[0][2] == {"a": [[0] * 4], "d": [[2] * 4]}
    assert set(reads) == {(0, 4), (1, 8)}


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (
            {"obs": np.zeros(6), "action": np.zeros(5)},
            "'obs' has 6 rows, but 'action' has 5.*final observation",
        ),
        ({"obs": np.zeros(2), "action": np.zeros(5)}, "'obs' has 2 rows, but 'action' has 5"),
        ({"obs": [[1], [1, 2]]}, "steps of field 'obs' differ"),
        ({}, "empty"),
        ([1, 2], "must return a dict of arrays, not list"),
    ],
)
def test_a_malformed_episode_is_named_with_its_field(episode, message):
    with pytest.raises(st.StreamtrainError, match=f"'e0'.*{message}"):
        st.Dataset(InMemory([episode]))[0]


@pytest.mark.parametrize(
    ("keys", "message"), [([], "no episodes"), ([1], "strings"), (["a", "a"], "more than once")]
)
def test_bad_keys_are_rejected(keys, message):
    loader = Counting([])
    loader.list_episodes = lambda: keys
    with pytest.raises(st.StreamtrainError, match=message):
        st.Dataset(loader)


def test_an_unknown_field_comes_with_the_nearest_name():
    with pytest.raises(st.StreamtrainError, match=r"'acton'\. Did you mean action"):
        st.Dataset(Counting([2]), fields=["acton"])


def test_default_inputs_never_hold_the_label_the_future_or_the_reward():
    leaks = [
        "action",
        "next_obs/pos",
        "nextState",
        "next.reward",
        "reward",
        "done",
        "timestamp",
        "obs/actions",
    ]
    for inputs in (["obs/pos", "obs/speed"], ["position", "force"]):
        defaults = guess_defaults(dict.fromkeys(leaks + inputs, VECTOR))
        assert (defaults.inputs, defaults.outputs) == (tuple(inputs), ("action",))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b", Output("a/b", "a/b", None, 0, "mse")),
        ("next=a/b@1:l1", Output("next", "a/b", None, 1, "l1")),
        ("a/b[0:3]", Output("a/b[0:3]", "a/b", (0, 3), 0, "mse")),
        ("grip=a/b[-1]@-2:binary", Output("grip", "a/b", (-1, None), -2, "binary")),
        ("choice", Output("choice", "choice", None, 0, "categorical")),
    ],
)
def test_output_specs(text, expected):
    spec = {"a/b": VECTOR, "choice": FieldSpec((), np.dtype("int64"))}
    assert Output.parse(text, spec) == Output.parse(str(expected), spec) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:msee", "mean mse"),
        ("a@x", "cannot read"),
        ("a[7:9]", "nothing"),
        ("a[0-3]", "unknown field"),
        ("a[]", "unknown field"),
    ],
)
def test_bad_output_specs(text, message):
    with pytest.raises(st.StreamtrainError, match=message):
        Output.parse(text, {"a": VECTOR})


def test_claimed_sizes_are_rejected_before_anything_is_allocated(monkeypatch):
    def claiming(*shape):
        return st.Dataset(InMemory([{"x": np.broadcast_to(0.0, shape)}]))

    with pytest.raises(st.StreamtrainError, match="above the limit of 100,000,000"):
        claiming(10**12)[0]
    for read in (lambda dataset: dataset[0], lambda dataset: collect(dataset, workers=0)):
        with pytest.raises(st.StreamtrainError, match=r"'e0'.*above the limit of 8\.0 GiB"):
            read(claiming(10**6, 10**6))
    monkeypatch.setenv("STREAMTRAIN_MAX_BYTES", "2MiB")
    with pytest.raises(st.StreamtrainError, match="STREAMTRAIN_MAX_BYTES"):
        claiming(10**6)[0]


def test_a_broken_field_leaves_the_others_readable():
    episodes = [{"x": np.ones(3), "short": np.ones(2), "ragged": [[1], [1, 2], []]}] * 2
    with pytest.warns(UserWarning, match="'ragged' is left out"):
        assert list(st.Dataset(InMemory(episodes)).spec) == ["x", "short"]
    assert st.Dataset(InMemory(episodes), ["x"])[0]["x"].tolist() == [1, 1, 1]


def test_a_field_that_is_unreadable_in_every_episode_is_left_out():
    with pytest.warns(UserWarning, match="'ragged' is left out"):
        assert list(st.Dataset(InMemory([{"x": np.ones(2), "ragged": [[1], []]}] * 2))[0]) == ["x"]


def test_select_takes_a_single_key_or_number_as_one_episode():
    dataset = st.Dataset(Counting([1] * 13))
    assert dataset.select("12").episode_keys == dataset.select(12).episode_keys == ["e12"]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda dataset: dataset[:2], "cannot be sliced"),
        (lambda dataset: dataset.sample(1.5), "cannot choose 1.5"),
        (lambda dataset: dataset.sample(1, seed=-1), "seed.*not -1"),
        (lambda dataset: dataset.split(0.5, seed=None), "seed.*not None"),
    ],
)
def test_misuse_of_a_dataset_is_explained(use, message):
    with pytest.raises(st.StreamtrainError, match=message):
        use(st.Dataset(Counting([1] * 3)))
