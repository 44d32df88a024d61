"""The verdict of real runs, in `fit`, `evaluate`, `compare` and the report."""

import contextlib
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.runs import plots
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.report import write_report
from streamtrain.runs.verdict import InputFigures, Verdict
from streamtrain.runs.verdict_text import summary
from streamtrain.storage.tables import read_csv
from streamtrain.verdict import judge
from tests.episodes import fit_briefly, play, random_episodes, write_npz
from tests.verdict.toy_policies import reaching

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = {
    "inputs": ["position", "target"],
    "outputs": ["action", "grip"],
    "relative_to": {"action": "position"},
    "chunk": 6,
    "execute": 3,
    "window": 4,
    "memory": "gru",
    "units": 48,
    "dense": 0,
    "val_fraction": 0.1,
    "epoch_updates": 100,
}


def demos(count, seed=0):
    episodes = reaching(count, length=12, joints=14, seed=seed)
    return [episode | {"grip": episode["target"][:, 0] > 0} for episode in episodes]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with `data`, and the runs `trained` and `untrained`. Beside it, what each run printed."""
    folder, printed = tmp_path_factory.mktemp("verdict"), {}
    write_npz(folder / "data", demos(100))
    lengths = {"trained": {"updates": 200, "learning_rate": 0.01}, "untrained": {"updates": 1}}
    with contextlib.chdir(folder):
        for name, length in lengths.items():
            with contextlib.redirect_stdout(io.StringIO()) as text:
                fit_briefly("data", run_dir=name, **SETTINGS | length)
            printed[name] = text.getvalue()[text.getvalue().index("trained on ") :]
    return folder, printed


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--workers", "0"]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


def stored(run):
    return json.loads((run / "verdict.json").read_text())


def test_the_errors_are_those_of_the_deployed_policy(runs):
    folder, _ = runs
    verdict, policy = stored(folder / "trained"), st.load_policy(folder / "trained")
    rows = read_csv(folder / "trained" / "episodes.csv")
    assert list(verdict["episodes"]) == [row["episode"] for row in rows if row["split"] == "val"]
    episodes = [st.open_dataset(folder / "data")[key] for key in verdict["episodes"]]
    errors = np.concatenate([np.abs(play(policy, episode) - episode["action"]) for episode in episodes])
    wrong = np.mean([play(policy, episode, "grip") != episode["grip"] for episode in episodes])
    found = [column["error"] for column in verdict["columns"]]
    np.testing.assert_allclose(found, [*errors.mean(axis=0), wrong], 1e-3)


def test_the_summary_fits_a_terminal_and_suggests_an_export_only_after_a_pass(runs):
    folder, printed = runs
    for name, text in printed.items():
        assert len(text.splitlines()) < 24 and max(map(len, text.splitlines()[1:])) <= 80, text
        words, passed = " ".join(text.split()), name == "trained"
        assert stored(folder / name)["passed"] is passed
        assert ("export" in words) == ("cannot prove success on a robot" in words) == passed
        assert ("has not learned" in words) == ("Train longer" in words) == (not passed)
        assert "the final weights" in words and " of 15 " in words
    assert "Do not run it on a robot" in printed["untrained"] and "also kept: 100" in printed["trained"]


@pytest.mark.usefixtures("real_plots")
def test_long_and_odd_names_stay_text_and_fit(runs, tmp_path):
    run = RunFolder.open(shutil.copytree(runs[0] / "untrained", tmp_path / "run"))
    name, verdict = "<b>$\\frac$\x1b[2J" * 3, Verdict.read(run.path)
    verdict = replace(
        verdict,
        warnings=[name * 3] * 6,
        inputs={name + str(number): InputFigures(1, False) for number in range(9)},
        columns=[replace(column, name=name, unit=name) for column in verdict.columns],
        episodes={name: {name: 1.0}},
    )
    text = summary(verdict, run, 16)
    assert len(text.splitlines()) <= 16 and max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text and "FAILED" in text and "5 more in the report" in text
    verdict.write(run.path)
    write_report(run)
    page = (run / "report.html").read_text()
    assert "<b>" not in page and page.index("<h2>") == page.index("<h2>Verdict")
    traces = plots.traces_of([name] * 3, [name] * 3, {name: np.zeros((2, 5, 3))})
    figure = plots.predictions_figure(traces)
    plots.save(figure, tmp_path / "plot.png")
    assert len(figure.axes) == 3


def test_evaluate_repeats_the_verdict_and_never_judges_on_training_episodes(runs, command, tmp_path):
    run = runs[0] / "trained"
    result = command("evaluate", run, "--split", "all", "--out", tmp_path, "--json")
    assert len(result["episodes"]) == 100
    assert result["verdict"] == stored(tmp_path) == stored(run) | {"split": "unseen"}
    verdict = command("evaluate", run, "--split", "train", "--checkpoint", 100, "--json")["verdict"]
    assert verdict["passed"] is None and "no validation episodes" in verdict["reasons"][0]
    assert (verdict["checkpoint"], verdict["update"]) == ("100", 100)


def test_compare_shows_the_settings_that_differ_and_each_verdict(runs, command):
    folder, _ = runs
    rows = [
        line.split() for line in command("compare", folder / "trained", folder / "untrained").splitlines()
    ]
    assert rows[:4] == [
        ["trained", "untrained"],
        ["--updates", "200", "1"],
        ["--learning-rate", "0.01", "0.001"],
        [],
    ]
    errors = [f"{stored(folder / name)['outputs']['action']['error']:.3g}" for name in rows[0]]
    assert ["verdict", "passed", "FAILED"] in rows and ["action", "error", *errors] in rows


def test_compare_leaves_out_what_any_run_trained_on(runs, command, tmp_path):
    folder, _ = runs
    other = shutil.copytree(folder / "trained", tmp_path / "other")
    table = (other / "episodes.csv").read_text()
    (other / "episodes.csv").write_text(table.replace(",val,", ",train,"))
    result = command("compare", folder / "trained", other, "--json")
    assert result["episodes"] == [] and "--split-seed" in result["advice"]
    assert [run["verdict"] for run in result["runs"]] == [None, None]

    write_npz(tmp_path / "new", [*demos(3, seed=1), demos(1)[0]])  # the same names, and one known episode
    result = command("compare", other, "--episodes-dir", tmp_path / "new", "--json")
    assert result["episodes"] == [f"episode_{number}.npz" for number in range(3)]
    verdict = result["runs"][0]["verdict"]
    assert verdict["passed"] and verdict["outputs"]["action"]["linear"] < 0.01


@pytest.mark.parametrize(
    ("fixture", "name", "data"),
    [("format_1", "run", "episodes"), ("format_1_extra", "embedded", "embeddings")],
)
def test_a_run_of_the_first_release_gets_a_verdict(command, tmp_path, fixture, name, data):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "stored")
    verdict = command("evaluate", folder / name, "--episodes-dir", folder / data, "--json")["verdict"]
    assert verdict["passed"] is False and verdict["reasons"] and verdict["notes"] == []


def test_a_failure_in_the_verdict_leaves_a_finished_run(fit, monkeypatch, capsys):
    def fail(*arguments):
        raise MemoryError("no room")

    monkeypatch.setattr(judge, "replay", fail)
    run = fit(random_episodes([5, 6, 7]), memory="none").run_dir
    assert RunFolder.open(run).has_ended and (run / "predictions.png").exists()
    assert stored(run)["passed"] is None and "MemoryError: no room" in capsys.readouterr().out


def test_evaluate_takes_a_subset_but_not_the_one_that_the_run_trained_on(fit, tmp_path, capsys):
    data = write_npz(tmp_path / "data", random_episodes([6] * 12))
    run = fit(data, memory="none", twin=False, max_episodes=8, val_fraction=0.5).run_dir

    def episodes(*flags):
        capsys.readouterr()
        assert main(["evaluate", str(run), "--json", "--workers", "0", *flags]) == 0
        return list(json.loads(capsys.readouterr().out)["episodes"])

    validation = episodes()
    assert len(validation) == 4 and len(episodes("--split", "all")) == 12
    assert len(few := episodes("--max-episodes", "2")) == 2 and set(few) < set(validation)
    assert episodes("--select", "3", "11") == ["episode_3.npz", "episode_11.npz"]
    assert main(["evaluate", str(run), "--split", "train", "--select", validation[0]]) == 2
    assert "not among the run's train episodes" in capsys.readouterr().err
