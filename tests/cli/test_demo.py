import json
import shlex
from pathlib import Path

import pytest

import streamtrain as st
from streamtrain.envs.cartpole import make_env
from tests.exporting.robot import bare_python

pytestmark = pytest.mark.long


def success_rate(python, run, *flags):
    result = python.run_command("demo", "--run-dir", run, *flags)
    assert result.returncode == 0, result.stderr
    assert "Try next" in result.stdout and str(run / "report.html") in result.stdout
    for line in result.stdout.partition("Try next")[2].splitlines() * (not flags):
        if (words := shlex.split(line, comments=True))[1:2] in (["evaluate"], ["rollout"], ["export"]):
            assert python.run_command(*words[1:], cwd=run.parent).returncode == 0, line
    outcome = json.loads((run / "demo.json").read_text())
    assert outcome["episodes"] == 100
    assert json.loads((run / "verdict.json").read_text())["passed"] is (outcome["success_rate"] > 0.5)
    return outcome["success_rate"]


def test_the_demo_balances_the_pole_and_so_do_its_exports_without_tensorflow(python, tmp_path):
    assert success_rate(python, tmp_path / "run") >= 0.95
    expected = [
        outcome["length"] for outcome in st.rollout(tmp_path / "run", make_env, episodes=10)["outcomes"]
    ]
    robot, loop = bare_python(tmp_path / "venv"), Path(__file__).parents[2] / "examples" / "control_loop.py"
    for kind in ("litert", "onnx"):
        st.export(tmp_path / "run", kind, tmp_path / kind)
        assert "Policy(observation: float32[2] -> action" in robot(tmp_path / kind / "runner.py").stdout
        result = robot(loop, tmp_path / kind, "--episodes", 10, "--rate", 100_000)
        assert result.returncode == 0, result.stderr
        assert [int(line.split()[0]) for line in result.stdout.splitlines()] == expected
    assert st.rollout(tmp_path / "onnx", make_env, episodes=1, workers=0)["mean_return"] == expected[0]


def test_the_demo_fails_without_memory(python, tmp_path):
    assert success_rate(python, tmp_path / "run", "--memory", "none") <= 0.05
