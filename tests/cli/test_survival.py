"""`streamtrain fit` under real signals, memory limits and full disks."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.storage.tables import read_csv
from tests.episodes import random_episodes, write_npz
from tests.processes import is_gone, memory_over_time, own_pages, start_command, wait_until, with_small_disk

pytestmark = pytest.mark.long
MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="measures PSS")

LOADERS = """
import os, pathlib, time, numpy as np, streamtrain as st

class Synthetic(st.EpisodeLoader):
    def __init__(self, count="40", longest="200"):
        self.count, self.longest = int(count), int(longest)
    def list_episodes(self):
        return [str(number) for number in range(self.count)]
    def load(self, key):
        rng = np.random.default_rng(int(key))
        rows = rng.random((rng.integers(2, self.longest), 40), np.float32)
        return {"observation": rows, "action": rows[:, :4]}

class Stalling(Synthetic):
    def augment(self, episode, rng):
        if pathlib.Path("stall").exists():
            pathlib.Path("stalled").touch()
            time.sleep(600)
        return episode

class Leaking(Synthetic):
    kept = []
    def augment(self, episode, rng):
        if pathlib.Path("leak").exists() and len(self.kept) < 150:
            self.kept.append(np.ones(10 << 20, np.uint8))
            time.sleep(0.02)
        return episode
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "loaders.py").write_text(LOADERS)
    return tmp_path


def updates(run):
    return Checkpoints(RunFolder(run)).updates()


@pytest.mark.parametrize(
    ("number", "stalled"), [(signal.SIGINT, False), (signal.SIGTERM, True), (signal.SIGHUP, False)]
)
def test_a_signal_leaves_a_checkpoint_and_no_process(python, folder, number, stalled):
    flags = ["--loader", "loaders.py:Stalling", "--memory", "none", "--val-fraction", 0, "--updates", 10**6]
    flags += ["--twin", "none"]
    with python.start_command("fit", *flags, "--run-dir", "run", "--workers", 2, cwd=folder) as process:
        wait_until(lambda: read_csv(folder / "run" / "history.csv"))
        second = python.run_command("fit", "--resume", "--run-dir", "run", cwd=folder)
        assert second.returncode == 2 and "another process is using" in second.stderr
        if stalled:
            (folder / "stall").touch()
            wait_until((folder / "stalled").exists)
        loaders = psutil.Process(process.pid).children()
        for member in [*loaders, process]:  # as a job scheduler does
            member.send_signal(number)
        output, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + number and "Traceback" not in errors
    assert len(loaders) == 2 and all(map(is_gone, loaders))
    (update,) = updates(folder / "run")
    assert update > 0 and f"checkpoint is at update {update}" in output
    (folder / "stall").unlink(missing_ok=True)
    resumed = python.run_command("fit", "--resume", "--run-dir", folder / "run", "--updates", update + 5)
    assert resumed.returncode == 0
    result = python.run_command("evaluate", folder / "run", "--checkpoint", update, "--json")
    assert json.loads(result.stdout)["total"]["loss"] > 0


