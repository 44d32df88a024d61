"""Data at a URL, reached through fsspec. Formats do not call this module: `storage.files` does.

What a server says of its files is reused for a short time, so that a cached epoch makes few requests.
"""

import contextlib
import importlib
import logging
import os
import random
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar

from streamtrain.errors import StreamtrainError, install_command
from streamtrain.storage.faults import UnreachableError
from streamtrain.storage.lru import Lru

Result = TypeVar("Result")

PATIENCE_SECONDS = 120.0  # how long a failing request is tried again, beyond the driver's own attempts

_SCHEME = re.compile(r"([a-z][a-z0-9+]*)://")
_WITH_CREDENTIALS = re.compile(
    r"[^/]*//[^/]*:[^/]*@|.*\?.*(signature|sig|token|key|credential)[\w-]*=", re.IGNORECASE
)
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|ACCESS_KEY|S3_KEY")
_TAGS = ("generation", "ETag", "etag", "blob_id")  # a listing and a single request give the same one
_TIMES = ("mtime", "created")
_FRESH_SECONDS, _TIME_SHARE = 30.0, 0.01  # an answer is reused for longer if it took long to get
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_REFUSAL = re.compile(r"credential|unauthori[sz]ed|forbidden|access ?denied|gated|\b40[13]\b", re.IGNORECASE)
_CREDENTIALS = {
    "s3": "Set AWS_PROFILE or the AWS_ variables of a key; for a public bucket, FSSPEC_S3_ANON=true.",
    "gs": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS.",
    "hf": "Run `hf auth login`, or set HF_TOKEN.",
}


class Url(PurePosixPath):
    """A URL with the name operations of a path, such as `/` and `parent`. It does no I/O."""

    def __str__(self) -> str:
        url = re.sub(r"^([a-z0-9+]+):(/|$)", r"\1://", super().__str__())  # pathlib merges the slashes
        return re.sub(r"^file://", "file:///", url)


class Entry(NamedTuple):
    kind: str  # `file` or `directory`
    size: int
    version: str  # empty if the server gives none


class _Answer(NamedTuple):
    value: Any
    until: float


_answers = Lru(500_000)  # weighed in entries
logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # or it prints a traceback for each failure


def is_url(location: str | os.PathLike[str]) -> bool:
    return _SCHEME.match(os.fspath(location)) is not None


def checked_url(url: str) -> str:
    """Reject a URL that holds a password or a signature, since it would be stored in the run folder."""
    if _WITH_CREDENTIALS.match(url):
        scheme = url.partition(":")[0]
        raise StreamtrainError(
            f"the {scheme}:// address holds credentials, which would be stored with the run. Leave them out. "
            + _CREDENTIALS.get(scheme, "Put them in fsspec's configuration.")
        )
    return url


def connect(url: str) -> None:
    """Ask for `url` without waiting for a server that is down, as for an address that may be mistyped."""
    forget()
    with contextlib.suppress(FileNotFoundError):
        request(checked_url(url), lambda system: system.info(url), patience=0)


def forget() -> None:
    _answers.clear()


def describe(url: str, afresh: bool = False) -> Entry:
    """Raises FileNotFoundError. From the second file of a folder on, one listing answers for all."""
    folder, _, name = url.rstrip("/").rpartition("/")
    listed: dict[str, Entry] = {}
    if not afresh and not _answers.get(("entry", url)) and _answers.get(("tagged", folder)):
        with contextlib.suppress(FileNotFoundError):
            listed = entries(folder)
        if name not in listed:
            raise FileNotFoundError(url)
        return listed[name]
    ask = partial(_entry_at, url)
    if (entry := ask(None) if afresh else _remembered(("entry", url), ask)) is None:
        raise FileNotFoundError(url)
    return entry


