import json
import time
from dataclasses import replace

import av
import gymnasium
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.envs.mapping import to_action
from streamtrain.envs.results import wilson_interval
from tests.envs.toy_envs import Guess, Homing, Line, demos
from tests.episodes import write_npz


def roll(policy=None, env=Line, **settings):
    return st.rollout(policy or Homing(), env, **{"episodes": 10, "seed": 0, "workers": 0} | settings)


def column(result, name):
    return [outcome[name] for outcome in result["outcomes"]]


def test_success_return_and_length_come_with_intervals():
    result = roll(stop_on_success=True, parallel=3)
    assert column(result, "length") == [1, 2, 3, 4, 5, 6, 7, 8, 8, 8]
    assert (result["success_rate"], result["mean_return"], result["mean_length"]) == (0.8, -5.2, 5.2)
    assert result["success_interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert -7.5 < result["return_interval"][0] < -5.2 < result["return_interval"][1] < -3
    assert wilson_interval(100, 100) == pytest.approx([0.963, 1], abs=1e-3)
    json.dumps(result)


def test_each_episode_has_a_state_of_its_own():
    result = roll(Homing(lazy=4), episodes=30, parallel=4, stop_on_success=True)
    assert column(result, "success") == ([True] * 4 + [False] * 6) * 3


def test_a_horizon_and_several_named_measures():
    result = roll(horizon=3, success=["near=distance<2.5", "is_success", "short=length<=3", "return>-2"])
    rates = {name: measure["rate"] for name, measure in result["measures"].items()}
    assert rates == {"near": 0.5, "is_success": 0.3, "short": 1, "return>-2": 0}
    assert result["success_rate"] == 0.5


def test_a_measure_that_the_environment_never_gives_is_named():
    with pytest.warns(UserWarning, match="never gave 'solved'.*is_success"):
        assert roll(success="solved")["success_rate"] == 0


def test_several_environments_and_an_id_registered_only_here():
    gymnasium.register("Line-v0", Line)
    result = roll(
        env={"default": "Line-v0", "short": lambda: gymnasium.wrappers.TimeLimit(Line(), 2)}, workers=1
    )
    assert {name: each["success_rate"] for name, each in result["environments"].items()} == {
        "default": 0.8,
        "short": 0.2,
    }


@pytest.mark.long
def test_a_sampling_policy_gives_the_same_results_for_any_number_of_workers(fit):
    small = {"flow_units": 8, "flow_blocks": 1, "flow_steps": 2}
    policy = st.load_policy(fit(demos(), outputs="action:flow", chunk=3, execute=2, **small).run_dir)
    results = [
        roll(policy, workers=workers, parallel=4, success="distance<3.3", stop_on_success=True)
        for workers in (0, 1, 3)
    ]
    assert results[0] == results[1] == results[2]
    assert len(set(column(results[0], "length"))) > 1


@pytest.mark.parametrize("workers", [1, 2])
def test_declared_errors_and_crashes_are_counted_and_spare_the_other_episodes(workers):
    faults = {1: "error", 4: "crash", 6: "nan"}
    result = roll(
        env_options={"faults": faults},
        env_errors="RuntimeError",
        workers=workers,
        parallel=4,
    )
    assert (result["errors"], result["crashes"]) == (2, 1)
    assert column(result, "success") == [seed < 8 and seed not in faults for seed in range(10)]
    assert column(result, "length") == [8, 2, 8, 8, 2, 8, 3, 8, 8, 8]
    assert "joints flew apart" in column(result, "error")[1] and "SIGKILL" in column(result, "error")[4]


def test_a_process_that_is_killed_once_changes_no_result(tmp_path):
    result = roll(env_options={"faults": {5: "crash once"}, "marker": tmp_path / "killed"}, workers=2)
    assert result["restarts"] == 1
    assert result["outcomes"] == roll()["outcomes"]


def test_a_simulator_that_hangs_times_out():
    result = roll(env_options={"faults": {2: "hang"}}, workers=1, load_timeout=1, episodes=4)
    assert column(result, "success") == [True, True, False, True]


def test_an_undeclared_error_names_the_seed_and_the_flag():
    with pytest.raises(
        st.StreamtrainError, match=r"(?s)seed 3.*toy_envs.py.*flew apart.*--env-errors UnstableError"
    ):
        roll(env_options={"faults": {3: "error"}}, workers=1)


def test_observations_are_mapped_to_fields():
    nested = {"env_options": {"nested": True}}
    assert roll(Homing("obs/x"))["success_rate"] == 0.8
    assert roll(Homing("x"), observations="x=arm/state[1]", **nested)["success_rate"] == 0.8
    assert (
        roll(Homing("x", goal=True), observations="x=observation/arm/state[1]", **nested)["success_rate"]
        == 0.8
    )
    with pytest.raises(
        st.StreamtrainError, match=r"takes x \[1\].*observation/arm/state \[2\].*--observations"
    ):
        roll(Homing("x"), **nested)
    with pytest.raises(st.StreamtrainError, match=r"has shape \(2,\)"):
        roll(Homing("obs/arm/state"), **nested)


def test_goals_come_from_the_ends_of_episodes_in_turn(tmp_path):
    goals = write_npz(tmp_path / "goals", [{"observation": np.array([[9.0], [end]])} for end in (0, 20)])
    assert column(roll(Homing(goal=True), goals=goals, episodes=4), "success") == [True, False, True, False]
    with pytest.raises(st.StreamtrainError, match="--goals"):
        roll(Homing(goal=True))


def test_outputs_become_actions_that_the_space_accepts():
    spaces, outputs = gymnasium.spaces, {"arm": np.array([3.0, -0.5]), "action/grip": np.array(1)}
    assert to_action(outputs, spaces.Box(-1, 1, (3,)), "arm,action/grip").tolist() == [1, -0.5, 1]
    space = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2))
    assert to_action(outputs, space, None) in space
    with pytest.raises(st.StreamtrainError, match="categorical"):
        to_action({"action": np.array(0.4)}, spaces.Discrete(2), None)
    with pytest.raises(st.StreamtrainError, match="has 2 value"):
        to_action(outputs, spaces.Box(-1, 1, (3,)), "arm")


