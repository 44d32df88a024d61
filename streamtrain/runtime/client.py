"""A policy that runs on another computer, in `streamtrain serve`."""

import asyncio
import contextlib
import os
import ssl
import threading
from collections.abc import Coroutine, Mapping, Sequence
from concurrent import futures
from functools import cache
from typing import Any

from streamtrain.errors import StreamtrainError, check_whole, import_package
from streamtrain.runtime.messages import OWN_KEY, PROTOCOL_VERSION, TOKEN_SCHEME, Codec
from streamtrain.runtime.observations import check_is_dict
from streamtrain.runtime.policy import Answer, Call, Policy, State
from streamtrain.runtime.signature import Arrays, Signature

_LEAST_SECONDS_TO_CONNECT = 5.0
_RECONNECTING = "Call reset() to connect again and begin a new episode."


def connect(
    url: str,
    *,
    token: str | None = None,
    timeout: float = 2.0,
    ca_file: str | os.PathLike[str] | None = None,
    seed: int | None = None,
) -> "RemotePolicy":
    """Connect to `streamtrain serve`. The result is used like a local policy, and closed at the end.

    Args:
        url: `ws://HOST:PORT`, or `wss://HOST:PORT` for TLS.
        token: the contents of the server's `--token-file`.
        timeout: the seconds that a step may take. After that it raises, and the episode is over.
        ca_file: the certificate to trust, if the system does not.
        seed: the seed of sampling heads. Default: different each time.
    """
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise StreamtrainError(f"`timeout` must be a number of seconds above 0, not {timeout!r}")
    url = url if "://" in url else f"ws://{url}"
    if ca_file is not None and not url.startswith("wss://"):
        raise StreamtrainError(f"`ca_file` is for TLS, so the address must begin with wss://, not {url}")
    policy = RemotePolicy(url, token, timeout, ca_file)
    if seed is not None:
        policy._begin(seed)
    return policy


class RemotePolicy(Policy):
    """The server holds the episode's state. If the connection is lost, only `reset()` makes a new one."""

    def __init__(
        self, url: str, token: str | None, timeout: float, ca_file: str | os.PathLike[str] | None
    ) -> None:
        self._url, self._token, self._timeout, self._ca_file = url, token, timeout, ca_file
        self._websockets = import_package("websockets.asyncio.client", "websockets", "a remote policy")
        self._codec = Codec()
        self._connection: Any = None
        self._served = self._open()
        super().__init__(Signature.from_json(self._served))

    def close(self) -> None:
        """Close the connection. `reset()` opens another."""
        if self._connection is not None:
            with contextlib.suppress(Exception):
                _within(self._timeout, self._connection.close())
            self._abort()

    def __enter__(self) -> "RemotePolicy":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if getattr(self, "_connection", None) is not None:  # or it would keep one of the server's places
            self._abort()

    def _open(self) -> dict[str, Any]:
        """Connect, and return the stored form of the served policy's signature."""

        async def greeting() -> Any:
            self._connection = await self._websockets.connect(
                self._url,
                ssl=ssl.create_default_context(cafile=self._ca_file) if self._url.startswith("wss") else None,
                additional_headers={"Authorization": f"{TOKEN_SCHEME} {self._token.strip()}"}
                if self._token
                else None,
                compression=None,
                max_size=None,
                open_timeout=None,
                proxy=None,
            )
            if isinstance(message := await self._connection.recv(), str):
                raise StreamtrainError(message)
            return self._codec.unpack(message).get(OWN_KEY)

        try:
            own = _within(max(self._timeout, _LEAST_SECONDS_TO_CONNECT), greeting())
        except Exception as error:  # from the socket, TLS, HTTP or the websocket
            self._abort()
            refusal = getattr(getattr(error, "response", None), "body", b"").decode(errors="replace").strip()
            cause = refusal[:300] or str(error) or "the server hung up. If it has no TLS, use ws://."
            raise StreamtrainError(f"cannot connect to {self._url}: {cause}") from None
        if not isinstance(own, dict) or own.get("version") != PROTOCOL_VERSION:
            self.close()
            raise StreamtrainError(f"{self._url} is not a `streamtrain serve` that this client can talk to")
        return own["signature"]

    def _abort(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.loop.call_soon_threadsafe(connection.transport.abort)

    def _begin(self, seed: int | None) -> None:
        if seed is not None:
            check_whole("`seed`", seed, 0)
        self._latest = None
        request = [{OWN_KEY: {"call": "reset", "seed": None if seed is None else int(seed)}}]
        with contextlib.suppress(StreamtrainError):  # the server may have closed an idle connection
            self._exchange(request)
            return
        self._abort()
        if self._open() != self._served:
            self.close()
            raise StreamtrainError(f"{self._url} now serves another policy. Connect to it again.")
        self._exchange(request)

    def _take(self, calls: Sequence[tuple[Call, Mapping[str, Any]]]) -> Answer:
        for _, observation in calls:
            check_is_dict(self.signature, observation)
        reply = self._exchange(
            [{OWN_KEY: {"call": call}, "observation": _text_keys(it)} for call, it in calls]
        )
        return Answer(*({name: it.copy() for name, it in reply[part].items()} for part in Answer._fields))

    def _exchange(self, requests: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Send all requests before reading any reply. Returns the last reply, or raises the first error."""
        messages, connection = list(map(self._codec.pack, requests)), self._connection
        if connection is None:
            raise StreamtrainError(f"the connection to {self._url} is closed. {_RECONNECTING}")

        async def exchange() -> list[Any]:
            for message in messages:
                await connection.send(message)
            return [await connection.recv() for _ in messages]

        try:
            replies = _within(self._timeout, exchange())
        except BaseException as error:
            self._abort()  # or a late reply would be taken for the next step's
            if not isinstance(error, Exception):
                raise
            raise StreamtrainError(f"lost the connection to {self._url}: {error}. {_RECONNECTING}") from None
        for reply in replies:
            if isinstance(reply, str):
                raise StreamtrainError(reply)
            for text in (found := self._codec.unpack(reply)).get("warnings", ()):
                self._warn(text)
        return found

    def _initial_state(self, count: int) -> State:
        raise StreamtrainError("a remote policy cannot be rolled out. Give the run or the export itself.")

    def _step(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        raise NotImplementedError


def _text_keys(value: Any) -> Any:
    """A field's name is made from the keys as text, and msgpack takes no numbers as keys."""
    return {str(key): _text_keys(it) for key, it in value.items()} if isinstance(value, Mapping) else value


def _within(seconds: float, work: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine with a time limit. The blocking client of `websockets` has none for sending."""
    try:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, seconds), _event_loop()).result()
    except (asyncio.TimeoutError, futures.TimeoutError):  # noqa: UP041  (they differ in Python 3.10)
        raise TimeoutError(f"no answer within {seconds:g} s") from None


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="streamtrain client", daemon=True).start()
    return loop