def entries(url: str) -> dict[str, Entry]:
    """What is directly under `url`, by name. The driver follows the pages. Raises FileNotFoundError."""
    url = url.rstrip("/")

    def ask(patience: float | None) -> dict[str, Entry]:
        found = request(url, lambda system: system.ls(url, detail=True), patience)
        # An object whose name ends in a slash only marks a folder.
        named = (it for it in found if it["type"] == "directory" or not it["name"].endswith("/"))
        own = _filesystem(url)._strip_protocol(url).strip("/")
        return {
            os.path.basename(it["name"].rstrip("/")): _entry(it)
            for it in named
            if it["name"].strip("/") != own
        }

    return _remembered(("entries", url), ask)


def read_range(url: str, start: int, stop: int) -> bytes:
    """These bytes, or none if the file has become shorter. A response that ends early is asked for again."""

    def read(system: Any) -> bytes:
        try:
            if len(data := system.cat_file(url, start=start, end=stop)) != stop - start:
                raise ConnectionError(f"got {len(data):,} of {stop - start:,} bytes")
            return data
        except OSError:
            if system.info(url)["size"] < stop:
                return b""
            raise

    return request(url, read) if stop > start else b""


def request(url: str, call: Callable[[Any], Result], patience: float | None = None) -> Result:
    """Call a method of the URL's file system. After a failure that may pass, wait longer each time."""
    deadline = time.monotonic() + (PATIENCE_SECONDS if patience is None else patience)
    pause = _FIRST_PAUSE
    while True:
        try:
            (system := _filesystem(url)).invalidate_cache()
            return call(system)
        except (FileNotFoundError, StreamtrainError):
            raise
        except Exception as error:  # each driver raises its own kinds
            cause = _without_secrets(f"{type(error).__name__}: {error}")
            if isinstance(error, PermissionError) or _REFUSAL.search(re.sub(r"\S*/\S*", "", cause)):
                advice = _CREDENTIALS.get(url.partition(":")[0], "")
                failure = UnreachableError(f"no access to {url} ({cause}). {advice}".strip())
            elif time.monotonic() + pause > deadline:
                failure = UnreachableError(f"cannot reach {url} ({cause})")
            else:
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # or loaders would ask in step
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
        raise failure  # outside the handler, so that no traceback shows the driver's own text


def _filesystem(url: str) -> Any:
    try:
        return importlib.import_module("fsspec").core.url_to_fs(url)[0]
    except (ImportError, ValueError) as error:
        is_ours = url.partition(":")[0] in _CREDENTIALS
        remedy = f"Run: {install_command('remote')}" if is_ours else "Install the driver for that protocol."
        raise StreamtrainError(f"cannot open {url} ({error}). A URL needs fsspec. {remedy}") from None


def _entry(info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry("directory", 0, "")
    version = next((str(info[key]).strip('"') for key in (*_TAGS, *_TIMES) if info.get(key)), "")
    return Entry(info["type"], info["size"], version)


def _entry_at(url: str, patience: float | None) -> Entry | None:
    try:
        info = request(url, lambda system: system.info(url), patience)
    except FileNotFoundError:
        return None
    if info["type"] == "file" and any(map(info.get, _TAGS)):
        _answers.put(("tagged", url.rpartition("/")[0]), True)
    return _entry(info)


def _remembered(key: tuple[str, str], ask: Callable[[float | None], Result]) -> Result:
    """While the server is down, its last answer holds, so a run whose files are cached goes on."""
    known, began = _answers.get(key), time.monotonic()
    if known and began < known.until:
        return known.value
    try:
        value = ask(0 if known else None)
    except UnreachableError:
        if not known:
            raise
        value = known.value
    now, weight = time.monotonic(), len(value) + 1 if isinstance(value, dict) else 1
    until = now + min(max(_FRESH_SECONDS, (now - began) / _TIME_SHARE), 20 * _FRESH_SECONDS)
    return _answers.put(key, _Answer(value, until), min(weight, _answers.capacity // 2)).value


def _without_secrets(text: str) -> str:
    """A driver's message may quote a signed URL, or the key that it has used."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) > 3:
            text = text.replace(value, "...")
    return " ".join(re.sub(r"(://\S*?)\?[^\s'\"]*", r"\1", text).split())[:300]
