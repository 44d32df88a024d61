"""Pickles a user's loader for a loader process, with placeholders for references to TensorFlow."""

import dis
import functools
import io
import marshal
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle

from streamtrain.data.loader import EpisodeLoader, picklable_attributes
from streamtrain.errors import StreamtrainError
from streamtrain.stream.slots import Slot

TENSORFLOW_PACKAGES = frozenset({"tensorflow", "keras", "tf_keras", "keras_hub"})
_TENSORFLOW_PREFIXES = (*(f"{name}." for name in TENSORFLOW_PACKAGES), "streamtrain.models.")
_CachedFunction = type(functools.cache(len))
ADVICE = "Loader processes are kept free of TensorFlow: use NumPy in the loader, or run it with workers=0."


class _Placeholder:
    """Replaces a TensorFlow object that a loader refers to. It raises only if the loader uses it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise StreamtrainError(f"the loader uses {self._name}. {ADVICE}")

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        self()


def pack(value: object) -> tuple[bytes, list[Slot]]:
    """Pickle `value`. The slots in it are returned separately, to be sent as file descriptors."""
    try:
        with _tensorflow_importers_by_value():
            try:
                return _dump(value, without_open_files=False)
            except Exception:  # load() ran here to find the fields, and may have left a file open
                return _dump(value, without_open_files=True)
    except Exception as error:
        raise StreamtrainError(_refusal(value, error)) from error


def _refusal(value: object, error: Exception) -> str:
    pickler = _Pickler(io.BytesIO(), without_open_files=True)
    with suppress(Exception):
        pickler.dump(value)
    start = f"the loader cannot be sent to the loader processes ({type(error).__name__}: {error})"
    for loader in reversed(pickler.loaders):  # a wrapper comes before the loader that it holds
        for name, held in picklable_attributes(loader, _can_pickle).items():
            if not _can_pickle(held):
                return (
                    f"{start}, because of {type(loader).__name__}.{name}, a {type(held).__name__}. "
                    "Let each process make its own, or use workers=0:\n\n"
                    f"    def __init__(self, ...):\n        self.{name} = None\n\n"
                    f"    def load(self, key):\n        if self.{name} is None:\n"
                    f"            self.{name} = ...  # open or create it here"
                )
    return f"{start}. Keep paths in it and open files, connections or locks inside load(), or use workers=0."


def _dump(value: object, without_open_files: bool) -> tuple[bytes, list[Slot]]:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, without_open_files)
    pickler.dump(value)
    return buffer.getvalue(), pickler.slots


def _can_pickle(value: object) -> bool:
    try:
        _dump(value, without_open_files=False)
    except Exception:
        return False
    return True


def _is_by_value(function: Any) -> bool:
    modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ in modules or "<locals>" in function.__qualname__


def _with_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def unpack(data: bytes, slots: Sequence[Slot]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Slot:
            return slots[index]

    return Unpickler(io.BytesIO(data)).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, without_open_files: bool) -> None:
        super().__init__(file)
        self._without_open_files = without_open_files
        self.slots: list[Slot] = []
        self.loaders: list[EpisodeLoader] = []

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not Slot:
            return None
        self.slots.append(value)
        return len(self.slots) - 1

    def reducer_override(self, value: object) -> Any:
        if type(value) is CodeType:  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is functools.cached_property:  # it holds a lock
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is _CachedFunction and _is_by_value(value):
            cached: Any = value
            return _with_cache, (cached.__wrapped__, cached.cache_parameters())
        if self._without_open_files and issubclass(type(value), EpisodeLoader):
            loader: Any = value
            self.loaders.append(loader)
            return object.__new__, (type(value),), picklable_attributes(loader, _can_pickle)
        name = _tensorflow_module(value)
        reduced: Any = (_Placeholder, (name,)) if name else super().reducer_override(value)
        if type(value) is FunctionType and not name and reduced is not NotImplemented:
            _, slots = reduced[2]
            used = _named_in_class_bodies(value.__code__) & value.__globals__.keys() - {"__name__"}
            slots["__globals__"] |= {name: value.__globals__[name] for name in sorted(used)}
        return reduced


def _named_in_class_bodies(code: CodeType) -> set[str]:
    """The names that class bodies in `code` use, as in annotations. cloudpickle misses these globals."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_NAME"}
    return names.union(*(_named_in_class_bodies(part) for part in code.co_consts if type(part) is CodeType))


def _source_modules(value: object) -> list[str]:
    """The modules that unpickling `value` by reference would import."""
    if issubclass(type(value), ModuleType):
        return [vars(value).get("__name__", "")]
    if type(value) is FunctionType:
        return [value.__module__ or ""]
    kind: Any = value if issubclass(type(value), type) else type(value)
    return [str(base.__module__) for base in kind.__mro__]


def _tensorflow_module(value: object) -> str | None:
    return next(
        (source for source in _source_modules(value) if f"{source}.".startswith(_TENSORFLOW_PREFIXES)), None
    )


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    return (paths["stdlib"], paths["purelib"], *site.getsitepackages(), site.getusersitepackages())


def _tensorflow_importers() -> list[ModuleType]:
    """The user's modules that import TensorFlow, directly or through each other."""
    if TENSORFLOW_PACKAGES.isdisjoint(sys.modules):
        return []
    needs: dict[str, set[str]] = {}
    importers: set[str] = set()
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not file or str(file).startswith(_library_folders()) or name.partition(".")[0] == "streamtrain":
            continue
        values = list(vars(module).values())
        needs[name] = {
            name.rpartition(".")[0],
            *(source for value in values for source in _source_modules(value)),
        }
        if any(map(_tensorflow_module, values)):
            importers.add(name)
    while more := {name for name, sources in needs.items() if sources & importers} - importers:
        importers |= more
    return [sys.modules[name] for name in importers if sys.modules[name].__name__ == name]


@contextmanager
def _tensorflow_importers_by_value() -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    added = [module for module in _tensorflow_importers() if module.__name__ not in already]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
