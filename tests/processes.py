"""Watching real processes."""

import contextlib
import os
import subprocess
import sys
import time

import psutil


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "streamtrain", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def memory_over_time(process, measure):
    """Samples of `measure` summed over a process tree, taken from outside until it ends, and its output."""
    samples, root = [], psutil.Process(process.pid)
    while True:
        try:
            return samples, *process.communicate(timeout=0.1)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(psutil.Error):
                samples.append(sum(map(measure, [root, *root.children(recursive=True)])))


def with_small_disk(folder, size, command):
    """The command with a tmpfs over `folder`, in a mount namespace of its own. None if not permitted."""
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    prefix = [
        "unshare",
        "--mount",
        *(["--map-root-user"] if os.getuid() else []),
        "sh",
        "-c",
        script,
        str(folder),
    ]
    try:
        permitted = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return None
    return [*prefix, *map(str, command)] if permitted else None
