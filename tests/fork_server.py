"""Starts Python processes without importing TensorFlow in each, which takes longer than most tests.

A server process imports `streamtrain.models` once and forks for every request. The fork runs a command line
as `python` would, with its own process id, environment, folder, output and exit status. Tests of what a
command imports, of what it prints while importing, or of its total memory need a fresh process instead.
"""

import contextlib
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path


class ForkServer(contextlib.AbstractContextManager):
    """The tests' handle on a server. `prefix` is a command to start it under, such as `nsenter ...`."""

    def __init__(self, prefix=()):
        self._folder = tempfile.TemporaryDirectory()
        self._server = subprocess.Popen(
            [*prefix, sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._server.wait()  # it detaches, and keeps both pipes

    def __exit__(self, *error):
        self._server.communicate()
        self._folder.cleanup()

    def start(self, *arguments, cwd=".", variables=None, fresh=False):
        """Start `python -m MODULE ...` or `python -c CODE ...`. With `fresh`, in a new interpreter."""
        output = Path(tempfile.mkdtemp(dir=self._folder.name))
        for name in ("stdout", "stderr"):
            (output / name).touch()
        pid = self._ask(
            arguments=list(map(str, arguments)),
            cwd=os.path.abspath(cwd),
            environment=os.environ | (variables or {}),
            output=str(output),
            fresh=fresh or sys.platform != "linux",  # macOS's system libraries do not survive a fork
        )
        return Process(pid, arguments, output, lambda: self._ask(poll=pid))

    def run(self, *arguments, **options):
        """Like `start`, but wait for the end and return a `subprocess.CompletedProcess`."""
        with self.start(*arguments, **options) as process:
            output, errors = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def start_command(self, *arguments, **options):
        return self.start("-m", "streamtrain", *arguments, **options)

    def run_command(self, *arguments, **options):
        return self.run("-m", "streamtrain", *arguments, **options)

    def _ask(self, **request):
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())


class Process(contextlib.AbstractContextManager):
    """A forked process, with the methods of `subprocess.Popen`. Leaving its `with` block kills it."""

    def __init__(self, pid, arguments, output, ask_status):
        self.pid, self.returncode = pid, None
        self._arguments, self._output, self._ask_status = arguments, output, ask_status

    def __exit__(self, *error):
        self.kill()
        self.communicate()

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask_status()
        return self.returncode

    def output(self):
        """The standard output and standard error so far."""
        return tuple((self._output / name).read_text() for name in ("stdout", "stderr"))

    def communicate(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self._arguments, timeout, *self.output())
            time.sleep(0.05)
        return self.output()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Answer requests until standard input closes. Returns only in a fork, with the request to run."""
    if os.fork():  # as a child of pytest, the server would count towards the memory of runs trained there
        sys.exit()
    gc.disable()
    import streamtrain.models  # noqa: F401

    gc.freeze()  # or every fork would copy and search these objects, in each collection and at its exit
    gc.enable()
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    sys.exit()


def _run(arguments, cwd, environment, output, fresh):
    for descriptor, path in enumerate([os.devnull, f"{output}/stdout", f"{output}/stderr"]):
        with open(path, "ab" if descriptor else "rb") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    if fresh:
        os.execve(sys.executable, [sys.executable, *arguments], environment)
    os.environ.update(environment)
    sys.path.insert(0, cwd)
    kind, program, *rest = arguments
    sys.argv = [kind, *rest]
    if kind == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    _run(**_serve())
