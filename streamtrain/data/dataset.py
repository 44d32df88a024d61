"""`Dataset`: a loader together with a fixed selection of its episodes and fields."""

import copy
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from streamtrain.data.defaults import VALIDATION_NAMES
from streamtrain.data.episode import Columns, Description, as_episode_error, describe_episode, open_episode
from streamtrain.data.fields import Spec
from streamtrain.data.health.overview import overview_by_defaults
from streamtrain.data.loader import EpisodeLoader, remember_attributes
from streamtrain.data.metadata import described, metadata_of
from streamtrain.errors import EpisodeError, StreamtrainError, check_whole, listing, unknown, warn
from streamtrain.storage.faults import retried

_Describer = Callable[[str], Description]

_SPEC_EPISODES = 5  # the most episodes that are compared to find the spec


class Dataset:
    """A collection of episodes, indexed by position or by key. Each is read only when it is accessed.

    Args:
        loader: lists the episodes and reads them.
        fields: the only fields to read and return, by their names after `format`. Default: all.
    """

    def __init__(self, loader: EpisodeLoader, fields: Iterable[str] | None = None) -> None:
        if not isinstance(loader, EpisodeLoader):
            hint = " For a path, use open_dataset." * isinstance(loader, str | os.PathLike)
            hint += f" Call the class: {loader.__name__}(...)." if isinstance(loader, type) else ""
            raise StreamtrainError(f"episodes come from an instance of EpisodeLoader, not {loader!r}.{hint}")
        self.loader = loader
        remember_attributes(loader)
        self._keys = _list_keys(loader)
        self._unreadable: dict[str, EpisodeError] = {}
        self._fields: list[str] | None = None
        if fields is not None:
            self._fields = list(dict.fromkeys([fields] if isinstance(fields, str) else fields))
            self.spec = self._spec_of_fields(self._fields)

    @property
    def episode_keys(self) -> list[str]:
        return list(self._keys)

    @cached_property
    def spec(self) -> Spec:
        """Each field's shape, dtype, names and units for one step, from the first readable episodes."""
        return resolve_spec(self)

    @property
    def rate(self) -> float | None:
        """Steps per second, or None if the data does not say."""
        return metadata_of(self.loader).rate

    @cached_property
    def splits(self) -> dict[str, Self]:
        """The subsets that are named in the data itself, such as robomimic's `train` and `valid`."""
        present = set(self._keys)
        named = {name: set(keys) for name, keys in self.loader.list_splits().items()}
        absent = set().union(*named.values()).difference(present)
        absent = absent and absent.difference(self.loader.list_episodes())
        if absent:
            examples = listing(sorted(absent), 5)
            warn(f"the splits name {len(absent)} episode(s) that the data lacks: {examples}")
        return {name: self._subset(key for key in self._keys if key in keys) for name, keys in named.items()}

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, which: int | str) -> dict[str, np.ndarray]:
        """Read one episode, formatted but never augmented."""
        if isinstance(which, slice):
            raise StreamtrainError(
                "a dataset cannot be sliced. Use select(dataset.episode_keys[START:STOP])."
            )
        key = self._find_key(which) if isinstance(which, str) else self._keys[which]
        try:
            return retried(lambda: {name: it.read() for name, it in self._readable_columns(key).items()})()
        except Exception as error:
            raise as_episode_error(self.loader, key, error) from error

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return (self[index] for index in range(len(self)))

    def select(self, keys: Iterable[str | int] | str | int) -> Self:
        """A subset of the episodes. Give keys, or the numbers that end them: 2 for `episode_2.hdf5`."""
        wanted = keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
        return self._subset(dict.fromkeys(self._find_key(str(key)) for key in wanted))

    def sample(self, count: int, seed: int = 0) -> Self:
        """A random subset of `count` episodes, in their original order."""
        if not isinstance(count, int | np.integer) or not 0 < count <= len(self):
            raise StreamtrainError(f"cannot choose {count} of the {len(self)} episodes")
        return self._random_split(count, seed)[0]

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """Split into two random, disjoint datasets, the first with `fraction` of the episodes.

        Neither is empty unless `fraction` is 0 or 1, or there is only one episode.
        """
        if not 0 <= fraction <= 1:
            raise StreamtrainError(f"the fraction of a split must be between 0 and 1, not {fraction}")
        count = round(fraction * len(self))
        return self._random_split(max(1, min(count, len(self) - 1)) if 0 < fraction < 1 else count, seed)

    def statistics(self) -> dict[str, Any]:
        """Read every episode in this process, and return lengths, ranges and problems as plain values.

        The result is that of `streamtrain inspect --json --recipe plain`, without `format` and `fit`.
        """
        overview = overview_by_defaults(self.loader, self.spec, self._keys)
        overview.add_unreadable_fields(unreadable_fields(self))
        splits = {name: part.episode_keys for name, part in self.splits.items()}
        overview.check_splits(
            splits.get("train", ()), next(filter(None, map(splits.get, VALIDATION_NAMES)), ())
        )
        return overview.to_json(self.rate, {name: len(keys) for name, keys in splits.items()})

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {field}" for name, field in self.spec.items()) if self._keys else ""
        return f"Dataset({type(self.loader).__name__}, {len(self)} episodes, {{{fields}}})"

    def _readable_columns(self, key: str) -> Columns:
        try:
            return open_episode(self.loader, key, self._fields, None)
        except Exception:
            if not unreadable_fields(self):
                raise
        return open_episode(self.loader, key, list(self.spec), None)  # without the unreadable fields

    def _subset(self, keys: Iterable[str]) -> Self:
        part = copy.copy(self)
        part._keys = list(keys)
        for derived in ("splits", "_key_set"):
            vars(part).pop(derived, None)
        return part

    def _random_split(self, count: int, seed: int) -> tuple[Self, Self]:
        check_whole("`seed`", seed, 0)
        order = np.random.default_rng(seed).permutation(len(self))
        first, second = ([self._keys[i] for i in np.sort(part)] for part in (order[:count], order[count:]))
        return self._subset(first), self._subset(second)

    @cached_property
    def _key_set(self) -> frozenset[str]:
        return frozenset(self._keys)

    def _find_key(self, name: str) -> str:
        if name in self._key_set:
            return name
        matches = [key for key in self._keys if name.isdecimal() and _last_number(key) == int(name)]
        if len(matches) > 1:
            raise StreamtrainError(f"{name} could mean any of {listing(matches, 5)}. Give the whole key.")
        if not matches:
            raise StreamtrainError(unknown("episode", name, self._keys))
        return matches[0]

    def _describe(self, fields: Sequence[str] | None, describe: _Describer | None = None) -> Description:
        """Find the first spec that two episodes agree on, so that one odd episode does not define it."""
        seen: list[Description] = []
        failure: EpisodeError | None = None
        for key in self._keys:
            try:
                spec, errors = describe(key) if describe else describe_episode(self.loader, key, fields)
            except Exception as error:
                if describe and not isinstance(error, EpisodeError):
                    raise
                failure = failure or as_episode_error(self.loader, key, error)
                continue
            complete = not errors and all(len(spec) >= len(other) for other, _ in seen)
            if complete and any(_numeric(spec) == _numeric(other) for other, _ in seen):
                return spec, errors
            seen.append((spec, errors))
            if len(seen) == _SPEC_EPISODES:
                break
        if not seen:
            raise failure or StreamtrainError("the dataset has no episodes")
        votes = [_numeric(spec) for spec, _ in seen]
        return max(seen, key=lambda found: (votes.count(_numeric(found[0])), len(found[0])))

    def _spec_of_fields(self, fields: Sequence[str]) -> Spec:
        if not fields:
            raise StreamtrainError("`fields` is empty. Name at least one field, or pass None for all.")
        spec, errors = self._describe(fields)
        for name in fields:
            if name not in spec:
                raise errors.get(name) or StreamtrainError(unknown("field", name, self._describe(None)[0]))
        return described({name: spec[name] for name in fields}, metadata_of(self.loader))


