import numpy as np
import pytest

import streamtrain as st
from streamtrain.data.examples import ExampleReader, label_key, reach_key, valid_key
from streamtrain.data.fields import Output
from streamtrain.planning.fields import choose_fields
from streamtrain.settings.definitions import Settings
from tests.episodes import Counting, InMemory


def reader_of(loader, **settings):
    dataset = st.Dataset(loader)
    return choose_fields(dataset, Settings(**settings)).reader(loader, dataset.spec)


def test_a_chunk_holds_the_next_labels_and_their_count():
    columns = reader_of(Counting([4]), chunk=3).open("e0")
    assert (columns[label_key("action")].read()[..., 0] - 0.5).tolist() == [
        [0, 1, 2],
        [1, 2, 3],
        [2, 3, 3],
        [3, 3, 3],
    ]
    assert columns[reach_key("action")].read().tolist() == [3, 3, 2, 1]
    assert (columns[label_key("action")].read(1, 2)[..., 0] - 0.5).tolist() == [[1, 2, 3]]


def test_a_shifted_chunk_is_relative_to_the_current_input():
    settings = {"outputs": "next=observation[0]@1", "chunk": 2, "relative_to": "next=observation[0]"}
    columns = reader_of(Counting([4]), **settings).open("e0")
    assert columns[label_key("next")].read()[:3, :, 0].tolist() == [[1, 2], [1, 2], [1, 1]]
    assert columns[valid_key("next")].read().tolist() == [True, True, True, False]
    assert columns[reach_key("next")].read().tolist() == [2, 2, 1, 0]


def test_a_chunk_stops_at_a_row_that_carries_no_loss():
    class Flagged(InMemory):
        def default_fields(self, spec):
            return type(super().default_fields(spec))(("observation",), ("action",), no_loss="is_last")

    episode = {
        "observation": np.zeros((4, 1)),
        "action": np.array([[1], [2], [3], [np.nan]]),
        "is_last": np.arange(4) == 3,
    }
    columns = reader_of(Flagged([episode]), chunk=3).open("e0")
    assert columns[reach_key("action")].read().tolist() == [3, 2, 1, 0]
    assert columns[label_key("action")].read(0, 3)[..., 0].tolist() == [[1, 2, 3], [2, 3, 3], [3, 3, 3]]


def test_the_goal_is_the_last_frame_of_the_episode_in_any_window():
    goal = reader_of(Counting([9]), goal="observation").open("e0")["goal/observation"]
    assert goal.read(2, 5).tolist() == [[8, -8]] * 3


def test_later_goals_are_future_steps_and_vary_only_in_training():
    reader = reader_of(Counting([50]), goal="observation", goal_frame="later")

    def goals(rng):
        return reader.open("e0", rng)["goal/observation"].read()[:, 0]

    drawn = [goals(np.random.default_rng(seed)) for seed in range(20)]
    assert all((rows[:-1] > np.arange(49)).all() and rows[-1] == 49 for rows in drawn)
    assert len({rows[0] for rows in drawn}) > 10
    assert goals(None).tolist() == goals(None).tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"relative_to": "action=observation"}, r"is \[1\], but observation is \[2\]"),
        ({"relative_to": "action=action"}, "takes an input"),
        ({"relative_to": "acton=observation[0]"}, "Did you mean action"),
        ({"goal": "observaton"}, "Did you mean observation"),
        ({"ids": "action"}, "--ids: unknown input"),
        ({"normalize": "state=none"}, "--normalize: unknown"),
        ({"normalize": "observation=quantile"}, "standard"),
        ({"shift": 4}, "--shift needs an image"),
        ({"execute": 2}, "--execute needs --chunk"),
        ({"ensemble": 0}, "--ensemble needs --chunk"),
        ({"chunk": 2, "execute": 3}, "cannot --execute 3"),
        ({"chunk": 2, "outputs": "action:binary"}, "continuous outputs"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_rejected(fit, settings, message):
    with pytest.raises(st.StreamtrainError, match=message):
        fit(Counting([4, 4]), **settings)


def test_a_shifted_label_is_the_next_row_and_the_last_step_has_none():
    dataset = st.Dataset(Counting([4]))
    output = Output.parse("next=observation[0]@1", dataset.spec)
    columns = ExampleReader(dataset.loader, dataset.spec, ["observation"], [output]).open("e0")
    assert columns[label_key("next")].read().tolist() == [[1], [2], [3], [0]]
    assert columns[label_key("next")].read(1, 2).tolist() == [[2]]
    assert columns[valid_key("next")].read().tolist() == [True, True, True, False]


def test_a_flagged_row_carries_no_loss_and_its_action_is_no_label():
    dataset = st.Dataset(InMemory([{"x": np.ones(4), "action": np.ones(4), "is_last": np.arange(4) == 3}]))
    outputs = [Output.parse(text, dataset.spec) for text in ("action", "later=action@1", "x@1")]
    columns = ExampleReader(dataset.loader, dataset.spec, ["x"], outputs, no_loss="is_last").open("e0")
    assert [columns[valid_key(output.name)].read().sum() for output in outputs] == [3, 2, 3]