def test_saved_episodes_are_a_dataset(tmp_path):
    roll(save_episodes=tmp_path / "played", episodes=3, stop_on_success=True, workers=1)
    episode = st.open_dataset(tmp_path / "played")[2]
    assert episode["observation"].ravel().tolist() == [3, 2, 1]
    assert episode["action"].ravel().tolist() == [-1, -1, -1]
    assert (episode["truncated"].tolist(), episode["terminated"].any()) == ([False, False, True], False)
    with pytest.raises(st.StreamtrainError, match="not empty"):
        roll(save_episodes=tmp_path / "played")


def test_videos_skip_frames(tmp_path):
    result = roll(videos=2, frame_skip=4, out=tmp_path, workers=1)
    assert len(result["videos"]) == 2
    with av.open(result["videos"][1]) as video:
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode()]
    assert shades == pytest.approx([0, 80, 160], abs=4)


def test_live_rendering_shows_one_episode_at_a_time(tmp_path):
    roll(render=True, episodes=2, env_options={"marker": tmp_path / "shown"}, workers=2)
    assert (tmp_path / "shown").read_text().split() == ["0"] * 8 + ["1"] * 8


@pytest.mark.long
def test_the_command_prints_only_json(fit, tmp_path, capfd):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(8, 200, 4)).astype(np.float32) * [0.5, 0.5, 0.05, 0.5]
    episodes = [{"obs": rows, "actions": (rows @ [0.5, 1, 10, 2] > 0).astype(int)} for rows in states]
    run = fit(episodes, memory="none", updates=300, learning_rate=0.02, epoch_updates=100).run_dir
    (tmp_path / "make.py").write_text(
        "import gymnasium\ndef noisy():\n print('chatter')\n return gymnasium.make('CartPole-v1')"
    )
    capfd.readouterr()
    envs = ["CartPole-v1", f"{tmp_path}/make.py:noisy"]
    assert main(["rollout", str(run), "--env", *envs, "--episodes", "4", "--json"]) == 0
    printed = capfd.readouterr()
    assert "chatter" in printed.err
    result = json.loads(printed.out)
    assert (result["episodes"], result["success_rate"], result["mean_return"]) == (4, 1, 500)
    assert result["environments"]["noisy"]["outcomes"] == result["outcomes"]
    assert "Rollouts after training" in (run / "report.html").read_text()
    for flags, message in (
        [["--env", "CartPol-v1"], "CartPole"],
        [[], "--env ID"],
        [["--env", "CartPole-v1", "--success", "a>b"], "--success"],
    ):
        assert main(["rollout", str(run), *flags]) == 2
        error = capfd.readouterr().err
        assert message in error and "Traceback" not in error


