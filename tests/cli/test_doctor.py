import re

import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.workflows import doctor


@pytest.mark.long
def test_it_trains_resumes_and_exports_and_leaves_nothing_behind(python, tmp_path):
    done = python.run("-m", "streamtrain", "doctor", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(\w+) +ok in", done.stdout, re.M) == ["train", "resume", "export"]
    assert f"streamtrain {st.__version__}" in done.stdout and re.search("^devices +[CG]PU", done.stdout, re.M)
    assert not list(tmp_path.iterdir())


def test_a_failure_is_shown_with_its_traceback_and_ends_the_checks(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_write_episodes", lambda _: 1 / 0)
    monkeypatch.setenv("TF_VAR_password", "secret")
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert re.search("train +FAILED: Traceback", printed) and "ZeroDivisionError" in printed
    assert "resume" not in printed and "secret" not in printed
