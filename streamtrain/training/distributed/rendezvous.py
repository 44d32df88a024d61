"""Waits for the other workers to start.

TensorFlow would wait for them itself, but it holds the GIL meanwhile, so no message could be printed and no
signal handled.
"""

import faulthandler
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from streamtrain.errors import LostWorkerError, StreamtrainError, listing, warn

_REMINDER_SECONDS, _LIMIT_SECONDS = 30, 900
_POLL_SECONDS, _CONNECT_SECONDS = 0.2, 2.0
_HANDSHAKE_SECONDS = 120  # from when all have started
_WATCHDOG_SCRIPT = """
import select, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr)
"""
_WATCHDOG_SECONDS = 3  # time for that script to start and print its message


def await_others(own: str, addresses: Sequence[str]) -> None:
    """Listen on the port of `own` until each other HOST:PORT has answered once.

    A worker that finishes waiting first hands its port to TensorFlow, which then answers for it.
    """
    missing = [address for address in addresses if address != own]
    began, has_reminded = time.monotonic(), False
    with _listening(own):
        while missing := [address for address in missing if not _answers(address)]:
            waited = time.monotonic() - began
            if waited > _LIMIT_SECONDS:
                raise LostWorkerError(
                    f"these workers have not started within {_LIMIT_SECONDS // 60} minutes, or cannot be "
                    f"reached from {own}: {listing(missing)}"
                )
            if waited > _REMINDER_SECONDS and not has_reminded:
                has_reminded = True
                warn(f"still waiting for these workers to start: {listing(missing)}")
            time.sleep(_POLL_SECONDS)


@contextmanager
def limited_handshake(addresses: Sequence[str]) -> Iterator[None]:
    """Exit with status 1 if the block hangs, as TensorFlow's handshake does if a worker has died.

    `faulthandler` can end the process without the GIL, but cannot print a reason. A watchdog process prints
    it, unless its input is closed in time. The watchdog cannot do the killing, because its signal would not
    reach a container's first process.
    """
    message = (
        f"error: cannot join the cluster of {listing(addresses)} within {_HANDSHAKE_SECONDS} s: "
        "a worker has ended, or another program has its port. Start all again."
    )
    watchdog = [sys.executable, "-I", "-S", "-c", _WATCHDOG_SCRIPT, str(_HANDSHAKE_SECONDS), message]
    with subprocess.Popen(watchdog, stdin=subprocess.PIPE), open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(_HANDSHAKE_SECONDS + _WATCHDOG_SECONDS, file=nowhere, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def _listening(address: str) -> socket.socket:
    """Listen on the address's port on every interface, as TensorFlow will. Nothing is accepted or read."""
    both = socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            ("", _host_and_port(address)[1]),
            family=socket.AF_INET6 if both else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=both,
        )
    except OSError as error:
        raise StreamtrainError(f"this worker cannot listen on the port of {address}: {error}") from None


def _answers(address: str) -> bool:
    try:
        socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
    except OSError:  # also if its host name does not resolve yet, as before its pod has started
        return False
    return True


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
