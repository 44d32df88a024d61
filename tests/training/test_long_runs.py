"""Faults that show in long runs: divergence, lost folders, unreliable disks, suspension and system limits."""

import errno
import json
import os
import resource
import shutil
import signal
import time

import keras
import numpy as np
import psutil
import pytest

import streamtrain as st
from streamtrain.planning import plan
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.storage import faults
from streamtrain.storage.tables import read_csv
from tests.episodes import InMemory, random_episodes, run_command, write_npz
from tests.processes import memory_over_time, own_pages, start_command, wait_until

EPISODES = random_episodes([6, 9, 7, 8])
PLAIN = {"memory": "none", "val_fraction": 0, "twin": False}
FLAGS = ["--memory", "none", "--val-fraction", "0", "--twin", "none"]


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(faults, "_PAUSES", (0, 0, 0))


@pytest.mark.parametrize("rate", [1e30, np.inf])
def test_weights_that_diverge_in_the_last_update_are_not_saved(fit, tmp_path, rate):
    class Ruin(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = rate if epoch == 2 else 1e-3

    settings = {
        "updates": 3,
        "checkpoint_every": 1,
        "keep_checkpoints": 1,
        "memory": "none",
        "val_fraction": 0,
    }
    with pytest.raises(st.StreamtrainError, match="diverged by update 3"):
        fit(EPISODES, run_dir=tmp_path / "run", callbacks=[Ruin()], **settings)
    run = RunFolder.open(tmp_path / "run")
    assert run.record["status"] == "failed" and Checkpoints(run).updates() == [2]
    assert not (run / "model.keras").exists() and "failed: the weights have" in (run / "log.txt").read_text()
    assert np.isfinite(
        st.load_policy(run.path, checkpoint="last")({"observation": [1, 2, 3]})["action"]
    ).all()


def test_a_run_whose_folder_is_replaced_stops_and_leaves_the_new_run_alone(python, fit, tmp_path):
    data, run = write_npz(tmp_path / "data", EPISODES), tmp_path / "run"
    flags = [
        "--episodes-dir",
        data,
        "--run-dir",
        run,
        "--updates",
        10**6,
        "--checkpoint-every",
        1,
        "--workers",
        0,
    ]
    with python.start_command("fit", *flags, *FLAGS) as first:
        wait_until(lambda: read_csv(run / "history.csv"))
        first.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(first.pid).status() == psutil.STATUS_STOPPED)
        shutil.rmtree(run)
        fit(EPISODES, run_dir=run, **PLAIN)
        before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
        first.send_signal(signal.SIGCONT)
        _, errors = first.communicate(timeout=60)
    assert first.returncode == 2 and "deleted, moved or taken by another run" in errors
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_single_errors_of_the_disk_change_nothing(fit, tmp_path, monkeypatch, no_pauses, code):
    data, settings = write_npz(tmp_path / "data", EPISODES), {"epochs": 3, "memory": "none", "cache": 0}
    expected, failed = fit(data, **settings).history, set()

    def failing_once_for_each_file(function):
        def call(descriptor, *arguments):
            key = function, os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}"))
            if key not in failed:
                failed.add(key)
                raise OSError(code, os.strerror(code))
            return function(descriptor, *arguments)

        return call

    for name in ("preadv", "fsync"):
        monkeypatch.setattr(os, name, failing_once_for_each_file(getattr(os, name)))
    monkeypatch.setattr(faults, "_PAUSES", (0,) * 12)  # a call may touch several files
    assert fit(data, **settings).history == expected
    assert len({function for function, _ in failed}) == 2


def test_a_disk_that_keeps_failing_is_reported(fit, no_pauses):
    class Failing(InMemory):
        attempts = 0

        def load(self, key):
            if key == "e3":
                self.attempts += 1
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return super().load(key)

    with pytest.raises(st.StreamtrainError, match="Input/output error"):
        fit(loader := Failing(EPISODES), **PLAIN)
    assert loader.attempts == 4


