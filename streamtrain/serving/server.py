"""The websocket server: admits connections, and runs each one's requests in a thread."""

import asyncio
import contextlib
import logging
import signal
import ssl
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus

from websockets import ConnectionClosed, Request, Response
from websockets.asyncio.server import ServerConnection, serve

from streamtrain.errors import StreamtrainError
from streamtrain.serving.access import has_token
from streamtrain.serving.session import Service, Session

_LONGEST_ERROR = 2000  # characters; an error may quote the client's keys
_CLOSING_SECONDS = 1
_BUSY = "the server has all the connections that it allows"


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    token: str | None
    tls: ssl.SSLContext | None
    max_message: int  # bytes
    max_connections: int
    idle_timeout: float  # seconds


class Server:
    def __init__(self, service: Service, options: ServerOptions, log: Callable[[str], None]) -> None:
        self._service, self._options, self._log = service, options, log
        self._free = 1 if service.policy._keeps_own_state else options.max_connections
        self._threads = ThreadPoolExecutor(self._free)

    def run(self, announce: Callable[[str], None]) -> None:
        """Serve until SIGTERM or SIGINT. `announce` gets the address once it accepts connections."""
        with self._threads:
            asyncio.run(self._serve(announce))

    async def _serve(self, announce: Callable[[str], None]) -> None:
        options, stopped = self._options, asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        # The library would log a traceback for each client that hangs up or speaks another protocol.
        silent = logging.Logger(__name__, logging.CRITICAL)
        try:
            server = await serve(
                self._converse,
                options.host,
                options.port,
                ssl=options.tls,
                process_request=self._refusal,
                compression=None,
                max_size=options.max_message,
                max_queue=1,
                close_timeout=_CLOSING_SECONDS,
                server_header=None,
                logger=silent,
            )
        except OSError as error:
            raise StreamtrainError(
                f"cannot listen on {options.host} port {options.port}: {error.strerror or error}. "
                "See --host and --port."
            ) from None
        host, port = next(iter(server.sockets)).getsockname()[:2]
        announce(f"{'wss' if options.tls else 'ws'}://{f'[{host}]' if ':' in host else host}:{port}")
        await stopped.wait()
        server.close()
        with contextlib.suppress(TimeoutError):  # a client that never finishes its handshake
            await asyncio.wait_for(server.wait_closed(), 2 * _CLOSING_SECONDS)

    def _refusal(self, connection: ServerConnection, request: Request) -> Response | None:
        """The HTTP response to a request that is not to become a websocket."""
        if request.path.partition("?")[0] == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if "Origin" in request.headers:  # a browser always sends it, and lets any page reach localhost
            status, text = HTTPStatus.FORBIDDEN, "requests from web pages, with an Origin header, are refused"
        elif self._options.token and not has_token(
            request.headers.get_all("Authorization"), self._options.token
        ):
            status, text = HTTPStatus.UNAUTHORIZED, "the token is missing or wrong"
        elif not self._free:
            status, text = HTTPStatus.SERVICE_UNAVAILABLE, _BUSY
        else:
            return None
        self._log(f"{_address(connection)}: refused: {text}")
        return connection.respond(status, text + "\n")

    async def _converse(self, connection: ServerConnection) -> None:
        if not self._free:  # others finished their handshakes first
            await _close(connection, 1013, _BUSY)
            return
        address, ending = _address(connection), "closed"
        self._free -= 1
        self._log(f"{address}: connected")
        try:
            await self._answer_all(connection, lambda text: self._log(f"{address}: {text}"))
        except TimeoutError:
            ending = f"closed, since it was idle for {self._options.idle_timeout:g} s"
            await _close(connection, 1008, ending)
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == 1009:
                ending = "closed, since a message was larger than --max-message"
        finally:
            self._free += 1
            self._log(f"{address}: {ending}")

    async def _answer_all(self, connection: ServerConnection, log: Callable[[str], None]) -> None:
        loop, session = asyncio.get_running_loop(), Session(self._service, log)
        reply: bytes | str = self._service.greeting
        while True:
            async with asyncio.timeout(self._options.idle_timeout):
                await connection.send(reply)
                request = await connection.recv()
            try:
                reply = await loop.run_in_executor(self._threads, session.reply, request)
            except StreamtrainError as error:
                reply = str(error)[:_LONGEST_ERROR]
                log(f"error: {reply}")
            except Exception as error:  # the episode's state is now unknown
                log(f"error: {traceback.format_exc()}")
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await connection.send(f"the policy has failed: {error!r}"[:_LONGEST_ERROR])
                await _close(connection, 1011, "")
                return


async def _close(connection: ServerConnection, code: int, reason: str) -> None:
    """The library's own time limit does not cover a client that has stopped reading."""
    try:
        await asyncio.wait_for(connection.close(code, reason), 2 * _CLOSING_SECONDS)
    except TimeoutError:
        connection.transport.abort()


def _address(connection: ServerConnection) -> str:
    return "{}:{}".format(*connection.remote_address or ("unknown", 0))
