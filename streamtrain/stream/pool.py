"""Persistent loader processes that pull from one queue.

The queue lives in the parent. One thread per process takes the next entry whenever its process is
idle, and passes it on over that process's own socket. No lock is shared between processes, so one that
dies blocks nobody: its thread starts another and hands it the same entry.
"""

import itertools
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple, Self, TypeVar

from streamtrain.errors import EpisodeError, StreamtrainError, warn
from streamtrain.stream import pickling
from streamtrain.stream.platform import usable_cores
from streamtrain.stream.process import LoaderProcess

_MOST_IDLE_CRASHES = 20  # for one entry, with no episode in hand: the process cannot even start
_POLL_SECONDS = 0.25
SLOW_SECONDS = 20.0
_CHECK_SECONDS = 0.1

Result = TypeVar("Result")


def default_workers() -> int:
    """Two on a small machine, otherwise half of the cores up to 16: the model needs the rest."""
    cores = usable_cores()
    return max(min(cores, 2), min(cores // 2, 16))


class PoolRole(NamedTuple):
    """What a pool's processes are for.

    Attributes:
        most_crashes: on one episode, before the episode is blamed.
    """

    noun: str = "loader"
    doing: str = "loading"
    most_crashes: int = 5


class WorkerFunction:
    """A function of one argument, sent to each process once. They drop it when this object dies."""

    _numbers = itertools.count()

    def __init__(self, function: Callable[[Any], Any], shipped: bool) -> None:
        self.number = next(self._numbers)
        self.function = function
        self.data, self.slots = pickling.pack(function) if shipped else (b"", [])


class Pool:
    """Runs jobs in `workers` processes, or with 0 in the caller.

    Args:
        load_timeout: seconds after which a process that is still on one episode is killed, and the
            episode is blamed. Without it a slow load is reported and waited for.
    """

    def __init__(
        self, workers: int | None, load_timeout: float | None = None, role: PoolRole | None = None
    ) -> None:
        self.workers = workers = default_workers() if workers is None else workers
        self._checks: list[Callable[[], None]] = []
        self._entries: _Entries = queue.SimpleQueue()
        self._jobs: weakref.WeakValueDictionary[int, WorkerFunction] = weakref.WeakValueDictionary()
        self._supervisors = [
            _Supervisor(self._entries, self._jobs, load_timeout, role or PoolRole()) for _ in range(workers)
        ]
        self._finalizer = weakref.finalize(self, _stop, self._supervisors, self._entries)

    @property
    def episodes_in_hand(self) -> list[str]:
        processes = [supervisor.process for supervisor in self._supervisors]
        return [key for process in processes if process and (key := process.activity.read()[0]) is not None]

    @property
    def replacements(self) -> int:
        """How many processes have died and been replaced."""
        return sum(supervisor.deaths for supervisor in self._supervisors)

    def job(self, function: Callable[[Any], Any]) -> WorkerFunction:
        job = WorkerFunction(function, shipped=self.workers > 0)
        self._jobs[job.number] = job
        return job

    def submit(self, job: WorkerFunction, argument: object) -> "Future[Any]":
        """Queue one call. If an episode keeps crashing or times out, the result is its `EpisodeError`."""
        if not self._finalizer.alive:
            raise StreamtrainError("the stream is closed")
        future: Future[Any] = Future()
        if self.workers:
            self._entries.put((job, argument, future))
            return future
        try:
            future.set_result(job.function(argument))
        except Exception as error:
            future.set_exception(error)
        return future

    def result(self, future: "Future[Result]") -> Result:
        """Wait for a call. The checks run first, and often while waiting; they stop the wait by raising."""
        while True:
            self.check()
            if future.done() or wait([future], _CHECK_SECONDS).done:
                return future.result()

    def check(self) -> None:
        for check in self._checks:
            check()

    @contextmanager
    def checking(self, check: Callable[[], None]) -> Iterator[None]:
        self._checks.append(check)
        try:
            yield
        finally:
            self._checks.remove(check)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_Entries = queue.SimpleQueue[tuple[WorkerFunction, object, Future[Any]] | None]


class _Supervisor(threading.Thread):
    """Keeps one process alive and busy."""

    def __init__(
        self,
        entries: _Entries,
        jobs: "weakref.WeakValueDictionary[int, WorkerFunction]",
        load_timeout: float | None,
        role: PoolRole,
    ) -> None:
        super().__init__(name="streamtrain-loader", daemon=True)
        self.process: LoaderProcess | None = None
        self.deaths = 0
        self.stopping = False
        self._entries = entries
        self._jobs = jobs
        self._load_timeout = load_timeout
        self._role = role
        self.start()

    def run(self) -> None:
        try:
            self.process = LoaderProcess()
        except OSError:
            self.process = None  # tried again for the first entry, which can report the failure
        while self._serve(self._entries.get()):
            pass
        if self.process:
            self.process.end()
            self.process = None

    def _serve(self, entry: tuple[WorkerFunction, object, "Future[Any]"] | None) -> bool:
        if entry is None:
            return False
        job, argument, future = entry
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._call(job, argument))
            except Exception as error:
                future.set_exception(error)
        return True

    def _call(self, job: WorkerFunction, argument: object) -> Any:
        crashes: Counter[str | None] = Counter()
        while not self.stopping:
            process = self.process = self.process or LoaderProcess()
            try:
                self._send(process, job, argument)
                self._wait(process)
                succeeded, value = process.connection.recv()
            except (EOFError, OSError):
                self._bury(process, crashes)
                continue
            if succeeded:
                return value
            raise value
        raise StreamtrainError("the stream is closed")

    def _send(self, process: LoaderProcess, job: WorkerFunction, argument: object) -> None:
        for number in [number for number in process.jobs if number not in self._jobs]:
            process.connection.send(("forget", number))
            process.jobs.remove(number)
        if job.number not in process.jobs:
            process.connection.send(("learn", job.number, job.data, len(job.slots)))
            for slot in job.slots:
                send_handle(process.connection, slot.descriptor, process.pid)
            process.jobs.add(job.number)
        process.connection.send(("run", job.number, argument))

    def _wait(self, process: LoaderProcess) -> None:
        reported = None
        while not process.connection.poll(_POLL_SECONDS):
            if self.stopping or process.has_ended:  # a child of its own may hold the socket open
                raise EOFError
            key, seconds = process.activity.read()
            if key is not None and self._load_timeout and seconds > self._load_timeout:
                process.end()
                self.process = None
                raise EpisodeError(
                    key, f"it was still {self._role.doing} after {self._load_timeout:g} s (--load-timeout)"
                )
            if seconds > SLOW_SECONDS and key != reported:
                reported = key
                warn(
                    f"episode {key!r} has been {self._role.doing} for {seconds:.0f} s in process "
                    f"{process.pid}. Still waiting; --load-timeout sets a limit."
                )

    def _bury(self, process: LoaderProcess, crashes: Counter[str | None]) -> None:
        cause = process.end()
        key, _ = process.activity.read()
        self.process = None
        if self.stopping:
            return
        self.deaths += 1
        crashes[key] += 1
        if key is not None and crashes[key] == self._role.most_crashes:
            hint = "; the system may be out of memory" if cause == "SIGKILL" else ""
            raise EpisodeError(
                key, f"it ended its {self._role.noun} process {self._role.most_crashes} times ({cause}{hint})"
            )
        if crashes[None] == _MOST_IDLE_CRASHES:
            raise StreamtrainError(f"{self._role.noun} processes keep ending before they begin ({cause})")


def _stop(supervisors: list[_Supervisor], entries: _Entries) -> None:
    """Loaders hold nothing that needs saving, so they are killed rather than waited for."""
    for supervisor in supervisors:
        supervisor.stopping = True
    for supervisor in supervisors:
        entries.put(None)
        if process := supervisor.process:
            process.kill()
    for supervisor in supervisors:
        if supervisor is not threading.current_thread():
            supervisor.join()
