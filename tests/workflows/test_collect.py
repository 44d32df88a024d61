import json
import signal

import gymnasium
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.envs import cartpole
from tests.algorithms.toy_envs import Aim, aim_expert, masked_echo
from tests.envs.toy_envs import Homing, Line
from tests.episodes import defaults_of
from tests.processes import start_command, wait_until


def stored(folder):
    return {path.name: dict(np.load(path)) for path in sorted(folder.glob("episode_*.npz"))}


def test_labels_and_executed_actions_are_both_stored_and_an_episode_replays_from_its_seed(tmp_path):
    result = st.collect(
        "CartPole-v1", tmp_path, expert=cartpole.expert, episodes=6, noise=0.8, horizon=30, seed=5
    )
    episodes, env = stored(tmp_path), gymnasium.make("CartPole-v1")
    assert list(episodes) == [f"episode_{seed:06}.npz" for seed in range(5, 11)]
    for seed, episode in enumerate(episodes.values(), 5):
        seen = [env.reset(seed=seed)[0]]
        for label, action in zip(episode["action"], episode["executed_action"], strict=True):
            assert label == cartpole.expert(None, env)
            observation, _, fallen, _, _ = env.step(action)
            seen.append(observation)
        np.testing.assert_array_equal(episode["observation"], seen)
        assert (episode["terminated"][-1], episode["truncated"][-1]) == (fallen, len(seen) == 31)
        assert not (episode["terminated"] | episode["truncated"])[:-1].any()
    differing = np.concatenate([it["action"] != it["executed_action"] for it in episodes.values()])
    assert differing.mean() == pytest.approx(0.4, abs=0.12)
    assert {bool(it["terminated"][-1]) for it in episodes.values()} == {False, True}
    assert (result["episodes"], result["steps"]) == (6, len(differing))


def test_a_dataset_is_the_same_for_any_worker_count_and_when_it_is_extended(tmp_path):
    st.collect(Aim, tmp_path / "whole", expert=aim_expert, noise=0.2, episodes=7, workers=0)
    for count in (3, 4):
        st.collect(
            Aim, tmp_path / "parts", expert=aim_expert, noise=0.2, episodes=count, workers=2, parallel=3
        )
    np.testing.assert_equal(stored(tmp_path / "parts"), stored(tmp_path / "whole"))
    dataset = st.open_dataset(tmp_path / "parts")
    defaults = defaults_of(dataset)
    assert (sorted(defaults.inputs), defaults.outputs) == (
        ["observation/idle", "observation/target"],
        ("action",),
    )
    assert max(it["action"].max() for it in stored(tmp_path / "parts").values()) == 12
    with pytest.raises(st.StreamtrainError, match="unlike those in"):
        st.collect("CartPole-v1", tmp_path / "parts", episodes=1, workers=0)


def test_random_actions_are_legal_and_the_masks_are_kept(tmp_path):
    assert st.collect(masked_echo, tmp_path, steps=100, noise=0.5, workers=0)["steps"] == 102
    episodes = list(st.open_dataset(tmp_path))
    assert all(it["action_mask"][np.arange(6), it["executed_action"]].all() for it in episodes)
    assert {int(action) for it in episodes for action in it["executed_action"]} == {0, 1, 2, 3}


def test_a_policy_and_an_expert_share_the_steps(tmp_path):
    st.collect(
        Line, tmp_path, expert=lambda _: [0.5], policy=Homing(), expert_share=0.25, episodes=30, workers=0
    )
    steps = {
        name: np.concatenate([it[name] for it in st.open_dataset(tmp_path)])
        for name in stored(tmp_path)["episode_000000.npz"]
    }
    own = np.clip(-steps["observation"], -1, 1)
    np.testing.assert_array_equal(steps["executed_action"], np.where(steps["guided"][:, None], 0.5, own))
    assert (steps["action"] == 0.5).all() and steps["guided"].mean() == pytest.approx(0.25, abs=0.08)


def test_only_successes_are_kept_and_a_broken_episode_never_is(tmp_path):
    options = {"env_options": {"faults": {2: "error", 3: "crash"}}, "env_errors": ["UnstableError"]}
    result = st.collect(
        Line, tmp_path, policy=Homing(), successes_only=True, episodes=8, workers=1, **options
    )
    assert [int(name[8:14]) for name in stored(tmp_path)] == [0, 1, 4, 5, 6, 7, 10, 11]
    assert (result["played"], result["errors"]) == (12, 2)


