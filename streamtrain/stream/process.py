"""Starts and stops one loader process, from the parent's side."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection

from streamtrain.stream.slots import Slot
from streamtrain.stream.worker import Activity

# A fresh interpreter, since multiprocessing would run the user's script, and its imports, again.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from streamtrain.stream.worker import main; main(*map(int, sys.argv[2:]))"
)
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class LoaderProcess:
    """A running `worker.main`, with the socket and the shared `Activity` that connect it to the parent."""

    def __init__(self) -> None:
        self.activity = Activity(Slot())
        self.functions: set[int] = set()  # numbers of the functions that it has been sent
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        self._parent_pipe = os.fdopen(writing, "wb")
        with theirs, os.fdopen(reading, "rb"):
            for end in (ours, theirs):
                end.setblocking(True)  # whatever socket.setdefaulttimeout says
            descriptors = theirs.fileno(), self.activity.slot.descriptor, reading
            search_path = json.dumps([os.fspath(entry) for entry in sys.path])
            self._process = subprocess.Popen(
                [sys.executable, "-uPc", _BOOT, search_path, *map(str, (*descriptors, os.getpid()))],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a loader prints must not mix with a command's results
                env=os.environ | dict.fromkeys(_THREAD_LIMITS, "1"),
                process_group=0,  # Ctrl-C does not reach it, and one signal kills it with its children
            )
        self.connection = Connection(ours.detach())

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        if self._process.returncode is None:  # once it is reaped, another process may have its id
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def end(self) -> str:
        """Kill the process if it still runs, and return how it ended: `SIGSEGV` or `exit status 3`."""
        self.kill()
        status = self._process.wait()
        self.connection.close()
        self._parent_pipe.close()
        with contextlib.suppress(ValueError):
            return signal.Signals(-status).name
        return f"exit status {status}"
