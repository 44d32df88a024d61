import itertools
import runpy
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf

import streamtrain as st
from benchmarks.harness.tasks import TAXI, Cue, Lock, lock_guide
from streamtrain.algorithms import Callback
from streamtrain.algorithms.dqn import DoubleQ
from streamtrain.algorithms.options import DqnOptions
from streamtrain.algorithms.replay import Traces
from streamtrain.envs.action_source import ActionChooser, ActionSource
from streamtrain.models.binding import own_signature
from streamtrain.training.building import BuiltModel
from streamtrain.training.objective import REAL, TARGET
from tests.algorithms.toy_envs import QUICK, Echo, history, score


@pytest.mark.parametrize("decay", [0, 0.7])
def test_targets_are_the_target_networks_value_of_the_online_networks_choice(decay):
    keras.utils.set_random_seed(0)
    x = keras.Input((None, 2), name="observation")
    model = keras.Model(x, {"action": keras.layers.GRU(3, return_sequences=True)(x)})
    objective = DoubleQ(
        BuiltModel(model, own_signature(model), False, True, None, None, None),
        DqnOptions(discount=0.9, trace_decay=decay),
    )
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    observations, rewards, actions = (
        rng.normal(size=(3, 5, 2)).astype("f"),
        rng.normal(size=(3, 5)),
        rng.integers(3, size=(3, 5)),
    )
    # Three episodes: terminated, truncated, and a terminated demo that has no final observation.
    real, terminated = np.arange(5) < np.array([[4], [5], [3]]), np.zeros((3, 5), bool)
    terminated[[0, 2], 2] = True
    batch = {
        "observation": observations,
        "reward": rewards,
        "executed_action": actions,
        "terminated": terminated,
    }
    batch |= {REAL: real, TARGET: real & (np.arange(5) >= 1)}
    terms, _ = objective({name: tf.constant(values) for name, values in batch.items()}, training=True)
    online, target = (network(observations)["action"].numpy() for network in (model, objective.target))
    places = [(0, 1), (0, 2), (1, 1), (1, 2), (1, 3), (2, 1), (2, 2)]

    def returned(row, t):
        if terminated[row, t]:
            return rewards[row, t]
        ahead = target[row, t + 1, online[row, t + 1].argmax()]
        further = returned(row, t + 1) if (row, t + 1) in places else ahead
        return rewards[row, t] + 0.9 * ((1 - decay) * ahead + decay * further)

    expected = [returned(*place) for place in places]
    assert (online.argmax(-1) != target.argmax(-1))[1, 2:].any()
    np.testing.assert_allclose(terms["q_target"].values, expected, atol=1e-6)
    np.testing.assert_allclose(
        terms["q_value"].values, [online[row, t, actions[row, t]] for row, t in places], atol=1e-6
    )


@pytest.mark.long
@pytest.mark.parametrize(("env", "least"), [("CartPole-v1", 150), ("Acrobot-v1", -250)])
def test_it_learns_from_rewards_that_only_the_episodes_end_changes(tmp_path, env, least):
    settings = {"memory": "none", "steps": 40_000, "update_every": 16, "workers": 0, "rollout_at": [0]}
    run = st.dqn(env, run_dir=tmp_path / "run", rollout_episodes=1, quiet=True, **settings)
    assert st.rollout(run, episodes=5, workers=0)["mean_return"] > least


def test_a_random_action_is_kept_for_some_steps_while_it_is_legal():
    env = gymnasium.make(TAXI)
    chooser = ActionChooser(ActionSource(noise=0.1, longest_repeat=5), None, env, 0, None)
    masks = np.random.default_rng(0).random((3000, 6)) < 0.9
    masks[:, 0] = True
    actions = [chooser.choose({"action": np.int64(0)}, 0, {"action_mask": it}).executed for it in masks]
    assert masks[np.arange(3000), actions].all()
    runs = [len(list(steps)) for action, steps in itertools.groupby(actions) if action]
    assert 0.2 < np.mean(np.array(runs) > 1) < 0.5


