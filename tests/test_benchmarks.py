"""The benchmark programs run, and compare like with like. Nothing here depends on speed."""

import json
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gymnasium
import pytest

import streamtrain as st
from benchmarks.harness.closed_loop import record_demos, study_parser
from streamtrain.cli.flags import Parser, add_settings, given_settings
from streamtrain.settings.definitions import Settings

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def run(program, folder, *arguments, status=0):
    command = [
        sys.executable,
        BENCHMARKS / program,
        "--quick",
        "--data-dir",
        folder / "data",
        "--out",
        folder,
    ]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=folder)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def assert_all_deliver_the_same(folder, contenders):
    results = json.loads((folder / "throughput.json").read_text())
    for workload in results["workloads"].values():
        trials = {name: row["trials"][0] for name, row in workload["rows"].items()}
        assert set(trials) == {*contenders, "streamtrain-later"} - set(results["skipped"])
        assert {trial["steps"] for trial in trials.values()} == {workload["steps"]}
        sums = {trial["checksum"] for name, trial in trials.items() if name != "limit"}
        assert len(sums) == 1 and sums != {0}
    return results


@pytest.mark.long
def test_every_installed_contender_delivers_the_same_epoch(tmp_path):
    run("throughput.py", tmp_path, "--workloads", "jpeg", "--seconds", "60")
    peers = ["queue", "pydataset", "tf.data", "torch", "torch-ours", "grain", "grain-ours", "limit"]
    results = assert_all_deliver_the_same(tmp_path, ["streamtrain", "streamtrain-kept", *peers])
    assert {name.removesuffix("-ours") for name in results["skipped"]} == {
        name for name in ("torch", "grain") if not find_spec(name)
    }
    assert results["hardware"]["cores"] and results["versions"]["numpy"]
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_the_plain_reader_agrees_with_ours_on_the_other_workloads(tmp_path):
    contenders, workloads = ["streamtrain", "queue"], ["raw", "png", "low-dim", "gzip", "video"]
    run("throughput.py", tmp_path, "--seconds", "60", "--contenders", *contenders, "--workloads", *workloads)
    assert list(assert_all_deliver_the_same(tmp_path, contenders)["workloads"]) == workloads


@pytest.mark.long
def test_the_tuner_ends_with_flags_that_fit_accepts(tmp_path):
    (tmp_path / "demos.py").write_text(
        "import numpy as np, streamtrain as st\n"
        "class Demos(st.EpisodeLoader):\n"
        "    def list_episodes(self): return list('abcdefgh')\n"
        "    def load(self, key): return {'observation': np.random.default_rng(0).random((12, 3))}\n"
        "    def format(self, episode): return {**episode, 'action': -episode['observation']}\n"
    )
    done = run("throughput.py", tmp_path, "--loader", "demos.py:Demos", "--window", "4", "--memory", "none")
    parser = Parser()
    add_settings(parser)
    settings = Settings.from_values(given_settings(parser.parse(shlex.split(done.stdout.splitlines()[-1]))))
    assert settings.window == 4 and settings.workers and settings.batch_size and settings.buffer
    assert "The bottleneck is" in done.stdout
    assert json.loads((tmp_path / "tuning.json").read_text())["time"]["loader"]["format"] > 0


@pytest.mark.long
def test_the_scaling_benchmark_times_each_number_of_loaders(tmp_path):
    flags = ["--workloads", "raw", "--workers", "1", "2", "--repeats", "1", "--seconds", "0.05"]
    run("scaling.py", tmp_path, *flags)
    rates = json.loads((tmp_path / "scaling.json").read_text())["steps_per_second"]["raw, streamtrain"]
    assert list(rates) == ["1", "2"] and all(rate > 0 for (rate,) in rates.values())


@pytest.mark.long
def test_the_training_studies_write_their_results(tmp_path):
    run("training.py", tmp_path, "--only", "padding")
    padding = json.loads((tmp_path / "training.json").read_text())["studies"]["padding"]["low-dim"]
    assert 0 <= padding["by length"] < padding["shuffled"] < 100


@pytest.mark.long
def test_the_latency_benchmark_times_every_rival():
    flags = ["--repeats", "1", "--seconds", "0.01", "--steps", "100", "--json"]
    done = subprocess.run([sys.executable, BENCHMARKS / "latency.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["latency"]
    assert {"model.predict", "tf.function", "LiteRT", "ONNX Runtime"} < set(results)
    assert all(0 < row["median_ms"] <= row["p99_ms"] for row in results.values())


def test_demos_that_are_already_in_the_folder_are_not_recorded_again(tmp_path):
    def record(name, count):
        folder = record_demos(tmp_path / name, gymnasium.make("CartPole-v1"), lambda *_: 0, count, noise=0.5)
        return [episode["observation"].tolist() for episode in st.open_dataset(folder)]

    record("extended", 2)
    assert record("extended", 3) == record("extended", 3) == record("fresh", 3)


def test_seed_is_not_taken_for_the_number_of_seeds():
    with pytest.raises(SystemExit):
        study_parser(None).parse_args(["--seed", "1"])
