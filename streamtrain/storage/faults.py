"""Errors that come from the disk or the system, and say nothing about the file that was being used."""

import contextlib
import errno
import os
import re
import resource
import time
from collections.abc import Callable, Collection, Iterator
from functools import wraps
from typing import ParamSpec, TypeVar

from streamtrain.errors import StreamtrainError
from streamtrain.storage import lru

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PAUSES = (0.2, 1.0, 3.0)  # seconds before each further attempt
_TRANSIENT = (errno.EIO, errno.ESTALE)
_HDF5_READ = re.compile(r"f(read|seek) failed")  # its stdio driver gives no error number


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _has_code(error: BaseException, codes: Collection[int]) -> bool:
    """Libraries often keep only the text of the system's error."""
    return any(
        getattr(link, "errno", None) in codes or any(os.strerror(code) in str(link) for code in codes)
        for link in _chain(error)
    )


def _is_transient(error: BaseException) -> bool:
    return _has_code(error, _TRANSIENT) or bool(_HDF5_READ.search(str(error)))


def is_from_the_system(error: BaseException) -> bool:
    """Whether the same file might be read without this error at another time."""
    is_unreachable = any(isinstance(link, UnreachableError) for link in _chain(error))
    return is_unreachable or _is_transient(error) or _has_code(error, (errno.EMFILE,))


def retried(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function try again, with newly opened files, after an error that network disks recover from."""

    @wraps(function)
    def attempts(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for pause in _PAUSES:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if not _is_transient(error):
                    raise
            lru.clear_all()
            time.sleep(pause)
        return function(*args, **kwargs)

    return attempts


class OpenFilesError(StreamtrainError):
    """The process has as many open files as the system allows it."""


class UnreachableError(StreamtrainError):
    """The server that holds the data does not answer, or refuses."""


def check_system_fault(error: BaseException) -> None:
    """Raise an error that names the cause of `error`, if that is a server or the limit on open files."""
    for link in _chain(error):
        if isinstance(link, OpenFilesError | UnreachableError):
            raise link
    if _has_code(error, (errno.EMFILE,)):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise OpenFilesError(
            f"the system allows a process only {limit} open files, and more are needed. "
            "Raise that limit (ulimit -n), or lower --workers."
        ) from error


@contextlib.contextmanager
def naming_the_open_files_limit() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        check_system_fault(error)
        raise


def allow_open_files(count: int) -> None:
    """Raise this process's limit on open files to `count`, as far as the system lets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
