"""`EpisodeLoader`: the class that users extend to read their own episodes."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from streamtrain.data.defaults import Defaults, guess_defaults
from streamtrain.data.fields import Spec
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError

Episode = MutableMapping[str, Any]


class EpisodeLoader:
    """Lists the episodes of a dataset and reads them.

    An episode maps field names to arrays, time first, all with the same number of rows. Row t holds an
    observation and the action chosen from it.

    A copy of the loader is sent to each loader process. So keep paths in it rather than open files,
    and use NumPy rather than TensorFlow. The class may live in a script or a notebook, and need not
    call `super().__init__()`.

    Attributes:
        cache_version: set this in a class with its own `load` or `format`, to let later runs reuse its
            results. Change it whenever that code changes. An own `load` also needs `list_files`.
    """

    cache_version: str | int | None = None

    def list_episodes(self) -> Iterable[str]:
        """The keys of all episodes: distinct strings, the same in every run."""
        raise StreamtrainError(f"{type(self).__name__} must define list_episodes(self)")

    def load(self, key: str) -> Episode:
        """Read one episode."""
        raise StreamtrainError(f"{type(self).__name__} must define load(self, key)")

    def format(self, episode: Episode) -> Episode:
        """Derive, rename or convert fields. Must be deterministic, since its result may be cached."""
        return episode

    def augment(self, episode: Episode, rng: np.random.Generator) -> Episode:
        """Change a formatted episode at random, for training only. `rng` differs by episode and epoch."""
        return episode

    def list_files(self, key: str) -> Iterable[str | os.PathLike[str]]:
        """The files that `load` reads for an episode, so that a cache notices when they change."""
        return ()

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        """Named subsets of the keys. `fit` trains on `train` and validates on `valid`, `val` or `test`."""
        return {}

    def default_fields(self, spec: Spec) -> Defaults:
        """The inputs and outputs to use when none are given."""
        return guess_defaults(spec)

    def declared_metadata(self) -> Metadata:
        """The rate, and the names and units of the columns, of the episodes as `format` returns them."""
        return Metadata()


class WrapperLoader(EpisodeLoader):
    """A loader that wraps other loaders. The checks below look at those instead of the wrapper."""

    loaders: Sequence[EpisodeLoader]

    def label_of(self, key: str) -> str:
        """The label of an episode's source. With several loaders, a key is `<label>/<key>`."""
        return key.partition("/")[0] if len(self.loaders) > 1 else ""


def inner_loaders(loader: EpisodeLoader) -> Sequence[EpisodeLoader]:
    return loader.loaders if isinstance(loader, WrapperLoader) else (loader,)


def is_built_in(loader: EpisodeLoader) -> bool:
    return all(type(leaf).__module__.startswith("streamtrain.") for leaf in inner_loaders(loader))


def has_built_in_load(loader: EpisodeLoader) -> bool:
    """Whether `load` is built in. Only then is it known to be deterministic and to record its files."""
    return all(
        str(getattr(leaf.load, "__module__", "")).startswith("streamtrain.") for leaf in inner_loaders(loader)
    )


def is_repeatable(loader: EpisodeLoader) -> bool:
    """Whether `load` is known to give the same values for as long as its files stay the same."""
    return has_built_in_load(loader) or is_versioned(loader)


def is_versioned(loader: EpisodeLoader) -> bool:
    """Whether the code of `load` and `format` is built in, or has a `cache_version` that covers it."""
    return all(map(_is_versioned, inner_loaders(loader)))


def _is_versioned(loader: EpisodeLoader) -> bool:
    if not (has_built_in_load(loader) or overrides(loader, "list_files")):
        return False
    for own in (loader, *type(loader).__mro__):  # a parent's version says nothing of a subclass's code
        if vars(own).get("cache_version") is not None:
            return True
        is_users = own is loader or not own.__module__.startswith("streamtrain.")
        if is_users and vars(own).keys() & {"load", "format"}:
            return False
    return True


def overrides(loader: EpisodeLoader, method: str) -> bool:
    """Whether the loader has its own version of one of `EpisodeLoader`'s methods."""
    default = getattr(EpisodeLoader, method)
    return any(
        getattr(getattr(leaf, method), "__func__", None) is not default for leaf in inner_loaders(loader)
    )


INITIAL = "_initial_attributes"


def remember_attributes(loader: EpisodeLoader) -> None:
    """Record which attributes a loader has before any `load`, and which of them are still empty."""
    attributes = vars(loader)
    empty = {
        name: copy.copy(value)
        for name, value in attributes.items()
        if value is None or (isinstance(value, dict | list | set) and not value)
    }
    attributes.setdefault(INITIAL, (set(attributes), empty))


def picklable_attributes(loader: EpisodeLoader, can_pickle: Callable[[object], bool]) -> dict[str, Any]:
    """A loader's attributes, without the files and connections that `load` has opened in this process."""
    attributes = dict(vars(loader))
    known, empty = attributes.pop(INITIAL, (set(attributes), {}))
    for name, value in list(attributes.items()):
        if name in empty and not can_pickle(value):
            attributes[name] = empty[name]
        elif name not in known and not can_pickle(value):
            del attributes[name]
    return attributes