def test_an_expert_class_is_instantiated_for_each_episode(tmp_path):
    class Counter:
        count = 0

        def __call__(self, observation, info):
            self.count += 1
            return [self.count / 10]

    st.collect(Line, tmp_path, expert=Counter, episodes=3, workers=0, parallel=2)
    actions = [episode["action"][:, 0] for episode in stored(tmp_path).values()]
    np.testing.assert_allclose(actions, [np.arange(1, 9) / 10] * 3)


def test_a_kill_leaves_a_dataset_that_reads_and_extends(tmp_path, capsys):
    flags = ["collect", "--env", "CartPole-v1", "--out", str(tmp_path)]
    with start_command(*flags, "--episodes", 1_000_000) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("episode_*"))) >= 20 or process.poll() is not None)
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL, process.stderr.read()
    before = len(list(st.open_dataset(tmp_path)))
    assert main([*flags, "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 2
    assert len(list(st.open_dataset(tmp_path))) == before + 2


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Line, {}, "--episodes N or --steps N"),
        (Line, {"episodes": 1, "expert_share": 0.5}, "needs both"),
        (Line, {"episodes": 1, "expert": lambda _: [1, 2]}, r"the expert gave \[1, 2\]"),
        (Line, {"episodes": 1, "expert": lambda _: [np.nan]}, r"the expert gave \[nan\]"),
        (Line, {"episodes": 1, "expert": lambda _: 1 / 0}, "(?s)the expert failed.*ZeroDivisionError"),
        (masked_echo, {"episodes": 5, "expert": lambda _: 3}, "rules out"),
        (Aim, {"episodes": 1, "successes_only": True}, "does not say what success is"),
        (Aim, {"episodes": 1, "successes_only": True, "success": "return>1"}, "none of the last 500"),
    ],
)
def test_bad_input_is_named(tmp_path, env, settings, message):
    with pytest.raises(st.StreamtrainError, match=message):
        st.collect(env, tmp_path / "out", workers=0, **settings)
    assert not (tmp_path / "out").exists()


def test_the_writer_takes_steps_or_episodes_and_replaces_nothing(tmp_path):
    first, second = st.EpisodeWriter(tmp_path), st.EpisodeWriter(tmp_path)
    reused = np.zeros(2)
    first.begin({"arm": reused})
    for step in range(3):
        reused += 1
        if step == 1:
            with pytest.raises(
                st.StreamtrainError, match=r"observation/arm appeared, vanished or changed shape at step \d"
            ):
                first.step(0, {"arm": np.zeros(3)})
            with pytest.raises(st.StreamtrainError, match="action must be a NumPy array"):
                first.step(None, {"arm": reused})
        path = first.step(step, {"arm": reused}, reward=1, truncated=step == 2)
    episode = dict(np.load(path))
    assert episode["observation/arm"][:, 0].tolist() == [0, 1, 2, 3]
    assert second.write(episode) != path
    with pytest.raises(st.StreamtrainError, match="'reward' has 2 rows"):
        second.write(episode | {"reward": np.zeros(2)})
    assert [it["action"].tolist() for it in st.open_dataset(tmp_path)] == [[0, 1, 2]] * 2


class Dials(gymnasium.Env):
    """Two dials that start at 0 and 1. Only their highest values are legal."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.MultiDiscrete([2, 3], start=[0, 1])

    def __init__(self, mask):
        self.info = {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        return 0, 0.0, False, False, self.info


@pytest.mark.parametrize(
    "mask", [([0, 1], [0, 0, 1]), [[0, 1, 0], [0, 0, 1]], [[0, 1, 0, 0], [0, 0, 0, 1]], [0, 1, 0, 0, 1]]
)
def test_random_actions_obey_a_multi_discrete_mask_in_each_layout(tmp_path, mask):
    st.collect(lambda: Dials(mask), tmp_path, episodes=1, horizon=20, workers=0)
    assert st.open_dataset(tmp_path)[0]["executed_action"].tolist() == [[1, 3]] * 20