def test_the_policys_noise_is_independent_of_the_environments_randomness():
    class Coin(Homing):
        def _step(self, observations, state):
            return {"action": observations["action (noise)"] - 0.5}, state

    policy = Coin()
    policy.signature = replace(
        policy.signature,
        outputs=(replace(policy.signature.outputs[0], noise_distribution="uniform", noise_shape=(1,)),),
    )
    assert roll(policy, Guess, episodes=400)["success_rate"] == pytest.approx(0.5, abs=0.1)


def test_each_episode_has_global_generators_of_its_own():
    setups = [{"workers": 0}, {"workers": 2}, {"workers": 1, "parallel": 1}]
    returns = [column(roll(env=Guess, env_options={"legacy": True}, **setup), "return") for setup in setups]
    assert returns[0] == returns[1] == returns[2]
    assert len(set(returns[0])) == 10


def test_an_environment_that_ignores_the_seed_of_reset_is_still_seeded():
    class IgnoresSeed(Guess):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    class Right(Homing):
        def _step(self, observations, state):
            return {"action": np.ones_like(state[0])}, state

    assert (
        roll(Right(), IgnoresSeed, episodes=30, parallel=2)["outcomes"]
        == roll(Right(), Guess, episodes=30)["outcomes"]
    )


def test_a_time_limit_is_for_one_step_even_in_a_replay():
    class Slow(Line):
        def step(self, action):
            time.sleep(0.2)  # the six steps of a replay exceed the limit together
            if (self.seed, self.steps) == (0, 6):
                time.sleep(600)
            return super().step(action)

    assert column(roll(env=Slow, episodes=2, workers=1, load_timeout=1), "success") == [False, True]


def test_a_horizon_replaces_a_factorys_time_limit():
    assert roll(env=lambda: gymnasium.wrappers.TimeLimit(Line(), 2), horizon=5)["mean_length"] == 5


def test_a_run_with_a_custom_layer_can_be_rolled_out(fit, tmp_path):
    (tmp_path / "own.py").write_text(
        "import keras\n"
        "class Back(keras.Layer):\n"
        "    def call(self, x): return -x\n"
        "def build(blueprint): return blueprint.model(Back()(blueprint.vectors['observation']))\n"
    )
    assert roll(fit(demos(), f"{tmp_path}/own.py:build").run_dir)["episodes"] == 10


@pytest.mark.parametrize("kind", [gymnasium.error.DependencyNotInstalled, ModuleNotFoundError])
def test_the_error_for_a_missing_package_does_not_suggest_env_errors(kind):
    class MissingPackage(Line):
        def step(self, action):
            raise kind("no pygame")

    with pytest.raises(st.StreamtrainError, match=r"no pygame$"):
        roll(env=MissingPackage)
