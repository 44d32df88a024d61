import gymnasium
import numpy as np
import pytest

import streamtrain as st
from streamtrain.algorithms import Callback
from streamtrain.algorithms.advantages import advantages, centred_advantages
from streamtrain.storage.tables import read_csv
from tests.algorithms.toy_envs import QUICK, Aim, Endless, aim_expert, history, masked_echo, score

FAST = QUICK | {"round_steps": 240, "passes": 4, "learning_rate": 0.01, "discount": 0.5}


@pytest.mark.parametrize("terminated", [False, True])
def test_gae_is_the_weighted_mean_of_all_n_step_advantages(terminated):
    rng = np.random.default_rng(0)
    rewards, values, discount, decay = rng.normal(size=7), rng.normal(size=8), 0.9, 0.8

    def n_step(start, stop):
        later = 0 if terminated and stop == 7 else values[stop]
        earned = sum(discount ** (step - start) * rewards[step] for step in range(start, stop))
        return earned + discount ** (stop - start) * later - values[start]

    expected = [
        sum((1 - decay) * decay ** (stop - start - 1) * n_step(start, stop) for stop in range(start + 1, 7))
        + decay ** (6 - start) * n_step(start, 7)
        for start in range(7)
    ]
    np.testing.assert_allclose(advantages(rewards, values, terminated, discount, decay), expected)


@pytest.mark.parametrize(("terminates", "steps"), [(False, 1200), (True, 480)])
def test_value_targets_bootstrap_after_a_truncation_only(tmp_path, terminates, steps):
    settings = FAST | {"gae_lambda": 1, "steps": steps, "env_options": {"terminates": terminates}}
    run = st.ppo(Endless, run_dir=tmp_path / "run", **settings)
    episodes = list(st.open_dataset(run / "replay"))
    assert len(episodes) == 80  # only the latest round is kept
    beyond = np.array([it["value_target"][-1] - it["reward"][-1] for it in episodes])
    assert (beyond == 0).all() if terminates else (beyond > 0.8).all()


def test_masked_actions_are_never_taken_and_the_best_legal_one_is_learned(tmp_path):
    class FirstUpdates(Callback):
        divergences = ()

        def on_train_batch_end(self, batch, logs=None):
            self.divergences += (logs["divergence"],) * (batch == 1)

    first = FirstUpdates()
    run = st.ppo(masked_echo, run_dir=tmp_path / "run", steps=4000, callbacks=[first], **FAST)
    assert max(first.divergences) < 1e-9  # each round trains the policy that collected it
    assert history(run)[0]["entropy"] == pytest.approx((np.log(3) + np.log(4)) / 2, abs=0.1)
    st.export(run, "litert", tmp_path / "litert")
    for policy in (st.load_policy(run), st.load_policy(tmp_path / "litert")):
        for shown in range(3):
            assert policy({"observation": shown, "action_mask": [1, 1, 1, 0]})["action"] == shown
            assert policy({"observation": shown})["action"] in {3}  # a set, since it must be hashable too


@pytest.mark.long
def test_continuous_actions_are_learned_with_memory_and_stay_in_bounds(tmp_path):
    run = st.ppo(Aim, run_dir=tmp_path / "run", steps=5000, memory="gru", **FAST | {"batch_size": 32})
    assert history(run)[0]["return"] < -4 and score(run, Aim) > -1.5
    action = st.load_policy(run)({"observation": {"target": [40], "idle": [0, 0]}})["action"]
    assert action in Aim.action_space


def test_it_starts_from_a_cloned_policy_and_rejects_one_that_does_not_fit(tmp_path, fit):
    st.collect(Aim, tmp_path / "demos", expert=aim_expert, episodes=30, workers=0)
    clone = fit(
        tmp_path / "demos", outputs=["arm=action"], memory="none", updates=100, learning_rate=0.02
    ).run_dir
    settings = {"workers": 0, "rollout_episodes": 40, "rollout_seed": 1_000_000, "steps": 100, "passes": 1}
    run = st.ppo(Aim, run_dir=tmp_path / "run", init_from=clone, **settings)
    before = float(read_csv(run / "rollouts.csv")[0]["mean_return"])
    assert before == pytest.approx(score(clone, Aim), abs=1e-4) and before > -1.5
    for env, changes, message in (
        (Aim, {"init_from": tmp_path / "absent"}, "not a run folder"),
        (Aim, {"init_from": f"{clone}:7"}, "no checkpoint '7'"),
        (Aim, {"init_from": clone, "units": 5}, "leave out --units"),
        (Endless, {"init_from": clone}, "the policy takes observation/"),
    ):
        with pytest.raises(st.StreamtrainError, match=message):
            st.ppo(env, run_dir=tmp_path / "rejected", **settings | changes)
    assert not (tmp_path / "rejected").exists()


class Switches(Aim):
    """Four steps that each show three switches to copy."""

    observation_space = action_space = gymnasium.spaces.MultiBinary(3)

    def show(self):
        self.target = self.np_random.integers(2, size=3, dtype=np.int8)
        return self.target

    def step(self, action):
        assert action in self.action_space
        reward, self.steps = float(np.mean(action == self.target)), self.steps + 1
        return self.show(), reward, self.steps == 4, False, {}


def test_multi_binary_actions_are_learned(tmp_path, capsys):
    run = st.ppo(Switches, run_dir=tmp_path / "run", steps=2500, **FAST | {"quiet": False})
    assert history(run)[0]["entropy"] == pytest.approx(3 * np.log(2), abs=0.15)
    assert score(run, Switches) > 3.5 and "NOT learned" not in capsys.readouterr().out


def test_a_run_that_is_no_better_than_random_actions_says_so(tmp_path, capsys):
    class Indifferent(Endless):
        def step(self, action):
            return super().step(0)

    st.ppo(Indifferent, run_dir=tmp_path / "run", steps=30, **FAST | {"quiet": False})
    assert "never rose clearly above that of random actions (3 at best" in capsys.readouterr().out


def test_a_common_offset_of_the_values_changes_no_advantage():
    rng = np.random.default_rng(0)
    episodes = [{"reward": -np.ones(9), "terminated": np.array([ends])} for ends in (False, True)]
    values = [rng.normal(size=10) for _ in episodes]
    found, shift = centred_advantages(episodes, values, 0.9, 0.8)
    moved, other = centred_advantages(episodes, [it + 40 for it in values], 0.9, 0.8)
    np.testing.assert_allclose(moved, found)
    assert other == pytest.approx(shift - 40) and np.mean(found) == pytest.approx(0)
    np.testing.assert_allclose(found[1], advantages(-np.ones(9), values[1] + shift, True, 0.9, 0.8))


class Corridor(gymnasium.Env):
    """Each step costs 1 until either end is reached, which a random walk hardly ever does in time."""

    observation_space, action_space = gymnasium.spaces.Box(-25, 25, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.position += 2 * action - 1
        return np.float32([self.position]), -1.0, abs(self.position) == 25, False, {}


def test_a_goal_is_found_although_every_step_gives_the_same_reward(tmp_path):
    run = st.ppo(
        Corridor,
        run_dir=tmp_path / "run",
        steps=6000,
        horizon=32,
        round_steps=256,
        learning_rate=0.01,
        **QUICK,
    )
    rounds = history(run)
    assert rounds[0]["return"] == -32 and rounds[-1]["return"] > -30
