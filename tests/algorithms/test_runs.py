"""What online training shares with `fit`: resuming, signals, callbacks, input checks and networks."""

import json
import signal

import gymnasium
import numpy as np
import pytest

import streamtrain as st
from streamtrain.algorithms import Callback
from streamtrain.cli.main import main
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from tests.algorithms.toy_envs import QUICK, Aim, Echo, aim_expert, history
from tests.processes import wait_until

SMALL = QUICK | {"memory": "none", "round_steps": 30, "steps": 300, "checkpoint_every": 7}
CASES = {
    "dagger": {"env": Aim, "expert": aim_expert, "round_updates": 5},
    "ppo": {"env": Aim, "inputs": ["observation/target", "observation/idle"], "passes": 3, "batch_size": 4},
    "dqn": {
        "env": Echo,
        "batch_size": 3,
        "guide": lambda shown: shown,
        "learn_after": 0,
        "replay_steps": 60,
        "target_period": 4,
        "update_every": 8,
    },
}


class Failing(Callback):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == self.at:
            raise MemoryError


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long
def test_a_run_that_fails_and_is_resumed_with_other_workers_ends_the_same(tmp_path, name):
    learn, settings = getattr(st, name), SMALL | CASES[name]
    whole = learn(run_dir=tmp_path / "whole", **settings)
    with pytest.raises(MemoryError):
        learn(run_dir=tmp_path / "parts", callbacks=[Failing(at=27)], **settings)
    parts = learn(run_dir=tmp_path / "parts", resume=True, **settings | {"workers": 2})
    np.testing.assert_equal(*(Checkpoints(RunFolder.open(run)).load().arrays for run in (parts, whole)))
    assert history(parts) == history(whole)
    assert sorted(path.name for path in (parts / "replay").iterdir()) == sorted(
        path.name for path in (whole / "replay").iterdir()
    )
    with pytest.raises(st.StreamtrainError, match="--round-steps was 30, now 31"):
        learn(run_dir=parts, resume=True, **settings | {"round_steps": 31})


@pytest.mark.long
def test_ctrl_c_saves_model_and_replay_and_the_command_resumes(python, tmp_path, capsys):
    run, config = tmp_path / "run", tmp_path / "dqn.yaml"
    config.write_text(
        "env: CartPole-v1\nlearn-after: 0\nround_steps: 128\nmemory: none\nrollout_episodes: 2\n"
    )
    with python.start_command("dqn", "--config", config, "--run-dir", run, "--steps", 10**7) as process:
        wait_until(lambda: len(list(run.glob("replay/episode_*"))) >= 30 or process.poll() is not None, 240)
        process.send_signal(signal.SIGINT)
        output = "".join(process.communicate(timeout=240))
    assert process.returncode == 130 and f"streamtrain dqn --resume --run-dir {run}" in output, output
    assert "loss nan" not in output
    counters = json.loads((run / "run.json").read_text())["counters"]
    kept = {path: path.read_bytes() for path in (run / "replay").iterdir()}
    assert len(kept) == counters["episodes"] and counters["update"] > 0
    assert main(["fit", "--resume", "--run-dir", str(run)]) == 2
    assert "streamtrain dqn" in capsys.readouterr().err
    assert main(["dqn", "--resume", "--run-dir", str(run), "--steps", str(counters["steps"] + 100)]) == 0
    assert all(path.read_bytes() == content for path, content in kept.items())
    assert history(run)[-1]["replay_steps"] == history(run)[-1]["steps"] >= counters["steps"] + 100
    assert all((run / name).exists() for name in ("report.html", "twin.keras", "model.keras", "config.yaml"))
    assert set(json.loads((run / "run.json").read_text())["best"]) == {"success", "return"}
    assert main(["evaluate", str(run)]) == 0
    assert st.export(run, "onnx", tmp_path / "onnx")["check"]["real"]