def resolve_spec(dataset: Dataset, describe: _Describer | None = None) -> Spec:
    """Find `dataset.spec` if it is not yet known, with `describe` in place of `describe_episode`."""
    if "spec" not in vars(dataset):
        spec, errors = dataset._describe(None, describe)
        if not spec:
            raise next(iter(errors.values()))
        for name, error in errors.items():
            warn(f"field {name!r} is left out, since it cannot be read: {error}")
        dataset.spec, dataset._unreadable = described(spec, metadata_of(dataset.loader)), errors
    return dataset.spec


def unreadable_fields(dataset: Dataset) -> dict[str, EpisodeError]:
    """The fields that `spec` leaves out because the first episodes fail to read them, with the errors."""
    resolve_spec(dataset)
    return dataset._unreadable


def _last_number(key: str) -> int | None:
    numbers = re.findall(r"\d+", re.sub(r"\.[A-Za-z]\w*$", "", key))  # the 5 of .hdf5 is not one
    return int(numbers[-1]) if numbers else None


def _numeric(spec: Spec) -> Spec:
    return {name: field for name, field in spec.items() if field.is_numeric}


def _list_keys(loader: EpisodeLoader) -> Sequence[str]:
    method = f"{type(loader).__name__}.list_episodes()"
    listed = retried(loader.list_episodes)()
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        raise StreamtrainError(f"{method} must return a list of strings, not {listed!r}")
    # The order of a set changes from run to run, and the batches would change with it.
    keys = sorted(listed) if isinstance(listed, set | frozenset) else list(listed)
    if not keys:
        raise StreamtrainError(f"{method} found no episodes")
    for key in keys:
        if not isinstance(key, str):
            raise StreamtrainError(f"{method} must return strings, but gave {key!r}. Use str(key).")
    repeated = [key for key, count in Counter(keys).items() if count > 1]
    if repeated:
        raise StreamtrainError(f"{method} gave these keys more than once: {listing(repeated)}")
    return [str(key) for key in keys]
