"""Helpers to start, watch and isolate real processes."""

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


def own_pages(process):
    """The resident bytes that no file backs. Unlike PSS, they do not depend on what else uses TensorFlow."""
    usage = process.memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def memory_over_time(process, measure):
    """Sample `measure`, summed over a process tree, until it ends. Returns samples, stdout and stderr."""
    samples, root = [], psutil.Process(process.pid)
    while True:
        try:
            return samples, *process.communicate(timeout=0.1)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(psutil.Error):
                samples.append(sum(map(measure, [root, *root.children(recursive=True)])))


def _unshared(kind):
    """A command prefix that enters a new namespace, or None if that is not permitted."""
    prefix = ["unshare", kind, *(["--map-root-user"] if os.getuid() else [])]
    return prefix if _works(prefix) else None


def _works(prefix):
    try:
        return subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def with_small_disk(folder, size, command):
    """The command with a tmpfs over `folder`, in a mount namespace of its own. None if not permitted."""
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    prefix = [*(_unshared("--mount") or ["false"]), "sh", "-c", script, str(folder)]
    return [*prefix, *map(str, command)] if _works(prefix) else None


_BRING_UP_LOOPBACK = """
import fcntl, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
print("up", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def private_network():
    """Yield a command prefix that enters one network with only loopback, or None if not permitted."""
    if (prefix := _unshared("--net")) is None:
        yield None
        return
    command = [*prefix, sys.executable, "-c", _BRING_UP_LOOPBACK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        user = ["--user", "--preserve-credentials"] if os.getuid() else []
        entering = ["nsenter", "--target", str(holder.pid), "--net", *user]
        yield entering if holder.stdout.readline() and _works(entering) else None


WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(tensorflow=None, keras=None)
from streamtrain.cli.main import main
sys.exit(main())
"""


@contextlib.contextmanager
def serving(policy, *flags, program=("-c", WITHOUT_TENSORFLOW)):
    """Yield the process of `streamtrain serve` on a free port, with its `url` and `port`."""
    command = [sys.executable, *program, "serve", policy, "--port", "0", *flags]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            server.url = next((it.split()[1] for it in server.stdout if it.startswith("serving")), None)
            assert server.url, server.stderr.read()
            server.port = int(server.url.rpartition(":")[2])
            yield server
        finally:
            server.kill()
