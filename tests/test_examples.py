"""The example loader and models work as their docstrings say."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from tests.episodes import run_command
from tests.formats.writers import write_aloha

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_loader_example_learns_its_task(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(f"{EXAMPLES}/own_loader.py", run_name="__main__")
    action = [float(text) for text in re.findall(r"-?\d\.\d*", capsys.readouterr().out.splitlines()[-1])]
    assert action == pytest.approx([0.2, 0], abs=0.03)


def test_own_loader_and_own_model_from_the_command_line(tmp_path, capsys):
    """`fit` gets a fresh process, which shows that TensorFlow starts quietly with this model file."""
    runpy.run_path(EXAMPLES / "own_loader.py")["record"](tmp_path, 6)
    loader, model = f"{EXAMPLES}/own_loader.py:JsonLines", f"{EXAMPLES}/own_model.py:plain_lstm"
    flags = [
        "--loader",
        loader,
        "--model",
        model,
        "--epochs",
        2,
        "--workers",
        1,
        "--run-dir",
        tmp_path / "run",
    ]
    result = run_command("fit", "--episodes-dir", tmp_path, *flags)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if "Graphviz" not in line] == []
    assert "LSTM(32)" in result.stdout
    assert main(["evaluate", str(tmp_path / "run"), "--workers", "0"]) == 0
    assert re.search(r"\b1 validation episode", capsys.readouterr().out)


def test_the_blueprint_example_takes_cameras(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(2):
        write_aloha(tmp_path / "data" / f"episode_{number}.hdf5", seed=number)
    model = f"{EXAMPLES}/own_model.py:residual_gru"
    run = st.Trainer(
        tmp_path / "data", model, run_dir=tmp_path / "run", epochs=1, workers=0, optimizer="sgd"
    ).fit()
    step = {name: rows[0] for name, rows in st.open_dataset(tmp_path / "data")[0].items()}
    assert np.isfinite(st.load_policy(run)(step)["action"]).all()