def test_a_short_chaos_run_ends_like_an_undisturbed_one():
    script = Path(__file__).parents[2] / "benchmarks" / "chaos.py"
    result = subprocess.run([sys.executable, script, "--kills", "6"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert sum(json.loads(result.stdout)["kills"].values()) == 6


KILLED_WHILE_SAVING = """
import os, sys
from streamtrain.cli.main import main
from streamtrain.storage import atomic
def flush(path):
    if path.name.endswith("18.npz"):
        os.truncate(path, 1000)
        os.kill(os.getpid(), 9)
atomic.flush = flush
main(sys.argv[1:])
"""


def test_a_run_that_is_killed_during_a_save_resumes_to_the_same_weights(python, folder):
    flags = ["fit", "--loader", "loaders.py:Synthetic", "--units", 8, "--dropout", 0.1, "--batch-size", 5]
    flags += ["--updates", 40, "--checkpoint-every", 1, "--twin", "none"]
    assert python.run_command(*flags, "--run-dir", "whole", cwd=folder).returncode == 0
    killed = python.run("-c", KILLED_WHILE_SAVING, *flags, "--run-dir", "cut", cwd=folder)
    assert (killed.returncode, updates(folder / "cut")[-1]) == (-9, 17)
    resumed = python.run_command("fit", "--resume", "--run-dir", "cut", "--workers", 3, cwd=folder)
    assert resumed.returncode == 0
    whole, cut = (
        Checkpoints(RunFolder(folder / name)).load(40).arrays["weights"] for name in ("whole", "cut")
    )
    assert [array.tobytes() for array in whole] == [array.tobytes() for array in cut]
    assert (folder / "whole" / "history.csv").read_text() == (folder / "cut" / "history.csv").read_text()
    assert not list((folder / "cut").rglob(".draft*"))


def test_a_full_disk_is_one_clear_error(tmp_path):
    data, disk = write_npz(tmp_path / "data", random_episodes([5] * 4)), tmp_path / "disk"
    disk.mkdir()
    fit = (
        f"{sys.executable} -m streamtrain fit --episodes-dir {data} --run-dir {disk}/run "
        "--checkpoint-every 1 --keep-checkpoints 99 --twin none"
    )
    command = with_small_disk(
        disk, "6m", ["sh", "-c", f"{fit}; status=$?; cp -r {disk}/run {tmp_path}; exit $status"]
    )
    if command is None:
        pytest.skip("mount namespaces are not permitted")
    result = subprocess.run(command, capture_output=True, text=True)
    assert (
        result.returncode == 2
        and "No space left on device" in result.stderr
        and "Traceback" not in result.stderr
    )
    checkpoints = Checkpoints(RunFolder.open(tmp_path / "run"))
    assert [checkpoints.load(update).update for update in checkpoints.updates()][:2] == [1, 2]


def write_sparse_episode(path, steps):
    """Real HDF5 with 480x640 frames. The frames are holes in the file, so they take no room on disk."""
    with h5py.File(path, "w") as file:
        file["action"] = np.random.default_rng(steps).random((steps, 2))
        file.create_dataset("observation", (steps, 480, 640, 3), np.uint8, fill_time="never")[-1] = 1


@linux_only
def test_a_dataset_ten_times_the_budget_trains_within_it(python, tmp_path):
    limit = 1200 * MIB
    lengths = [1400, *[200] * 62]  # the first alone is larger than the budget
    (tmp_path / "data").mkdir()
    paths = [tmp_path / "data" / f"episode_{number}.hdf5" for number in range(len(lengths))]
    write_sparse_episode(paths[0], lengths[0])
    write_sparse_episode(paths[1], lengths[1])
    for path in paths[2:]:  # one file under many names keeps the page cache, and so the test, small
        path.hardlink_to(paths[1])
    assert sum(lengths) * 480 * 640 * 3 > 10 * limit
    flags = ["fit", "--episodes-dir", "data", "--memory-limit", limit, "--image-size", 16]
    flags += ["--memory", "none", "--epochs", 1]
    shrunk = python.run_command(*flags, "--window", 0, "--run-dir", "shrunk", cwd=tmp_path)
    assert shrunk.returncode == 0 and RunFolder.open(tmp_path / "shrunk").record["peak_ram"] < limit
    flags += ["--no-antialias"]  # so that batches hold whole frames
    rejected = python.run_command(*flags, "--window", 0, "--run-dir", "run", cwd=tmp_path)
    assert rejected.returncode == 2 and not (tmp_path / "run").exists()
    assert all(word in rejected.stderr for word in ("--window", "--batch-size", "episode_0.hdf5"))
    with start_command(*flags, "--window", 16, "--run-dir", "run", cwd=tmp_path) as process:
        samples, output, errors = memory_over_time(process, lambda part: part.memory_full_info().pss)
    assert process.returncode == 0, errors
    assert "as asked" in output and 400 * MIB < max(samples) <= limit


@linux_only
def test_a_run_that_outgrows_its_budget_frees_memory_then_saves_and_stops(python, folder):
    (folder / "leak").touch()
    flags = ["--loader", "loaders.py:Leaking", "--memory", "none", "--batch-size", 2, "--workers", 1]
    flags += ["--epochs", 100, "--memory-limit", "1200MiB"]
    result = python.run_command("fit", *flags, "--run-dir", "run", cwd=folder)
    assert result.returncode == 2 and result.stderr.count("memory is short") == 1
    assert "out of memory" in result.stderr and "--memory-limit" in result.stderr
    assert (
        updates(folder / "run")[-1]
        == json.loads((folder / "run" / "run.json").read_text())["counters"]["update"]
        > 0
    )


@linux_only
def test_memory_grows_neither_with_the_dataset_nor_with_the_run(python, folder):
    def memory_samples(count, length, *more):
        """From the first validation, by when everything is compiled, until just before the end."""
        run = folder / f"{count}-{length}"
        flags = ["--loader", "loaders.py:Synthetic", "--format-options", f"count={count}", "longest=60"]
        flags += ["--updates", length, "--epoch-updates", 100, "--val-fraction", 0.002, "--batch-size", 2]
        flags += ["--units", 8, "--dense", 8, "--memory", "gru", "--run-dir", run, *more]
        with python.start_command("fit", *flags, "--twin", "none", cwd=folder) as process:
            samples, _, errors = memory_over_time(
                process,
                lambda part: own_pages(part) * (2 <= len(read_csv(run / "history.csv")) < length / 100 - 1),
            )
        assert process.returncode == 0, errors
        return [sample for sample in samples if sample]

    # With longer windows the larger run would load XLA, and the smaller one would not.
    small, large = (memory_samples(count, 1000, "--window", 7) for count in (100, 10_000))
    assert max(large) < max(small) + 40 * MIB
    long = memory_samples(2000, 5000)
    assert max(long) < long[len(long) // 5] + 10 * MIB
