"""Loading what `FILE.py:NAME` refers to."""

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


def resolved(reference: str, flag: str) -> str:
    """`reference` with an absolute path, checked without running any of it."""
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise StreamtrainError(f"{flag} takes FILE.py:NAME or package.module:NAME, not {reference!r}")
    if not place.endswith(".py"):
        return reference
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise StreamtrainError(f"{flag}: there is no file {place}")
    return f"{path}:{name}"


def module_of(reference: str, flag: str) -> ModuleType:
    place = resolved(reference, flag).rpartition(":")[0]
    with reporting(f"{flag}: importing {place}"):
        return _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)


def load(reference: str, flag: str) -> Any:
    module, name = module_of(reference, flag), reference.rpartition(":")[2]
    if not callable(getattr(module, name, None)):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise StreamtrainError(f"{flag}: {unknown('class or function', name, own)}")
    return getattr(module, name)


@contextmanager
def reporting(what: str) -> Iterator[None]:
    """Pass on a failure in the user's own code as bad input, with the traceback that they need."""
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
    sys.path.append(str(path.parent))  # for the files beside it
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # loader processes could not import it by this name
    return module
