"""A pool of long-lived loader processes that survives their crashes.

`Pool.register` pickles a function, and `Pool.submit` queues a call of it. The queue lives in the parent. Each
process has a supervisor thread there, which takes the next call and sends it over that process's own socket.
No lock is shared between processes, so one that dies blocks no other: its supervisor starts a new one and
repeats the call. A process reports which episode it is reading (`worker.Activity`), so an episode that keeps
crashing or hangs becomes an `EpisodeError`.
"""

import itertools
import queue
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple, Self, TypeVar

import psutil

from streamtrain.errors import EpisodeError, StreamtrainError, warn
from streamtrain.storage.faults import allow_open_files, check_system_fault
from streamtrain.stream import pickling
from streamtrain.stream.platform import usable_cores
from streamtrain.stream.process import LoaderProcess
from streamtrain.stream.trace import LoaderTrace
from streamtrain.stream.worker import Load, tracing

_MAX_STARTUP_CRASHES = 20  # in one call, before it reaches an episode
_POLL_SECONDS = 0.25
_SLOW_SECONDS = 20.0  # on one episode, before a warning
_CHECK_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 1.0  # a longer one shows that the job was suspended
_OPEN_FILES, _OPEN_FILES_PER_WORKER = 1024, 32

Result = TypeVar("Result")


