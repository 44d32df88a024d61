import gymnasium
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from tests.envs.toy_envs import demos
from tests.runtime.toy_policies import Ramp


class Follower(gymnasium.Env):
    """Its state is the last position that was commanded."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return action[:1], 0.0, False, False, {}


def commands(tmp_path, policy, **options):
    result = st.rollout(
        policy, Follower, episodes=1, horizon=14, workers=0, save_episodes=tmp_path, **options
    )
    return result, st.open_dataset(tmp_path)[0]["action"]


@pytest.mark.parametrize(("latency", "steps"), [(0, 0), (100, 1), (101, 2), (400, 4)])
def test_overlapping_plans_leave_no_step_without_an_action(tmp_path, latency, steps):
    result, actions = commands(tmp_path, Ramp(rate=10), latency=latency)
    assert actions[:, 0].tolist() == list(range(1, 15))
    assert result["held_steps"] == 0 and result["latency"]["steps"] == steps


def test_a_plan_that_takes_more_than_half_a_chunk_leaves_gaps(tmp_path):
    result, actions = commands(tmp_path, Ramp(rate=10), latency=600)
    assert np.flatnonzero(actions[:, 1] == 0).tolist() == [8, 9, 12, 13] and result["held_steps"] == 4


def test_waiting_holds_the_robot_and_hides_those_steps_from_the_policy(tmp_path):
    policy = Ramp(remembers=True)
    result, actions = commands(tmp_path, policy, latency=100, rate=20, overlap=False)
    assert actions[:, 0].tolist() == [1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 8, 8, 9, 10]
    assert result["held_steps"] == 4 and policy.seen == list(range(10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latency": 100}, "Give --rate"),
        ({"latency": 800, "rate": 10}, "every action would be late"),
        ({"latency": -1}, "from 0"),
        ({"latency": float("nan")}, "from 0"),
        ({"latency": 1, "rate": 0}, "above 0"),
        ({"overlap": False}, "need --latency"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(st.StreamtrainError, match=message):
        commands(tmp_path, Ramp(), **options)


def test_the_command_takes_the_latency_and_the_rate(fit, capsys):
    run = fit(demos(), memory="none", chunk=4).run_dir
    flags = ["--env", "tests.envs.toy_envs:Line", "--episodes", "1", "--workers", "0", "--latency", "100"]
    assert main(["rollout", str(run), *flags, "--rate", "20", "--no-overlap"]) == 0
    output = capsys.readouterr().out
    assert "plans 2 step(s) late, waiting" in output and "2 step(s) without an action" in output
