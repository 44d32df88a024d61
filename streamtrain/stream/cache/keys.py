"""Which loaders may be cached between runs, and the keys that say what a cached result was made with."""

import hashlib
import io
import pickle
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import streamtrain
from streamtrain.data.loader import INITIAL, EpisodeLoader, inner_loaders, is_versioned
from streamtrain.storage.cache import DatasetCache

_PACKAGES = ("storage", "data", "formats", "stream", "planning")  # the code that shapes a cached result
_LIBRARIES = ("numpy", "av", "imagecodecs", "pillow", "pyspng", "simplejpeg")


def cache_of(loader: EpisodeLoader) -> DatasetCache | None:
    """The place for a loader's results. None if a change in its code or files might go unnoticed."""
    if not is_versioned(loader):
        return None
    inner = list(inner_loaders(loader))
    paths = [str(it.path) for it in inner if hasattr(it, "path")]
    return DatasetCache(list(dict.fromkeys(paths)) or [type(inner[-1]).__name__])


def key_of(value: object, listings: bool = True) -> str | None:
    """A digest of a value and of streamtrain's code. None if the value cannot be pickled.

    A loader process knows nothing but the pickled loader and the files that it reads. So this digest and the
    stamps of those files together cover all that its results depend on.

    Args:
        listings: False for the result of one episode, which stays the same when others are added.
    """
    with suppress(Exception):
        return _digest((_code_version(), value), {}, listings)
    return None


def _digest(value: object, loaders: dict[int, str], listings: bool) -> str:
    buffer = io.BytesIO()
    _StablePickler(buffer, loaders, listings).dump(value)
    return hashlib.blake2b(buffer.getvalue(), digest_size=16).hexdigest()


class _StablePickler(pickle.Pickler):
    """Gives equal values the same bytes in every process. They are never unpickled."""

    def __init__(self, file: io.BytesIO, loaders: dict[int, str], listings: bool) -> None:
        super().__init__(file)
        self.fast = True  # or the bytes would depend on which equal objects are the same object
        self._loaders, self._listings = loaders, listings

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return None
        if kind in (set, frozenset):
            return sorted(value, key=repr)
        if kind is FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__module__, value.__code__, value.__defaults__, value.__kwdefaults__, cells
        if kind is CodeType:
            return value.co_code, value.co_consts, value.co_names
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind in (property, cached_property):
            return [getattr(value, "fget", None) or value.func]
        if isinstance(value, type):
            return value.__module__, value.__qualname__
        if isinstance(value, EpisodeLoader):
            if id(value) not in self._loaders:
                self._loaders[id(value)] = ""  # for any of its attributes that refers back to it
                self._loaders[id(value)] = _digest(self._state(value), self._loaders, self._listings)
            return self._loaders[id(value)]
        return None

    def _state(self, loader: EpisodeLoader) -> object:
        """The loader's attributes, and the attributes and methods of its classes that a user wrote."""
        left_out = () if self._listings else (INITIAL, getattr(loader, "_listing", ""))
        members = [
            (name, member)
            for base in type(loader).__mro__
            if not base.__module__.startswith("streamtrain.")
            for name, member in vars(base).items()
            if not name.startswith(("__", "_abc_"))
        ]
        own = sorted(pair for pair in vars(loader).items() if pair[0] not in left_out)
        return type(loader), loader.cache_version, members, own


@cache
def _code_version() -> str:
    root, found = Path(streamtrain.__file__).parent, hashlib.blake2b(streamtrain.__version__.encode())
    for path in sorted(path for name in _PACKAGES for path in (root / name).rglob("*.py")):
        found.update(path.read_bytes())
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.update(metadata.version(name).encode())
    return found.hexdigest()
