import contextlib
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import parser_of
from streamtrain.storage.tables import read_csv
from tests.episodes import play, random_episodes, run_command, run_without_tensorflow, write_npz

SMALL = ["--memory", "gru", "--units", 4, "--dense", 4, "--epochs", 2]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_npz(folder / "data", random_episodes(range(5, 17)))
    (folder / "mine.yaml").write_text(
        "episodes-dir: data\nbatch_size: 4\nseed: 9\nmax_episodes: 10\nval_fraction: 0.2\n"
    )
    result = run_command("fit", "--config", "mine.yaml", "--seed", 3, *SMALL, "--run-dir", "run", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder, result


def test_output_is_plain_and_quiet_without_a_terminal(trained):
    _, result = trained
    assert [line for line in result.stderr.splitlines() if "Graphviz" not in line] == []
    assert "\x1b" not in result.stdout and "\r" not in result.stdout
    assert "8 to train on" in result.stdout and "trained on 8 of 8 episodes" in result.stdout
    (line,) = [line for line in result.stdout.splitlines() if line.startswith("epoch 2/2")]
    assert all(part in line for part in ("episodes 16", "loss", "validation", "left", "data wait", "RAM"))


def test_a_run_repeats_from_its_saved_settings_and_shows_a_bar_on_a_terminal(trained, tmp_path):
    folder, _ = trained
    assert json.loads((folder / "run" / "run.json").read_text())["settings"]["seed"] == 3
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "streamtrain", "fit", "--config", folder / "run" / "config.yaml"]
    command += ["--workers", "0"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while text := terminal.read(4096):
                screen += text
    assert process.returncode == 0
    assert "━".encode() in screen and b"data wait" in screen
    assert b"\n          " in screen.partition(b"training  ")[2].partition(b"RAM")[0], (
        "a wrapped line is indented past its label"
    )
    (again,) = (tmp_path / "runs").iterdir()
    assert (again / "history.csv").read_text() == (folder / "run" / "history.csv").read_text()


def test_evaluate_on_the_validation_split_and_on_another_folder(python, trained, tmp_path):
    folder, _ = trained
    validation = json.loads(
        python.run_command("evaluate", folder / "run", "--episodes-dir", folder / "data", "--json").stdout
    )
    assert (validation["split"], len(validation["episodes"])) == ("val", 2)
    assert validation["total"]["loss"] == pytest.approx(
        float(read_csv(folder / "run" / "history.csv")[-1]["val_loss"])
    )

    others = random_episodes(range(3, 15), seed=5)  # the same file names, with other contents
    result = python.run_command(
        "evaluate", folder / "run", "--episodes-dir", write_npz(tmp_path / "new", others), "--out", tmp_path
    )
    assert result.returncode == 0, result.stderr
    policy = st.load_policy(folder / "run")
    errors = [np.abs(play(policy, episode) - episode["action"]) for episode in others]
    expected = [error.mean() for error in [*errors, np.concatenate(errors)]]
    assert [float(row["action_mae"]) for row in read_csv(tmp_path / "evaluation.csv")] == pytest.approx(
        expected, 1e-4
    )
    assert (tmp_path / "predictions.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit --episodes-dir dato", "data"),
        ("fit --episodes-dir empty", "is empty"),
        ("fit", "--episodes-dir"),
        ("fit --episodes-dir data --inputs observatoin", "Did you mean observation"),
        ("fit --episodes-dir data --outputs acton", "Did you mean action"),
        ("fit --episodes-dir data --outputs action:categorical", "needs class indices"),
        ("fit --episodes-dir data --outputs action@99", "too short"),
        ("fit --episodes-dir data --epoch 3", "Did you mean --epochs"),
        ("fit --episodes-dir data --batch-size 0", "--batch-size must be at least 1"),
        ("fit --episodes-dir data --memory lstn", "Did you mean lstm"),
        ("fit --episodes-dir data --max-episodes 9", "only 2"),
        ("fit --episodes-dir data --model none.py:f", "no file none.py"),
        ("fit --episodes-dir data --run-dir data", "not empty"),
        ("fit --episodes-dir nan", "'episode_1.npz': field 'observation' holds NaN at step 2"),
        ("fit --episodes-dir short", "'episode_1.npz': field 'observation' has 2 rows"),
        ("fit --episodes-dir data --lr 0.1", "Did you mean --learning-rate?"),
        ("fit --episodes-dir data --inputs observation,action", "spaces, not commas"),
        ("fit data", "Did you mean --episodes-dir data?"),
        ("fit --resume old", "Did you mean --run-dir old?"),
        ("fit --episodes-dir data --out new", "Did you mean --run-dir?"),
        ("rollout --run-dir old", "as in `streamtrain rollout RUN`"),
        ("fit --resume --run-dir gone", "gone is not a run folder: it does not exist"),
        ("collect --env CartPole-v1 --out x --episodes 1 --noise 30 --workers 0", "at most 1, not 30"),
        ("evaluate data", "not a run folder"),
        ("compare old data", "not a run folder"),
        ("fitt", "Did you mean fit"),
    ],
)
def test_bad_input_is_one_message_with_no_tensorflow_and_no_run_folder(tmp_path, arguments, message):
    good, bad = random_episodes([4, 4])
    write_npz(tmp_path / "data", [good, bad])
    write_npz(tmp_path / "short", [good, bad | {"observation": bad["observation"][:2]}])
    bad["observation"][2, 1] = np.nan
    write_npz(tmp_path / "nan", [good, bad])
    (tmp_path / "empty").mkdir()
    result = run_without_tensorflow(tmp_path, arguments.split())
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and message in line
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("command", [[], ["fit"], ["evaluate"], ["compare"], ["inspect"], ["demo"]])
def test_help_does_not_import_tensorflow(tmp_path, command):
    result = run_without_tensorflow(tmp_path, [*command, "--help"])
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("usage: streamtrain")


@pytest.mark.parametrize(
    "name", ["robomimic_lift_lowdim", "robomimic_lift_image", "rlbench_layout_current", "aloha_act_sim_raw"]
)
@pytest.mark.long
def test_samples_train_with_no_other_flag(python, samples, tmp_path, name):
    result = python.run_command("fit", "--episodes-dir", samples / name, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (run,) = (tmp_path / "runs").iterdir()
    history = read_csv(run / "history.csv")
    assert float(history[-1]["loss"]) < float(history[0]["loss"]) / 2
    policy = st.load_policy(run)
    assert np.isfinite(
        play(policy, st.open_dataset(samples / name)[0], policy.signature.outputs[0].name)
    ).all()


def test_the_help_opens_with_the_ten_flags_that_most_runs_need():
    _, _, first, *rest = parser_of("fit").format_help().split("\n\n")
    flags = [line.split()[0].rstrip(",") for line in first.splitlines() if line.startswith("  --")]
    assert len(flags) == 10 and flags[0] == "--episodes-dir"
    assert "\n  --episodes-dir" not in "".join(rest)
