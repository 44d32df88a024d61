"""Runs each trial in a fresh process, forked from one that has already imported the heavy libraries."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from streamtrain.errors import StreamtrainError

_TIMEOUT_SECONDS = 900
# Imported before timing starts, for every loader alike.
_LIBRARIES = ("h5py", "PIL.Image", "av", "pyarrow.parquet", "streamtrain.formats.detection")
_FRAMEWORKS = {
    "numpy": ("streamtrain.stream.episode_stream",),
    "tensorflow": ("streamtrain.models", "streamtrain.training.session"),
    "torch": ("torch.utils.data",),
    "grain": ("grain",),
}


class TrialError(Exception):
    """A trial crashed or hung."""


class ForkServers:
    """Keeps one idle process per framework, which imports that framework and forks for each trial.

    No trial therefore inherits open files, an in-memory index or a warm allocator from another.
    """

    def __init__(self) -> None:
        self._servers: dict[str, tuple[Any, Connection]] = {}

    def call(
        self, framework: str, function: Callable[..., Any], *arguments: Any, cache_home: str = ""
    ) -> Any:
        """Run `function(*arguments)` as a trial. `cache_home` holds the HDF5 index (default: empty)."""
        if framework not in self._servers:
            self._servers[framework] = _start(framework)
        connection = self._servers[framework][1]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as fresh:
            connection.send_bytes(pickle.dumps((cache_home or fresh, function, arguments)))
            result = connection.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process, connection in self._servers.values():
            connection.close()
            process.wait()


def _start(framework: str) -> tuple[Any, Connection]:
    """Start a fork server. With `spawn`, whatever trials leak would pile up in our resource tracker."""
    ours, theirs = multiprocessing.Pipe()
    program = (
        f"import sys; sys.path[0] = {str(Path(__file__).parents[1])!r}; "
        f"from harness.isolation import serve; serve({framework!r}, {theirs.fileno()})"
    )
    with theirs:
        command = [sys.executable, "-W", "ignore:resource_tracker", "-c", program]
        return subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours


def serve(framework: str, descriptor: int) -> None:
    connection = Connection(descriptor)
    multiprocessing.set_start_method("fork", force=True)
    for name in (*_FRAMEWORKS[framework], *_LIBRARIES):
        with contextlib.suppress(ImportError):  # a trial that needs it will say so
            import_module(name)
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            connection.send(_fork(connection.recv_bytes()))


def _fork(request: bytes) -> Any:
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.Process(target=_trial, args=(request, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(_TIMEOUT_SECONDS) else TrialError("it hung")
    except EOFError:
        return TrialError("its process died")
    finally:  # a worker that another loader leaves behind would take a core from the next trial
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)  # its resource tracker outlives this, and cleans up
        process.kill()
        process.join()


def _trial(request: bytes, connection: Connection) -> None:
    os.setsid()
    try:
        os.environ["STREAMTRAIN_CACHE_HOME"], function, arguments = pickle.loads(request)
        result = function(*arguments)
    except StreamtrainError as error:
        result = StreamtrainError(str(error))
    except Exception:
        result = TrialError(traceback.format_exc())
    connection.send(result)
