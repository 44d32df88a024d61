"""Loads the user's class or function from a `FILE.py:NAME` or `package.module:NAME` reference."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from streamtrain.errors import StreamtrainError, own_traceback, unknown

_IMPORTS_TENSORFLOW = re.compile(rb"^(import\b.*\s|from\s+)(tensorflow|keras)\b", re.MULTILINE)


def absolute_reference(reference: str, flag: str) -> str:
    """Check `reference` without running any code, and return it with an absolute path."""
    location, _, name = reference.rpartition(":")
    if not location or not name.isidentifier():
        raise StreamtrainError(f"{flag} takes FILE.py:NAME or package.module:NAME, not {reference!r}")
    if not location.endswith(".py"):
        return reference
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise StreamtrainError(f"{flag}: there is no file {location}")
    return f"{path}:{name}"


def module_of(reference: str, flag: str) -> ModuleType:
    location = absolute_reference(reference, flag).rpartition(":")[0]
    with reporting(f"{flag}: importing {location}"):
        return _run_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)


def load(reference: str, flag: str) -> Any:
    module, name = module_of(reference, flag), reference.rpartition(":")[2]
    if not callable(getattr(module, name, None)):
        own = [key for key, obj in vars(module).items() if getattr(obj, "__module__", "") == module.__name__]
        raise StreamtrainError(f"{flag}: {unknown('class or function', name, own)}")
    return getattr(module, name)


@contextmanager
def reporting(what: str) -> Iterator[None]:
    """Turn an exception in the user's code into a `StreamtrainError` that shows their traceback."""
    try:
        yield
    except StreamtrainError:
        raise
    except Exception as error:
        raise StreamtrainError(f"{what} failed:\n\n{own_traceback(error)}") from error


@cache
def _run_file(path: Path) -> ModuleType:
    if _IMPORTS_TENSORFLOW.search(path.read_bytes()):
        importlib.import_module("streamtrain.models")  # first, so that TensorFlow starts quietly
    name = re.sub(r"\W", "_", path.stem)
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # loader processes could not import it by this name
    return module
