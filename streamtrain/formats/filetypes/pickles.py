"""Reading pickles without letting them run anything.

Allowing NumPy's own constructors would not be enough: a pickle can call them with any arguments and
set any state on their results, and so make an object array out of raw pointers. Here the unpickler
meets only inert stand-ins, which record what was asked of them. Arrays are built afterwards, from
checked plain values.
"""

import math
import pickle
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from functools import lru_cache
from types import SimpleNamespace
from typing import IO, Any, ClassVar, Self

import numpy as np

from streamtrain.data.limits import check_claim, check_expansion
from streamtrain.errors import StreamtrainError
from streamtrain.formats.filetypes.pickle_sizes import check_claims
from streamtrain.storage.files import File, unreadable

_PLAIN_DTYPE = re.compile(r"[<>|=][biufcSUO][0-9]*")
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, bytearray})


def read_pickle(file: File, classes: Collection[str] = (), start: int = 0) -> Any:
    """Load a pickle of plain Python values and NumPy arrays.

    Instances of `classes`, each named as `module.Class`, come back as dicts of their attributes. Any
    other global is rejected by name. The pickle begins at byte `start`.
    """
    try:
        check_claims(file, start)
        with file.open() as stream:
            stream.seek(start)
            return built_value(SafeUnpickler(stream, file.path, classes), file)
    except StreamtrainError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise unreadable(file.path, "a pickle", f"{type(error).__name__}: {error}") from None


def built_value(unpickler: "SafeUnpickler", file: File) -> Any:
    builder = _Builder()
    value = builder.built(unpickler.load())
    if builder.is_shared:
        check_expansion(file.path, value, file.size)
    return value


class _Call:
    """Stands in for a callable. Having `__setstate__` also keeps a pickle from altering the class."""

    __slots__ = ("arguments", "state")
    arguments: tuple[Any, ...]
    state: Any
    build: ClassVar[Callable[..., Any]]  # takes the state, then the arguments

    def __new__(cls, *arguments: Any) -> Self:
        call = super().__new__(cls)
        call.arguments = arguments
        call.state = None
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state


def stand_in(build: Callable[..., Any]) -> type[_Call]:
    return type("StandIn", (_Call,), {"__slots__": (), "build": staticmethod(build)})


def _dtype(state: Any, code: str, *_: Any) -> np.dtype:
    return _plain_dtype(state[1] + code)


@lru_cache(maxsize=64)
def _plain_dtype(text: str) -> np.dtype:
    if not _PLAIN_DTYPE.fullmatch(text):
        raise ValueError(f"arrays of type {text!r} are not supported")
    return np.dtype(object if text[1] == "O" else text)


def _from_buffer(_: Any, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    if isinstance(data, str):  # written by Python 2
        data = data.encode("latin1")
    if not isinstance(data, bytes | bytearray) or not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise ValueError("an array is not made of plain bytes")
    if not data:
        check_claim("an empty array in a pickle", shape, dtype.itemsize, 0)
    if axes is not None:
        return np.frombuffer(data, dtype).reshape(shape).transpose(axes)
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _array(state: Any, *_: Any) -> np.ndarray:
    shape, dtype, fortran, data = state[-4:]
    if isinstance(data, list) and dtype == np.dtype(object) and len(data) == math.prod(shape):
        return np.fromiter(data, object, len(data)).reshape(shape)
    return _from_buffer(None, data, dtype, shape, "F" if fortran else "C")


def _scalar(_: Any, dtype: Any, data: Any) -> Any:
    return _from_buffer(None, data, dtype, (), "C")[()]


def _latin1(_: Any, text: str = "", encoding: str = "latin1") -> bytes:
    """Rebuild a bytes value, which pickle protocol 2 stores as a call that encodes text."""
    if encoding != "latin1":
        raise ValueError(f"bytes are encoded as {encoding!r}")
    return text.encode("latin1")


def _never(*_: Any) -> None:
    raise ValueError("it calls numpy.ndarray, which no writer of arrays does")


# The built-in types here are immutable, and their constructors only collect what they are given.
_ALLOWED: dict[str, type] = {
    "_codecs.encode": stand_in(_latin1),
    "builtins.bytes": stand_in(_latin1),
    "builtins.dict": dict,
    "builtins.frozenset": frozenset,
    "builtins.list": list,
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
    "collections.deque": deque,
    "numpy.core.multiarray._reconstruct": stand_in(_array),
    "numpy.core.multiarray.scalar": stand_in(_scalar),
    "numpy.core.numeric._frombuffer": stand_in(_from_buffer),
    "numpy.dtype": stand_in(_dtype),
    "numpy.ndarray": stand_in(_never),
}


class SafeUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], path: str, classes: Collection[str]) -> None:
        super().__init__(stream, encoding="latin1")
        self.path = path
        self.classes = classes

    def find_class(self, module: str, name: str) -> type:
        asked = f"{module}.{name}"
        if asked in self.classes:
            return SimpleNamespace
        found = _ALLOWED.get(asked.replace("numpy._core.", "numpy.core.").replace("__builtin__", "builtins"))
        if found is None:
            raise StreamtrainError(
                f"{self.path} asks for {asked}, which is not on the allow-list for pickles, so it was not "
                "loaded. If you trust the file, read it in your own EpisodeLoader."
            )
        return found


class _Builder:
    """Replaces every stand-in by its real value. Shared objects are built once."""

    def __init__(self) -> None:
        self.is_shared = False  # a list, a dict or an array occurs more than once
        self._done: dict[int, Any] = {}

    def built(self, value: Any) -> Any:
        kind, built = type(value), self.built
        if kind in _ATOMS:
            return value
        result: Any = self._done.get(id(value))
        if result is not None:
            self.is_shared |= isinstance(result, dict | list | np.ndarray) or (
                kind is tuple and len(result) > 1
            )
            return result
        if kind in (tuple, list, set, frozenset):
            result = kind([item if type(item) in _ATOMS else built(item) for item in value])
        elif kind is deque:
            result = [built(item) for item in value]
        elif isinstance(value, _Call):
            result = kind.build(built(value.state), *built(value.arguments))
        elif kind in (dict, OrderedDict, defaultdict, SimpleNamespace):
            items = dict.items(vars(value) if kind is SimpleNamespace else value)
            result = {built(key): built(item) for key, item in items}
        else:
            return None  # a class that was named but not called, as numpy.ndarray is in every array
        self._done[id(value)] = result
        return result
