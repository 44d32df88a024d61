"""`Reader`: opens the fields of an episode and checks them against the dataset's spec."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from streamtrain.data.episode import (
    Columns,
    as_episode_error,
    augmented,
    check_against,
    columns_of,
    flattened,
    formatted,
    length_of,
)
from streamtrain.data.fields import Spec
from streamtrain.data.limits import check_size
from streamtrain.data.loader import EpisodeLoader, overrides
from streamtrain.data.shrinking import Shrinker
from streamtrain.data.text_columns import text_or_blank
from streamtrain.errors import StreamtrainError
from streamtrain.storage.faults import retried


class Reader:
    """Opens episodes as unread columns that all match `spec`.

    Args:
        texts: text fields to give too, each as a `TextColumn`. It is blank for an episode that lacks it.

    Attributes:
        fields: the numeric fields that are read.
    """

    shrinker = Shrinker({})

    def __init__(self, loader: EpisodeLoader, spec: Spec, texts: Iterable[str] = ()) -> None:
        self.loader = loader
        self.texts = list(texts)
        self.spec = {name: field for name, field in spec.items() if field.is_numeric}
        self.fields = list(self.spec)
        for name, field in self.spec.items():
            check_size(f"one step of field {name!r}", field.step_bytes)
        if not self.fields:
            raise StreamtrainError(f"there is no numeric field to stream among: {', '.join(spec)}")

    @property
    def step_bytes(self) -> int:
        return sum(field.step_bytes for field in self.spec.values())

    @property
    def is_random(self) -> bool:
        """Whether the result of `open` depends on its `rng`."""
        return overrides(self.loader, "augment")

    def with_shrinker(self, shrinker: Shrinker) -> Self:
        """A copy that gives the shrinker's fields shrunk, and no others."""
        reader = copy.copy(self)
        reader.shrinker = shrinker
        results = {name: it.source for name, it in self.shrinker.shrinkings.items()}
        results |= {name: it.result for name, it in shrinker.shrinkings.items()}
        reader.spec = {name: results.get(self.source_of(name), field) for name, field in self.spec.items()}
        return reader

    def source_of(self, name: str) -> str:
        """The field whose frames a column holds."""
        return name

    def entries(self, key: str, may_augment: bool) -> Mapping[str, Any]:
        """Load and format an episode. Its frames are shrunk, unless `augment` has yet to see them."""
        entries, shrinker = formatted(self.loader, key), self.shrinker
        if not shrinker.shrinkings or (may_augment and overrides(self.loader, "augment")):
            return entries
        return dict(flattened(entries)) | {
            name: shrinker.cached(key, name, shrinker.shrunk(name, source))
            for name, source in columns_of(entries, list(shrinker.shrinkings)).items()
        }

    def open(
        self, key: str, rng: np.random.Generator | None = None, entries: Mapping[str, Any] | None = None
    ) -> Columns:
        """Open an episode, augmented if `rng` is given. Callers wrap exceptions with `episode.blame`."""
        entries = self.entries(key, rng is not None) if entries is None else entries
        if rng is not None and overrides(self.loader, "augment"):
            entries = augmented(self.loader, entries, rng)
        columns = columns_of(entries, self.fields)
        for name, shrinking in self.shrinker.shrinkings.items():
            if columns[name].shape[1:] != shrinking.result.shape:
                columns[name] = self.shrinker.shrunk(name, columns[name])
        for name in self.texts:
            columns[name] = text_or_blank(entries, name, length_of(columns))
        columns = self._derive(columns, key, rng)
        check_against({name: columns[name] for name in self.spec} if self.texts else columns, self.spec)
        return columns

    def counted_rows(self, name: str, columns: Columns) -> np.ndarray | None:
        """A bool `[T]` mask of the rows of a column that hold real values, or None if all do."""
        return None

    def is_label(self, name: str) -> bool:
        return False

    def _derive(self, columns: Columns, key: str, rng: np.random.Generator | None) -> Columns:
        return columns


# Runs a function on each episode, and yields each key with the result or an `EpisodeError`.
EpisodeMap = Callable[[Any, Sequence[str], Callable[[Any, str], Any]], Iterator[tuple[str, Any]]]


def map_here(
    reader: Reader, keys: Iterable[str], function: Callable[[Any, str], Any]
) -> Iterator[tuple[str, Any]]:
    """The `EpisodeMap` that runs in this process."""
    for key in keys:
        try:
            result = retried(function)(reader, key)
        except Exception as error:
            result = as_episode_error(reader.loader, key, error)
        yield key, result