SUSPENDED = """
import pathlib, time, streamtrain as st
from tests.episodes import Counting

class Waiting(Counting):
    def load(self, key):
        if key == "e3":
            pathlib.Path("loading").touch()
            while not pathlib.Path("resumed").exists():
                time.sleep(0.02)
        return super().load(key)

with st.EpisodeStream(st.Dataset(Waiting([2] * 4)), batch_size=1, workers=1, load_timeout=3) as stream:
    print(len(list(stream)))
"""


@pytest.mark.long
def test_time_in_which_the_job_is_suspended_is_not_loading_time(python, tmp_path, request):
    with python.start(
        "-c", SUSPENDED, cwd=tmp_path, variables={"PYTHONPATH": str(request.config.rootpath)}, fresh=True
    ) as job:
        wait_until((tmp_path / "loading").exists)
        members = [main := psutil.Process(job.pid), *main.children()]
        for member in members:
            member.suspend()
        time.sleep(4)
        for member in members:
            member.resume()
        time.sleep(0.6)
        (tmp_path / "resumed").touch()
        output, errors = job.communicate(timeout=60)
    assert output == "4\n", errors


@pytest.mark.long
@pytest.mark.parametrize(("soft", "hard"), [(24, 4096), (24, 24), (48, 48)])
def test_a_low_limit_on_open_files_is_raised_or_named(tmp_path, soft, hard):
    data = write_npz(tmp_path / "data", random_episodes([5] * 80))
    result = run_command(
        *[
            "fit",
            "--episodes-dir",
            data,
            "--run-dir",
            tmp_path / "run",
            "--epochs",
            1,
            "--on-error",
            "skip",
            *FLAGS,
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard)),
    )
    assert "Traceback" not in result.stderr and "episode_" not in result.stderr
    assert result.returncode == 0 or (soft == hard and f"only {hard} open files" in result.stderr), (
        result.stderr
    )


def test_a_run_that_is_out_of_time_says_how_much_is_left(fit, capsys):
    class Slow(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.05)

    run = fit(EPISODES, updates=100_000, max_time=2, callbacks=[Slow()], **PLAIN).run_dir
    record, output = json.loads((run / "run.json").read_text()), capsys.readouterr().out
    left = f"with {100_000 - record['counters']['update']:,} of 100,000 updates (100%) left"
    assert left in output and left in record["account"] and "as asked" not in output


def test_quick_names_the_settings_that_it_ignores(fit):
    with pytest.warns(UserWarning, match="--quick trains for 2 short epochs.*ignores --epochs"):
        fit(EPISODES, quick=True, epochs=5, **PLAIN)


@pytest.mark.long
def test_every_phase_of_a_very_long_episode_stays_within_the_budget(tmp_path):
    data, run = write_npz(tmp_path / "data", random_episodes([2_000_000])), tmp_path / "run"
    training = [
        "--window",
        64,
        "--batch-size",
        64,
        "--updates",
        2,
        "--memory-limit",
        "1GiB",
        "--memory",
        "none",
    ]
    for command in (
        ["fit", "--episodes-dir", data, "--run-dir", run, "--val-fraction", 0, *training],
        ["evaluate", run],
        ["export", run, "--format", "onnx", "--out", tmp_path / "policy"],
    ):
        with start_command(*command) as process:
            samples, _, errors = memory_over_time(process, own_pages)
        assert process.returncode == 0, errors
        assert max(samples) < 700 << 20, command[0]


@pytest.mark.parametrize("batch_size", [None, 1, 8])
def test_the_automatic_window_does_not_depend_on_the_batch_size(fit, monkeypatch, batch_size):
    monkeypatch.setattr(plan, "_LARGEST_WHOLE_BATCH_BYTES", 3 << 20)  # between one episode and four
    episodes = [
        it | {"image": np.arange(40 * 768).astype(np.uint8).reshape(40, 16, 16, 3)}
        for it in random_episodes([40] * 4)
    ]
    run = fit(episodes, inputs="image", batch_size=batch_size, updates=1, **PLAIN).run_dir
    assert RunFolder.open(run).settings.window == 32
