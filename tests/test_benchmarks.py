"""The benchmark scripts run, and the loaders that they compare deliver the same data. Speed is not tested."""

import json
import runpy
import shlex
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import gymnasium
import pytest

import streamtrain as st
from benchmarks.harness.closed_loop import record_demos, study_parser
from streamtrain.cli.flags import Parser, add_settings, given_settings
from streamtrain.settings.definitions import Settings

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
QUICK = ("--quick", "--data-dir", "data", "--out", ".")


@pytest.fixture(scope="module")
def fork_servers():
    """Shared by the scripts that run in this process, so that each framework is imported only once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        isolation = import_module("harness.isolation")
        with isolation.ForkServers() as servers:
            patch.setattr(isolation, "ForkServers", lambda: nullcontext(servers))
            yield


@pytest.fixture
def run(fork_servers, tmp_path, monkeypatch, capsys):
    """`run(script, *flags)` runs a benchmark as `__main__` in this process, and returns its output."""

    def run(script, *flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *flags])
        try:
            runpy.run_path(str(BENCHMARKS / script), run_name="__main__")
        except SystemExit as end:
            assert not end.code, capsys.readouterr()
        return capsys.readouterr().out

    return run


def test_demos_that_are_already_in_the_folder_are_not_recorded_again(tmp_path):
    def record(name, count):
        folder = record_demos(tmp_path / name, gymnasium.make("CartPole-v1"), lambda *_: 0, count, noise=0.5)
        return [episode["observation"].tolist() for episode in st.open_dataset(folder)]

    record("extended", 2)
    assert record("extended", 3) == record("extended", 3) == record("fresh", 3)


def test_seed_is_not_accepted_as_an_abbreviation_of_seeds():
    with pytest.raises(SystemExit):
        study_parser(None).parse_args(["--seed", "1"])


def assert_all_deliver_the_same(folder, loaders):
    results = json.loads((folder / "throughput.json").read_text())
    for workload in results["workloads"].values():
        trials = {name: row["trials"][0] for name, row in workload["rows"].items()}
        assert set(trials) == {*loaders, "streamtrain-later"} - set(results["skipped"])
        assert {trial["steps"] for trial in trials.values()} == {workload["steps"]}
        sums = {trial["checksum"] for name, trial in trials.items() if name != "limit"}
        assert len(sums) == 1 and sums != {0}
    return results


@pytest.mark.long
def test_every_installed_loader_delivers_the_same_epoch(run, tmp_path):
    run("throughput.py", *QUICK, "--workloads", "jpeg", "--seconds", "60")
    others = ["queue", "pydataset", "tf.data", "torch", "torch-ours", "grain", "grain-ours", "limit"]
    results = assert_all_deliver_the_same(tmp_path, ["streamtrain", "streamtrain-kept", *others])
    assert {name.removesuffix("-ours") for name in results["skipped"]} == {
        name for name in ("torch", "grain") if not find_spec(name)
    }
    assert results["hardware"]["cores"] and results["versions"]["numpy"]
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_the_plain_reader_agrees_with_ours_on_the_other_workloads(run, tmp_path):
    loaders, workloads = ["streamtrain", "queue"], ["raw", "png", "low-dim", "gzip", "video"]
    flags = ["--seconds", "60", "--our-workers", "1", "--contenders", *loaders, "--workloads", *workloads]
    run("throughput.py", *QUICK, *flags)
    assert list(assert_all_deliver_the_same(tmp_path, loaders)["workloads"]) == workloads


@pytest.mark.long
def test_the_tuner_ends_with_flags_that_fit_accepts(run, tmp_path):
    (tmp_path / "demos.py").write_text(
        "import numpy as np, streamtrain as st\n"
        "class Demos(st.EpisodeLoader):\n"
        "    def list_episodes(self): return list('abcdefgh')\n"
        "    def load(self, key): return {'observation': np.random.default_rng(0).random((12, 3))}\n"
        "    def format(self, episode): return {**episode, 'action': -episode['observation']}\n"
    )
    output = run("throughput.py", *QUICK, "--loader", "demos.py:Demos", "--window", "4", "--memory", "none")
    parser = Parser()
    add_settings(parser)
    settings = Settings.from_values(given_settings(parser.parse(shlex.split(output.splitlines()[-1]))))
    assert settings.window == 4 and settings.workers and settings.batch_size and settings.buffer
    assert "The bottleneck is" in output
    assert json.loads((tmp_path / "tuning.json").read_text())["time"]["loader"]["format"] > 0


@pytest.mark.long
def test_the_scaling_benchmark_times_each_number_of_loaders(tmp_path):
    flags = ["--workloads", "raw", "--workers", "1", "2", "--repeats", "1", "--seconds", "0.05"]
    command = [sys.executable, BENCHMARKS / "scaling.py", *QUICK, *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    rates = json.loads((tmp_path / "scaling.json").read_text())["steps_per_second"]["raw, streamtrain"]
    assert list(rates) == ["1", "2"] and all(rate > 0 for (rate,) in rates.values())


@pytest.mark.long
def test_the_training_studies_write_their_results(run, tmp_path):
    run("training.py", *QUICK, "--only", "padding")
    padding = json.loads((tmp_path / "training.json").read_text())["studies"]["padding"]["low-dim"]
    assert 0 <= padding["by length"] < padding["shuffled"] < 100


@pytest.mark.long
def test_the_latency_benchmark_times_every_runtime(run):
    flags = ["--repeats", "1", "--seconds", "0.01", "--steps", "100", "--json"]
    results = json.loads(run("latency.py", *flags))["latency"]
    assert {"model.predict", "tf.function", "LiteRT", "ONNX Runtime"} < set(results)
    assert all(0 < row["median_ms"] <= row["p99_ms"] for row in results.values())


@pytest.mark.long
def test_the_serving_benchmark_times_both_clients(run):
    results = json.loads(run("serving.py", "--seconds", "0.1", "--calls", "20", "--drops", "20", "--json"))
    assert [len(rows) for rows in results["times"].values()] == [3, 3]
    assert list(results["memory_growth_bytes"]) == ["20 calls", "20 dropped connections"]


@pytest.mark.long
def test_the_benchmark_of_logs_times_a_bag_beside_a_bare_loop(run):
    printed = run("logs.py", "--seconds", "1", "--episodes", "0", "--repeats", "1")
    assert printed.count("bare rosbags loop") == 2 and printed.count("| streamtrain") == 5
