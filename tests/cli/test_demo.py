import json

from tests.episodes import run_command


def success_rate(run, *flags):
    result = run_command("demo", "--run-dir", run, *flags)
    assert result.returncode == 0, result.stderr
    assert "Try next" in result.stdout and str(run / "report.html") in result.stdout
    outcome = json.loads((run / "demo.json").read_text())
    assert outcome["episodes"] == 100
    return outcome["success_rate"]


def test_the_demo_balances_the_pole(tmp_path):
    assert success_rate(tmp_path / "run") >= 0.95


def test_the_demo_fails_without_memory(tmp_path):
    assert success_rate(tmp_path / "run", "--memory", "none") <= 0.05
