"""Decides who may connect: the address, the token and TLS."""

import hmac
import ipaddress
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path

from streamtrain.errors import StreamtrainError, warn
from streamtrain.runtime.messages import TOKEN_SCHEME
from streamtrain.storage.text import decode

_SHORT_TOKEN, _LONGEST_TOKEN = 16, 1024
_MAKE_TOKEN = 'python -c "import secrets; print(secrets.token_urlsafe())" > token.txt'


def read_token(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            token = decode(file.read(8 * _LONGEST_TOKEN)).strip()
    except (OSError, ValueError) as error:
        raise StreamtrainError(
            f"cannot read --token-file {path}: {getattr(error, 'strerror', error)}"
        ) from None
    if not (token.isascii() and token.isprintable() and 0 < len(token) <= _LONGEST_TOKEN):
        raise StreamtrainError(
            f"--token-file {path} must hold one line of 1 to {_LONGEST_TOKEN} ASCII characters. "
            f"Make one with: {_MAKE_TOKEN}"
        )
    if len(token) < _SHORT_TOKEN:
        warn(f"a token of {len(token)} characters can be guessed. Make a longer one with: {_MAKE_TOKEN}")
    return token


def has_token(authorizations: Sequence[str], token: str) -> bool:
    """Whether the values of a request's Authorization header give the token."""
    wanted = f"{TOKEN_SCHEME} {token}".encode()
    return any(hmac.compare_digest(it.encode(errors="replace"), wanted) for it in authorizations)


def check_exposure(host: str, token: str | None, waived: bool, tls: ssl.SSLContext | None) -> None:
    """Raise if other computers could connect without a token, unless that was asked for."""
    if token and waived:
        raise StreamtrainError("give --token-file or --no-token, not both")
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise StreamtrainError(f"--host: cannot find {host!r} ({error})") from None
    if all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found):
        return
    if not (token or waived):
        raise StreamtrainError(
            f"other computers can reach --host {host}, so it needs --token-file FILE. Make one with: "
            f"{_MAKE_TOKEN}. To let anyone on the network use the policy, give --no-token."
        )
    if not tls:
        warn("without --tls-cert, anyone on the network can read the messages and change the commands")


def tls_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if not certificate:
        if key:
            raise StreamtrainError("--tls-key needs --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:  # with a password, so that an encrypted key fails rather than prompts
        context.load_cert_chain(Path(certificate).expanduser(), key and Path(key).expanduser(), password="")
    except OSError as error:
        files = f"{certificate} and {key}" if key else certificate
        raise StreamtrainError(
            f"cannot load a certificate and its unencrypted key, both as PEM, from {files}: {error}"
        ) from None
    return context
