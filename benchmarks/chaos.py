"""Kill loaders and the trainer at random moments, and check that the run ends with the same results.

    python benchmarks/chaos.py [--kills 100] [--seed 0]

It trains the same small model twice, with dropout, augmentation and windows. The second time it kills a
loader or the trainer after every few updates, and resumes with another number of loaders. The exit status
is 0 only if the weights, history and episode table are identical, and no process, temporary file or shared
memory is left behind.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

import streamtrain as st
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder

UPDATES_PER_KILL = 30
SPARE_UPDATES = 100  # extra updates, so that the run cannot end before the last kill
TRAINER_SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
TIMEOUT_SECONDS = 300


class Episodes(st.EpisodeLoader):
    """Random episodes, loaded slowly enough that loaders are often killed in the middle of a load."""

    def list_episodes(self) -> list[str]:
        return [str(number) for number in range(60)]

    def load(self, key: str) -> dict:
        time.sleep(0.004)
        rng = np.random.default_rng(int(key))
        observation = rng.normal(size=(rng.integers(5, 40), 6)).astype(np.float32)
        return {"observation": observation, "action": np.cumsum(observation[:, :2], axis=0)}

    def augment(self, episode: dict, rng: np.random.Generator) -> dict:
        episode["observation"] += rng.normal(0, 0.1, episode["observation"].shape)
        return episode


class Run:
    """A run folder, and the trainer process that is currently writing it."""

    def __init__(self, folder: Path, updates: int) -> None:
        self.folder = folder
        self.log = folder.with_suffix(".log")
        self.flags = (
            f"--loader {Path(__file__).name}:Episodes --updates {updates} --units 16 "
            "--dense 16 --dropout 0.1 "
            "--window 16 --batch-size 6 --schedule cosine --checkpoint-every 4 --resume"
        ).split()
        self.survivors = 0

    def start(self, workers: int) -> None:
        command = [sys.executable, "-m", "streamtrain", "fit", *self.flags, "--run-dir", self.folder]
        with self.log.open("a") as log:
            self.trainer = subprocess.Popen(
                [*command, "--workers", str(workers)], stdout=log, stderr=log, cwd=Path(__file__).parent
            )

    def log_tail(self) -> str:
        return self.log.read_text()[-3000:]

    def loaders(self) -> list[psutil.Process]:
        found = []
        for child in psutil.Process(self.trainer.pid).children():
            with contextlib.suppress(psutil.Error):
                if "streamtrain.stream.worker" in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def wait_for(self, update: int) -> list[psutil.Process]:
        """Wait until a checkpoint has reached `update` and loaders are running. Return the loaders."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        checkpoints = Checkpoints(RunFolder(self.folder))
        while self.trainer.poll() is None and time.monotonic() < deadline:
            if max(checkpoints.updates(), default=-1) >= update and (loaders := self.loaders()):
                return loaders
            time.sleep(0.01)
        self.trainer.kill()
        sys.exit(f"the trainer ended or hung before update {update}:\n{self.log_tail()}")

    def end(self, number: int | None = None) -> int:
        """Wait for the trainer, after a signal if one is given, and count the loaders that outlive it."""
        loaders = self.loaders()
        if number is not None:
            self.trainer.send_signal(number)
        status = self.trainer.wait(TIMEOUT_SECONDS)
        deadline = time.monotonic() + 5
        while any(map(is_alive, loaders)) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.survivors += sum(map(is_alive, loaders))
        return status


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def disturb(run: Run, kills: int, rng: random.Random) -> Counter[str]:
    counts: Counter[str] = Counter()
    targets = ["loader", "trainer"] * (kills // 2) + ["loader"] * (kills % 2)
    rng.shuffle(targets)
    run.start(rng.randint(1, 3))
    for turn, target in enumerate(targets):
        starting_up = turn and targets[turn - 1] == "trainer" and rng.random() < 0.2
        run.wait_for(0 if starting_up else turn * UPDATES_PER_KILL)
        time.sleep(rng.uniform(0, 2 if starting_up else 0.05))
        if target == "loader":
            loaders = run.wait_for(0)
            loaders[int(rng.random() * len(loaders))].kill()
            counts["loader SIGKILL"] += 1
            continue
        number = rng.choice(TRAINER_SIGNALS)
        status = run.end(number)
        if status not in (-number, 128 + number):
            sys.exit(f"exit status {status} after {number.name}:\n{run.log_tail()}")
        counts[f"trainer {number.name}"] += 1
        run.start(rng.randint(1, 3))
    return counts


def shared_memory() -> set[str]:
    return set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else set()


def compare(reference: Run, disturbed: Run) -> dict[str, bool]:
    first, second = (Checkpoints(RunFolder.open(run.folder)).load().arrays for run in (reference, disturbed))
    checks = {
        f"same {owner}": [array.tobytes() for array in first[owner]]
        == [array.tobytes() for array in second[owner]]
        for owner in ("weights", "optimizer")
    }
    for name in ("history.csv", "episodes.csv", "evaluation.csv"):
        checks[f"same {name}"] = (reference.folder / name).read_bytes() == (
            disturbed.folder / name
        ).read_bytes()
    return checks | {
        "no loader left": not disturbed.survivors,
        "no draft left": not list(disturbed.folder.rglob(".draft*")),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100, help="number of processes to kill")
    parser.add_argument("--seed", type=int, default=0, help="seed that chooses which to kill, and when")
    arguments = parser.parse_args()
    updates = arguments.kills * UPDATES_PER_KILL + SPARE_UPDATES
    before = shared_memory()
    with tempfile.TemporaryDirectory() as folder:
        reference, disturbed = (
            Run(Path(folder, "reference"), updates),
            Run(Path(folder, "disturbed"), updates),
        )
        reference.start(workers=2)
        statuses = [reference.end()]
        counts = disturb(disturbed, arguments.kills, random.Random(arguments.seed))
        if any([*statuses, disturbed.end()]):
            sys.exit(f"a run failed:\n{reference.log_tail()}\n{disturbed.log_tail()}")
        checks = compare(reference, disturbed) | {"no shared memory left": shared_memory() <= before}
    print(json.dumps({"updates": updates, "kills": counts, "checks": checks}, indent=2))
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
