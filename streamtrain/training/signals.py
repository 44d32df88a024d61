"""Defers SIGINT, SIGTERM and SIGHUP until the run is at a point where it can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


def exception_for(number: int) -> BaseException:
    """The exception that ends the program as this signal would, with the exit status 128 + its number."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def signal_behind(error: BaseException) -> int | None:
    if isinstance(error, SignalledError):
        return error.number
    if (
        isinstance(error, SystemExit)
        and isinstance(error.code, int)
        and error.code - 128 in signal.valid_signals()
    ):
        return error.code - 128
    return signal.SIGINT if isinstance(error, KeyboardInterrupt) else None


class Signals:
    """Defers signals. `received` is the number of the deferred signal, if any, and `check` raises it."""

    def __init__(self) -> None:
        self.received: int | None = None

    def check(self) -> None:
        if self.received is not None:
            raise SignalledError(self.received)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Defer signals within the block, except a second Ctrl-C. This works only in the main thread."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        former = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in former.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number


class SignalledError(Exception):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.number = number