def default_workers() -> int:
    """Two processes on a small machine, otherwise half of the cores up to 16: the model needs the rest."""
    cores = usable_cores()
    return max(min(cores, 2), min(cores // 2, 16))


class PoolRole(NamedTuple):
    """What error messages call a pool's processes and their work, and how many crashes to tolerate."""

    noun: str = "loader"
    verb: str = "loading"
    max_crashes: int = 5  # on one episode, before it counts as unusable


class WorkerFunction:
    """A function of one argument, sent to each process once and dropped there after this object is freed."""

    _numbers = itertools.count()

    def __init__(self, local: Callable[[Any], Any], pickled: bool) -> None:
        self.number = next(self._numbers)
        self.local = local
        self.data, self.slots = pickling.pack(local) if pickled else (b"", [])


_Call = tuple[WorkerFunction, object, Future[Any], LoaderTrace | None]
_CallQueue = queue.SimpleQueue[_Call | None]  # None stops a supervisor
_Functions = weakref.WeakValueDictionary[int, WorkerFunction]


class Pool:
    """Runs function calls in `workers` processes. With 0 workers they run in the calling process.

    Args:
        load_timeout: seconds after which a process that is still on one episode is killed, and the episode
            counts as unusable. Without it, a slow load only causes a warning.

    Attributes:
        trace: if set, it is told of every episode that a call reads.
    """

    def __init__(
        self, workers: int | None, load_timeout: float | None = None, role: PoolRole | None = None
    ) -> None:
        self.workers = workers = default_workers() if workers is None else workers
        allow_open_files(_OPEN_FILES + _OPEN_FILES_PER_WORKER * workers)
        self.trace: LoaderTrace | None = None
        self._checks: list[Callable[[], None]] = []
        self._cpu_seconds: dict[int, float] = {}
        self._calls: _CallQueue = queue.SimpleQueue()
        self._functions: _Functions = weakref.WeakValueDictionary()
        self._supervisors = [
            _Supervisor(self._calls, self._functions, load_timeout, role or PoolRole())
            for _ in range(workers)
        ]
        self._finalizer = weakref.finalize(self, _stop, self._supervisors, self._calls)

    @property
    def current_episodes(self) -> list[str]:
        processes = [supervisor.process for supervisor in self._supervisors]
        return [key for process in processes if process and (key := process.activity.read()[0]) is not None]

    @property
    def replacements(self) -> int:
        """How many processes have died and been replaced."""
        return sum(supervisor.deaths for supervisor in self._supervisors)

    def cpu_seconds(self) -> float:
        """The CPU time that the processes have taken. One that has ended counts as it was last seen."""
        for process in filter(None, [supervisor.process for supervisor in self._supervisors]):
            with suppress(psutil.Error):
                seconds = sum(psutil.Process(process.pid).cpu_times()[:4])  # with its own children
                self._cpu_seconds[process.pid] = seconds
        return sum(self._cpu_seconds.values())

    def register(self, local: Callable[[Any], Any]) -> WorkerFunction:
        function = WorkerFunction(local, pickled=self.workers > 0)
        self._functions[function.number] = function
        return function

    def submit(self, function: WorkerFunction, argument: object) -> "Future[Any]":
        """Queue one call. If an episode keeps crashing or times out, the future raises `EpisodeError`."""
        if not self._finalizer.alive:
            raise StreamtrainError("the stream is closed")
        future: Future[Any] = Future()
        if self.workers:
            self._calls.put((function, argument, future, self.trace))
            return future
        with tracing(self.trace is not None) as loads:
            try:
                future.set_result(function.local(argument))
            except Exception as error:
                future.set_exception(error)
        if self.trace:
            self.trace.note_finished(future, loads)
        return future

    def result(self, future: "Future[Result]") -> Result:
        """Wait for a call's result. The functions given to `checking` run meanwhile, and may raise."""
        while True:
            self.check()
            if future.done() or wait([future], _CHECK_SECONDS).done:
                if self.trace:
                    self.trace.note_taken(future)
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


class _Supervisor(threading.Thread):
    """A thread that sends queued calls to one loader process, and replaces the process if it dies."""

    def __init__(
        self, calls: _CallQueue, functions: _Functions, load_timeout: float | None, role: PoolRole
    ) -> None:
        super().__init__(name="streamtrain-loader", daemon=True)
        self.process: LoaderProcess | None = None
        self.deaths = 0
        self.stopping = False
        self._calls = calls
        self._functions = functions
        self._load_timeout = load_timeout
        self._role = role
        self.start()

    def run(self) -> None:
        with suppress(OSError):  # tried again for the first call, which can report the failure
            self.process = LoaderProcess()
        while self._serve(self._calls.get()):
            pass
        if self.process:
            self.process.end()
            self.process = None

    def _serve(self, call: _Call | None) -> bool:
        """Run one call. This is a method so that an idle thread keeps no `WorkerFunction` alive."""
        if call is None:
            return False
        function, argument, future, trace = call
        if future.set_running_or_notify_cancel():
            try:
                succeeded, value, loads = self._call_with_retries(function, argument, trace is not None)
            except Exception as error:
                succeeded, value, loads = False, error, []
            if trace:
                trace.note_finished(future, loads)
            (future.set_result if succeeded else future.set_exception)(value)
        return True

    def _call_with_retries(
        self, function: WorkerFunction, argument: object, traced: bool
    ) -> tuple[bool, Any, list[Load]]:
        crashes: Counter[str | None] = Counter()
        while not self.stopping:
            process = self.process = self.process or LoaderProcess()
            try:
                self._register(process, function)
                process.connection.send(("call", function.number, argument, traced))
                self._wait(process)
                return process.connection.recv()
            except (EOFError, OSError) as error:
                self._handle_crash(process, crashes)
                check_system_fault(error)
        raise StreamtrainError("the stream is closed")

    def _register(self, process: LoaderProcess, function: WorkerFunction) -> None:
        for number in [number for number in process.functions if number not in self._functions]:
            process.connection.send(("drop", number))
            process.functions.remove(number)
        if function.number not in process.functions:
            process.connection.send(("register", function.number, function.data, len(function.slots)))
            for slot in function.slots:
                send_handle(process.connection, slot.descriptor, process.pid)
            process.functions.add(function.number)

    def _wait(self, process: LoaderProcess) -> None:
        reported, polled, suspensions = None, time.monotonic(), list[tuple[float, float]]()
        while not process.connection.poll(_POLL_SECONDS):
            if self.stopping or process.has_ended:  # its own child may keep the socket open
                raise EOFError
            key, seconds = process.activity.read()
            if (now := time.monotonic()) - polled > _LONGEST_POLL_SECONDS:
                suspensions.append((polled, now))
            polled, began = now, now - seconds
            seconds -= sum(max(0, end - max(start, began)) for start, end in suspensions)
            if key is not None and self._load_timeout and seconds > self._load_timeout:
                process.end()
                self.process = None
                raise EpisodeError(
                    key, f"it was still {self._role.verb} after {self._load_timeout:g} s (--load-timeout)"
                )
            if seconds > _SLOW_SECONDS and key != reported:
                reported = key
                warn(
                    f"episode {key!r} has been {self._role.verb} for {seconds:.0f} s in process "
                    f"{process.pid}. Still waiting; --load-timeout sets a limit."
                )

    def _handle_crash(self, process: LoaderProcess, crashes: Counter[str | None]) -> None:
        cause = process.end()
        key, _ = process.activity.read()
        self.process = None
        if self.stopping:
            return
        self.deaths += 1
        crashes[key] += 1
        if key is not None and crashes[key] == self._role.max_crashes:
            hint = "; the system may be out of memory" if cause == "SIGKILL" else ""
            raise EpisodeError(
                key, f"it crashed its {self._role.noun} process {crashes[key]} times ({cause}{hint})"
            )
        if crashes[None] == _MAX_STARTUP_CRASHES:
            raise StreamtrainError(f"{self._role.noun} processes keep exiting at start-up ({cause})")


def _stop(supervisors: list[_Supervisor], calls: _CallQueue) -> None:
    """Stop the pool. Loader processes hold nothing that needs saving, so they are killed."""
    for supervisor in supervisors:
        supervisor.stopping = True
    for supervisor in supervisors:
        calls.put(None)
        if process := supervisor.process:
            process.kill()
    for supervisor in supervisors:
        if supervisor is not threading.current_thread():
            supervisor.join()
