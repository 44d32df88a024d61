"""Runs the commands that messages propose, as they are printed."""

import ast
import re
import shlex
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

import streamtrain
from streamtrain.cli.main import COMMANDS, main
from streamtrain.runs.folder import RunFolder
from streamtrain.storage.tables import read_csv
from tests.episodes import random_episodes, write_npz
from tests.processes import wait_until

SMALL = ["--memory", "none", "--units", "8", "--dense", "8", "--workers", "0"]
# How many commands each file proposes. A test in this file runs them, unless another is named.
PROPOSED = {
    "training/session.py": 1,
    "training/advice.py": 1,
    "training/gpu.py": 1,  # tests/cli/test_doctor.py
    "cli/demo.py": 5,  # tests/cli/test_demo.py
    "cli/collect.py": 1,
    "cli/embed.py": 1,
    "workflows/stored_run.py": 1,
    "planning/ros.py": 1,  # tests/formats/test_rosbag.py
}


def test_no_message_proposes_a_command_that_is_not_run_by_a_test():
    command = re.compile(
        rf"(?<!`)streamtrain ({'|'.join(COMMANDS)}) (?!needs)|  streamtrain $|=0 streamtrain"
    )
    root, found = Path(streamtrain.__file__).parent, {}
    for file in root.rglob("*.py"):
        texts = (it.value for it in ast.walk(ast.parse(file.read_text())) if isinstance(it, ast.Constant))
        if count := sum(bool(command.search(text)) for text in texts if isinstance(text, str)):
            found[file.relative_to(root).as_posix()] = count
    assert found == PROPOSED


def proposed(text, name):
    """The arguments of the last command of this name in a text."""
    return shlex.split(re.findall(rf"(?<!`)streamtrain ({name} .*)", text)[-1])


def fit_command(data, *flags):
    return main(["fit", "--episodes-dir", data, "--run-dir", "my run", *SMALL, *flags])


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(write_npz(tmp_path / "my data", random_episodes([6, 9, 7, 8])))


@pytest.mark.parametrize("checkpoints", [[], ["--checkpoint-every", "1"]])
def test_the_advice_after_a_loss_that_is_not_finite_finishes_the_run(data, capsys, checkpoints):
    flags = ["--optimizer", "sgd", "--clip-norm", "0", "--learning-rate", "1e4", "--val-fraction", "0"]
    assert fit_command(data, "--updates", "30", *flags, *checkpoints) == 2
    output = capsys.readouterr()
    assert "finite" in output.err
    assert main(command := proposed(output.out, "fit")) == 0, capsys.readouterr()
    assert ("--resume" in command) == (not checkpoints)  # the checkpoint's weights are finite, but ruined
    assert RunFolder.open(command[command.index("--run-dir") + 1]).record["status"] == "finished"


def test_a_run_that_is_out_of_time_is_resumed_and_exported(data, capsys):
    flags = ["--updates", "100", "--epoch-updates", "50", "--learning-rate", "0.02", "--val-fraction", "0"]
    assert fit_command(data, *flags, "--max-time", "0.001") == 0
    assert main(proposed(capsys.readouterr().out, "fit")) == 0
    assert RunFolder.open("my run").record["status"] == "finished"
    assert main(proposed(capsys.readouterr().out, "export")) == 0


def test_no_export_is_proposed_for_a_policy_that_does_not_match_its_training_episodes(data, capsys):
    assert fit_command(data, "--updates", "1", "--learning-rate", "1e-6", "--val-fraction", "0") == 0
    assert (
        "Do not run it on a robot" in (output := capsys.readouterr().out)
        and "export" not in output.split("verdict")[-1]
    )


@pytest.mark.long
def test_an_interrupted_online_run_is_resumed(python, tmp_path):
    flags = ["--env", "CartPole-v1", "--steps", "6000", "--round-steps", "200", "--run-dir", "my run"]
    with python.start_command("ppo", *flags, cwd=tmp_path) as process:
        wait_until(lambda: read_csv(tmp_path / "my run" / "history.csv"))
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    assert python.run_command(*proposed(output, "ppo"), cwd=tmp_path).returncode == 0
    assert RunFolder.open(tmp_path / "my run").record["counters"]["steps"] >= 6000


def test_collected_episodes_are_trained_on(data, capsys):
    assert (
        main(["collect", "--env", "CartPole", "--episodes", "4", "--out", "my demos", "--workers", "0"]) == 0
    )
    assert main([*proposed(capsys.readouterr().out, "fit"), "--quick", "--workers", "0"]) == 0


@pytest.mark.long
def test_episodes_are_embedded_and_trained_on(data, tmp_path, capsys):
    rng = np.random.default_rng(0)
    episodes = [
        it | {"image": rng.integers(256, size=(6, 16, 16, 3), dtype=np.uint8)}
        for it in random_episodes([6] * 3)
    ]
    frames = str(write_npz(tmp_path / "my frames", episodes))
    backbone = keras.Sequential(
        [keras.Input((None, None, 3)), keras.layers.Conv2D(4, 3), keras.layers.GlobalAveragePooling2D()]
    )
    backbone.save("my encoder.keras")
    assert (
        main(
            [
                "embed",
                "--episodes-dir",
                frames,
                "--encoder",
                "my encoder.keras",
                "--out",
                "my features",
                "--inputs",
                "image",
            ]
        )
        == 0
    )
    assert (
        main(
            [
                *proposed(capsys.readouterr().out, "fit"),
                "--inputs",
                "image",
                "--run-dir",
                "run",
                "--updates",
                "1",
                *SMALL,
            ]
        )
        == 0
    )
    assert main(["evaluate", "run", "--episodes-dir", frames]) == 2
    *embed, out = proposed(capsys.readouterr().err, "embed")
    assert main([*embed, out]) == 0 and main(["evaluate", "run", "--episodes-dir", out]) == 0