def test_traces_sample_every_step_equally_with_its_burn_in_and_next_observation():
    lengths = {"short": 2, "long": 20, "demonstration 0": 6}
    counts = {key: np.zeros(steps + 1) for key, steps in lengths.items()}
    for segment in Traces(lengths, window=4, lead=3, final=True).draw(37_000, np.random.default_rng(0)):
        assert segment.lead == min(3, segment.start + segment.lead)
        counts[segment.key][segment.start + segment.lead : segment.stop - 1] += 1
    for key in ("short", "long"):
        np.testing.assert_allclose(counts[key][:-1], 4000, rtol=0.06)
    assert counts["demonstration 0"].nonzero()[0].max() == 4  # it has no final observation


@pytest.mark.parametrize(("memory", "least", "most"), [("gru", 1, 1), ("none", 0.3, 0.7)])
@pytest.mark.long
def test_a_cue_is_remembered_only_with_memory(tmp_path, memory, least, most):
    def env():
        return Cue(delay=3)

    settings = {"steps": 2000, "explore_steps": 1000, "target_period": 20, "learning_rate": 0.01}
    run = st.dqn(env, run_dir=tmp_path / "run", memory=memory, **QUICK | settings)
    assert least <= score(run, env, "success_rate") <= most


@pytest.mark.usefixtures("real_plots")
def test_a_guide_is_recorded_fades_and_its_wins_are_not_the_agents(tmp_path):
    class Counting(Callback):
        wins = guided = 0

        def on_episode_end(self, episode, result):
            assert episode["guided"].sum() == result["guided_steps"]
            self.guided += result["guided_steps"]
            self.wins += bool(result["success"] and not result["guided_steps"])

    def lock():
        return Lock(digits=8)

    counting = Counting()
    settings = {
        "steps": 8000,
        "explore_steps": 500,
        "target_period": 10,
        "learning_rate": 0.01,
        "discount": 0.8,
        "round_steps": 128,
        "update_every": 8,
    }
    run = st.dqn(
        lock,
        lock_guide,
        run_dir=tmp_path / "run",
        memory="none",
        streak=15,
        callbacks=[counting],
        **QUICK | settings,
    )
    first, *_, last = history(run)
    assert (last["guided_steps"], last["unaided_wins"]) == (counting.guided, counting.wins)
    assert last["guide_chance"] < 0.75 * first["guide_chance"] and last["steps"] < 8000
    agreements = [row["agreement"] for row in history(run) if "agreement" in row]
    assert agreements[0] < agreements[-1] <= 1
    assert score(run, lock, "success_rate") == 1


def test_the_replay_is_bounded_and_demonstrations_teach_by_themselves(tmp_path):
    st.collect(Echo, tmp_path / "demos", episodes=40, workers=0)
    settings = {
        "epsilon": 0,
        "explore_steps": 0,
        "replay_steps": 30,
        "round_steps": 6,
        "update_every": 1,
        "discount": 0,
    }
    run = st.dqn(
        Echo,
        dataset=tmp_path / "demos",
        run_dir=tmp_path / "run",
        episodes=30,
        memory="none",
        learning_rate=0.01,
        **QUICK | settings,
    )
    assert [path.name for path in sorted((run / "replay").iterdir())] == [
        f"episode_{n:06}.npz" for n in range(25, 30)
    ]
    assert score(run, Echo) == 6


@pytest.mark.long
def test_the_workflow_example_covers_its_graph(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["workflow_graph.py", str(run := tmp_path / "run")])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "workflow_graph.py", run_name="__main__")
    *_, stop, path = capsys.readouterr().out.splitlines()
    assert "full coverage" in stop or "saturation" in stop
    assert path.startswith("start") and path.endswith("ordered")
    first, *_, last = history(run)
    assert last["paths"] > first["paths"] and last["steps"] < 20_000
    assert st.load_policy(run, checkpoint="skilled")({"observation": 0})["action"] in range(14)