def test_callbacks_control_the_run(tmp_path):
    class Steering(Callback):
        columns = ("seen",)
        begun = seen = 0

        def on_episode_end(self, episode, result):
            self.seen += 1
            self.log(seen=self.seen)

        def on_train_batch_begin(self, batch, logs=None):
            self.begun += 1
            if self.begun % 2:
                self.skip_update()

        def on_epoch_end(self, epoch, logs=None):
            if epoch == 1:
                self.learning_rate, self.target_period = 0.5, 1000
                self.save_milestone("early")
            if epoch == 6:
                self.stop()

    steering = Steering()
    settings = SMALL | CASES["dqn"] | {"learning_rate": 0.001, "schedule": "constant"}
    run = st.dqn(run_dir=tmp_path / "run", callbacks=[steering], keep_checkpoints=1, **settings)
    rows, checkpoints = history(run), Checkpoints(RunFolder.open(run))
    assert (len(rows), rows[-1]["update"], rows[-1]["seen"]) == (7, steering.begun // 2, rows[-1]["episodes"])
    assert [row["learning_rate"] for row in rows[1:3]] == pytest.approx([0.001, 0.5])
    early, last = checkpoints.load("early"), checkpoints.load()
    assert early.update == rows[1]["update"] < last.update
    np.testing.assert_equal(early.arrays["objective"], last.arrays["objective"])  # the target network


def test_a_plateau_ends_the_run(tmp_path):
    settings = {"learning_rate": 1e-12, "patience": 2, "rollout_every": 3, "steps": 100_000}
    assert history(st.ppo(run_dir=tmp_path / "run", **SMALL | CASES["ppo"] | settings))[-1]["update"] == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ppo"], "give an environment"),
        (["ppo", "--env", "CartPole-v1", "--discount", "1.5"], "--discount must be at most 1"),
        (["ppo", "--env", "CartPole-v1", "--inputs", "observaton"], "Did you mean observation"),
        (["ppo", "--env", "CartPole-v1", "--chunk", "4"], "unknown flag"),
        (["dagger", "--env", "CartPole-v1"], "needs its expert"),
        (["dqn", "--env", "Pendulum-v1"], "needs Discrete actions"),
        (["dqn", "--env", "FrozenLake-v1", "--resume"], "--resume needs --run-dir"),
        (["dqn", "--env", "Blackjack-v1", "--streak", "3"], "does not say what success is"),
    ],
)
def test_bad_input_is_rejected_before_a_folder_is_made(tmp_path, monkeypatch, arguments, message, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*arguments, "--workers", "0"]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


class Lamps(gymnasium.Env):
    """A camera shows which of two lamps is lit, and a dial one of three numbers. Naming each earns 1."""

    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8), dial=gymnasium.spaces.Discrete(3)
    )
    action_space = gymnasium.spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers([2, 3])
        camera = np.zeros((16, 16, 3), np.uint8)
        camera[..., self.answer[0]] = 255
        self.shown = {"camera": camera, "dial": int(self.answer[1])}
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown, float((action == self.answer).sum()), True, False, {}


def own_network(blueprint):
    from keras import layers

    colours = layers.TimeDistributed(layers.GlobalAveragePooling2D())(*blueprint.pictures.values())
    return blueprint.model(layers.Concatenate()([colours, *blueprint.vectors.values()]))


@pytest.mark.long
@pytest.mark.parametrize("name", ["ppo", "dagger"])
def test_cameras_and_multi_discrete_actions_are_learned_by_default_and_custom_networks(tmp_path, name):
    settings = QUICK | {"memory": "none", "round_steps": 100, "steps": 600, "window": 1, "batch_size": 50}
    settings |= {
        "ppo": {"steps": 2200, "units": 16},
        "dagger": {"expert": lambda _, env: env.answer, "model": own_network, "ids": "observation/dial"}
        | {"learning_rate": 0.05, "round_updates": 20},
    }[name]
    run = getattr(st, name)(Lamps, run_dir=tmp_path / "run", **settings)
    assert st.rollout(run, Lamps, episodes=30, workers=0)["mean_return"] == 2
