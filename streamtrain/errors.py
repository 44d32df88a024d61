"""Errors that a user can fix, and helpers that word their messages."""

import difflib
import importlib
import os
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from itertools import dropwhile
from numbers import Integral
from types import ModuleType
from typing import Any


class StreamtrainError(Exception):
    """Bad usage or bad input. The message names the cause and the remedy."""


class EpisodeError(StreamtrainError):
    """One episode cannot be used. `key` names it and `reason` says why."""

    _kind = "unreadable"  # of the problem that `inspect` reports

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"episode {key!r}: {reason}")
        self.key = key
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.key, self.reason), self.__dict__


class DataError(StreamtrainError):
    """A field can be read, but its values would be wrong. `kind` is that of the problem in `inspect`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(f"{kind}: {message}")
        self.kind = kind


class LostWorkerError(StreamtrainError):
    """Another machine of the run has died or cannot be reached. The user's input is not at fault."""


class StreamtrainWarning(UserWarning):
    """The work continues, but perhaps not as the user intended."""


warning_listeners: list[Callable[[str], None]] = []  # such as a run's log


def warn(message: str) -> None:
    for listener in warning_listeners:
        listener(message)
    warnings.warn(printable_lines(message), StreamtrainWarning, stacklevel=2)


def show_warnings_plainly() -> None:
    def show(message: Warning | str, category: type[Warning], *place: object, **more: object) -> None:
        kind = "" if issubclass(category, StreamtrainWarning) else f"{category.__name__}: "
        print(printable_lines(f"warning: {kind}{message}"), file=sys.stderr, flush=True)

    warnings.showwarning = show


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def shell_word(text: str) -> str:
    """Quote a text for a command that the user may copy. Control characters are written as escapes."""
    if text.isprintable():
        return shlex.quote(text)
    return (
        "$'" + os.fsencode(text).decode("latin-1").encode("unicode_escape").decode().replace("'", r"\'") + "'"
    )


def check_whole(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise StreamtrainError(f"{name} must be a whole number of at least {least}, not {value!r}")


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Join names for a message, as in `a, b, c and 5 more`."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """A message for a name that does not exist, which suggests the closest valid ones."""
    valid = list(valid)
    if "," in name and all(part.strip() in valid for part in name.split(",")):
        return f"unknown {kind} {name!r}. Separate them with spaces, not commas."
    stem = name.lstrip("-")  # leading dashes would make all flags look similar
    near = [other for other in valid if len(stem) > 1 and _initials(other) == stem]
    if not near:
        stems = {other.lstrip("-"): other for other in valid}
        near = [stems[other] for other in difflib.get_close_matches(stem, stems)]
        near += [other for other in valid if name and name.lower() in other.lower()]
    if near := list(dict.fromkeys(near))[:3]:
        return f"unknown {kind} {name!r}. Did you mean {' or '.join(near)}?"
    return f"unknown {kind} {name!r}. Choose from: {listing(valid, 30) or '(none)'}"


def _initials(name: str) -> str:
    return "".join(word[:1] for word in name.replace("-", "_").split("_"))


def own_traceback(error: BaseException) -> str:
    """Format a traceback from the user's code on, without the streamtrain frames that led there."""
    trace = traceback.TracebackException.from_exception(error)
    ours = (os.path.dirname(__file__) + os.sep, "<frozen")
    frames = list(dropwhile(lambda frame: frame.filename.startswith(ours), trace.stack))
    trace.stack[:] = frames or trace.stack
    return "".join(trace.format()).rstrip()


def install_command(extra: str) -> str:
    metadata = importlib.import_module("importlib.metadata")  # too slow for every loader to import
    # Name the package only if it is installed. Otherwise pip would look for it in an index.
    is_installed = any(metadata.distributions(name="streamtrain"))
    project = "streamtrain" if is_installed else os.path.dirname(os.path.dirname(__file__))
    return f'pip install "{project}[{extra}]"'


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StreamtrainError(
            f"{purpose} needs {module.partition('.')[0]}, which could not be imported ({error}). "
            f"Run: {install_command(extra)}"
        ) from error


def import_package(module: str, package: str | None, purpose: str) -> Any:
    """As `require`, for code that also runs where streamtrain is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"Run: pip install {package}" if package else "Install it as it was for training."
        raise StreamtrainError(f"{purpose} needs {package or module} ({error}). {remedy}") from error
