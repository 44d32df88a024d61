"""Several datasets as one, with fields renamed, sliced and joined so that they agree."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.columns import Column, LazyEpisode, Mapped
from streamtrain.data.dataset import Dataset
from streamtrain.data.defaults import Defaults, guess_defaults
from streamtrain.data.episode import augmented, columns_of, flattened, formatted
from streamtrain.data.fields import FieldSpec, Output, Spec, image_layout
from streamtrain.data.health.facts import FactReader, Facts, episode_rate, fact_reader
from streamtrain.data.health.failures import name_mark, strongest
from streamtrain.data.health.sources import Rate
from streamtrain.data.loader import Episode, EpisodeLoader, WrapperLoader, is_built_in, overrides
from streamtrain.data.metadata import Metadata, agreed, described, metadata_in, metadata_of
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.common.column_order import (
    Names,
    conflicts,
    matches,
    new_orders,
)
from streamtrain.formats.common.columns import Deferred
from streamtrain.formats.common.resampling import MOST_REPEATS, resampled, resampling_note
from streamtrain.formats.common.source_fields import source_fields

SOURCE_FIELD = "source_index"  # which source a step comes from, where there are several
SOURCE_SPEC = FieldSpec((), np.dtype(np.uint8))

_NO_LOSS = "no_loss_flag"  # the common name for each source's `no_loss` field, if any has one
OWN_FIELDS = (SOURCE_FIELD, _NO_LOSS)
_MOST_SOURCES = 256
_OWN = "(own) "  # a prefix for a source's original fields, which its `augment` needs


def blended(
    sources: Mapping[str, Dataset],
    define: Mapping[str, str],
    known: Sequence[str] = (),
    rate: float | None = None,
    names: Names | None = None,
) -> Dataset:
    """Mix datasets into one with the fields that all share. With several, a key is `<label>/<key>`.

    Args:
        define: new fields as `[LABEL:]NAME` and what they are made of, such as `pos,vel[0:3]`.
        known: the source labels of an earlier run. Sources given again keep their keys and indices.
        rate: the rate to resample to.
        names: the column order of an earlier run. Default: that of the first source.
    """
    known = known if sources.keys() & set(known) else ()
    first = next(iter(sources.values()))
    stated = metadata_in(first.spec) if names else Metadata()
    names = names or {}
    for field in conflicts(stated, names):
        warn(
            f"field {field!r} has the columns {listing(stated.names[field])}, but the run had "
            f"{listing(names[field])}. They are taken by position."
        )
    if len(sources) == 1 and not (define or known or rate or new_orders(stated, names)):
        return first
    blend = Blend(sources, define, known, rate, {field: names[field] for field in matches(stated, names)})
    dataset = Dataset(blend)
    dataset.spec = blend.spec
    return dataset


def column_order_of(loader: EpisodeLoader) -> dict[str, list[str]]:
    """The order in which the named columns of the stored fields are read."""
    names = loader.names if isinstance(loader, Blend) else metadata_of(loader).names
    return {field: list(own) for field, own in names.items()}


def definitions_for(labels: Collection[str], define: Mapping[str, str]) -> dict[str, str]:
    """Keep the `--define` entries that apply to all sources or to one of `labels`."""
    return {target: text for target, text in define.items() if target.rpartition(":")[0] in ("", *labels)}


def source_labels(loader: object) -> list[str]:
    """The labels of a mixed dataset's sources. Empty unless there are several."""
    return loader.labels if isinstance(loader, Blend) and len(loader.labels) > 1 else []


def source_of(key: str) -> str:
    return key.partition("/")[0]


class Blend(WrapperLoader):
    """The loader of a `blended` dataset.

    Attributes:
        define: the definitions, with indices in place of any column names.
        names: the order into which the named columns of every source are put.
    """

    def __init__(
        self,
        sources: Mapping[str, Dataset],
        define: Mapping[str, str],
        known: Sequence[str],
        rate: float | None,
        names: Names,
    ) -> None:
        if len(sources) > _MOST_SOURCES:
            raise StreamtrainError(f"at most {_MOST_SOURCES} sources can be mixed, not {len(sources)}")
        self.labels = list(dict.fromkeys([*known, *sources]))
        self.present = list(sources)
        self.loaders = [dataset.loader for dataset in sources.values()]
        self._prefixes = [f"{label}/" if len(self.labels) > 1 else "" for label in sources]
        self._keys = [dataset.episode_keys for dataset in sources.values()]
        self._own_specs = [dataset.spec for dataset in sources.values()]
        self._rates = [dataset.rate for dataset in sources.values()]
        self._fields, self.define = source_fields(
            dict(zip(sources, self._own_specs, strict=True)), define, names
        )
        self.names = self._fields[0].wanted
        self._specs = [own.spec for own in self._fields]
        self._rate = rate
        for number in range(len(sources) if rate else 0):
            self._check_has_rate(number)
        shared = {name: field for name in self._specs[0] if (field := self._shared(name))}
        meaning = agreed([metadata_in(own) for own in self._specs])
        disputed = {field: self.names[field] for own in self._fields for field in own.conflicts}
        self.spec = described(shared, replace(meaning, names={**meaning.names, **disputed}))
        if len(self.labels) > 1:
            self.spec[SOURCE_FIELD] = SOURCE_SPEC
        self._defaults = [dataset.loader.default_fields(dataset.spec) for dataset in sources.values()]
        if any(defaults.no_loss for defaults in self._defaults):
            self.spec[_NO_LOSS] = FieldSpec((), np.dtype(bool))

    def list_episodes(self) -> list[str]:
        return [prefix + key for prefix, keys in zip(self._prefixes, self._keys, strict=True) for key in keys]

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        splits: dict[str, list[str]] = {}
        for prefix, loader, keys in zip(self._prefixes, self.loaders, map(set, self._keys), strict=True):
            for name, named in loader.list_splits().items():
                splits.setdefault(name, []).extend(prefix + key for key in named if key in keys)
        return splits

    def list_files(self, key: str) -> Iterable[str | os.PathLike[str]]:
        number, key = self._find(key)
        return self.loaders[number].list_files(key)

    def load(self, key: str) -> Episode:
        number, key = self._find(key)
        own = dict(flattened(formatted(self.loaders[number], key)))
        if self._rate:
            own = resampled(own, self._rate_of(number, key, own), self._rate)
        kept = {_OWN + name: value for name, value in own.items()} if self._augments(number) else {}
        return LazyEpisode(self._defined(number, own) | kept)

    def augment(self, episode: Episode, rng: np.random.Generator) -> Episode:
        """Let the episode's source augment its original fields, then recompute the defined fields."""
        entries = episode.entries if isinstance(episode, LazyEpisode) else episode
        number = self.present.index(self.labels[np.ravel(episode[SOURCE_FIELD])[0]])
        if not self._augments(number):
            return episode
        own = {name.removeprefix(_OWN): value for name, value in entries.items() if name.startswith(_OWN)}
        return LazyEpisode(self._defined(number, dict(flattened(augmented(self.loaders[number], own, rng)))))

    def default_fields(self, spec: Spec) -> Defaults:
        """The first source's defaults where all sources have those fields, and otherwise a guess by name."""
        first = self._defaults[0]
        guess = guess_defaults({name: field for name, field in spec.items() if name != _NO_LOSS})
        labels = [Output.parse(text, self._own_specs[0]).field for text in first.outputs]
        outputs = first.outputs if labels and set(labels) <= spec.keys() else guess.outputs
        parts = {name: {part.field for part in it.parts} for name, it in self._fields[0].definitions.items()}
        lost = {name for name in first.inputs if name not in spec}
        renamed = [
            name for name, used in parts.items() if used <= set(first.inputs) and used & lost and name in spec
        ]
        used = {field for name in renamed for field in parts[name]}
        inputs = [*(name for name in first.inputs if name in spec and name not in used), *renamed]
        notes = list(dict.fromkeys(note for defaults in self._defaults for note in defaults.notes))
        notes += [resampling_note(self._rate)] if self._rate else []
        kept = {*spec, *self.made_from(spec)}
        if odd := list(dict.fromkeys(name for own in self._specs for name in own if name not in kept)):
            notes.append(f"Left out, since they differ between the sources: {listing(odd)}. See --define.")
        return replace(
            first,
            inputs=tuple(dict.fromkeys(inputs)) or guess.inputs,
            outputs=outputs,
            notes=tuple(notes),
            no_loss=_NO_LOSS if _NO_LOSS in spec else None,
        )

    def declared_metadata(self) -> Metadata:
        return metadata_in(self.spec, self._rate or agreed(list(map(Metadata, self._rates))).rate)

    def made_from(self, names: Collection[str]) -> set[str]:
        """The fields of the sources from which these fields are defined."""
        made = (it for own in self._fields for name, it in own.definitions.items() if name in names)
        parts = (part for it in made for part in it.parts)
        flags = (defaults.no_loss for defaults in self._defaults if _NO_LOSS in names)
        return {*(part.field for part in parts), *filter(None, flags)}

    def check_shared(self, name: str) -> None:
        """Raise an error that explains why a field of some source is missing from the mixed dataset."""
        if name not in self.spec and any(name in own for own in self._specs):
            found = (
                f"{own.get(name, 'absent')} in {label}"
                for label, own in zip(self.present, self._specs, strict=True)
            )
            raise StreamtrainError(
                f"the sources do not agree on field {name!r}: it is {listing(found)}. "
                f"Make them agree with --define LABEL:{name}=FIELD[START:STOP],FIELD..."
            )

    def _shared(self, name: str) -> FieldSpec | None:
        fields = [own[name] for own in self._specs if name in own]
        if len(fields) < len(self._specs) or len({(field.shape, field.is_numeric) for field in fields}) > 1:
            return None
        if not fields[0].is_numeric:
            return fields[0]
        if image_layout(name, fields[0]) and len({field.dtype.kind for field in fields}) > 1:
            return None  # their scales would differ
        return FieldSpec(fields[0].shape, np.result_type(*(field.dtype for field in fields)))

    def _find(self, key: str) -> tuple[int, str]:
        number = self.present.index(source_of(key)) if len(self.labels) > 1 else 0
        return number, key.removeprefix(self._prefixes[number])

    def _rate_of(self, number: int, key: str, entries: Mapping[str, Any]) -> float:
        if rate := episode_rate(self.loaders[number], self._rates[number], key, entries):
            if self._rate and self._rate > MOST_REPEATS * rate.hertz:
                raise StreamtrainError(
                    f"--resample {self._rate:g} is past the limit of {MOST_REPEATS} times "
                    f"the recorded {rate.hertz:g} Hz"
                )
            return rate.hertz
        source = f"source {self.present[number]}" if len(self.labels) > 1 else "the data"
        raise StreamtrainError(
            f"--resample needs the recorded rate, and {source} states none. Give --rate HZ."
        )

    def _check_has_rate(self, number: int) -> None:
        """A dataset of several rates states none, but each of its episodes does."""
        loader, key, entries = self.loaders[number], self._keys[number][0], {}
        if is_built_in(loader) and not self._rates[number]:
            try:
                entries = dict(formatted(loader, key))
            except StreamtrainError:  # reported when the episode is read
                return
        self._rate_of(number, key, entries)

    def _fact_reader(self, general: FactReader, cameras: Collection[str]) -> FactReader:
        cameras = {*cameras, *self.made_from(cameras)}
        readers = [
            fact_reader(*source, cameras) for source in zip(self.loaders, self._own_specs, strict=True)
        ]
        return partial(self._facts, readers)

    def _facts(self, readers: Sequence[FactReader], key: str, entries: Mapping[str, Any]) -> Facts:
        number, own_key = self._find(key)
        # Resampling may skip the one step that marks a success, so the source reads its fields again.
        facts = readers[number](own_key, {} if self._rate else entries)
        return facts._replace(
            rate=Rate(self._rate, is_measured=False) if self._rate else facts.rate,
            mark=strongest(facts.mark, name_mark(self.present[number : number + 1] * (len(self.labels) > 1))),
            differences=facts.differences + self._fields[number].differences,
        )

    def _augments(self, number: int) -> bool:
        return overrides(self.loaders[number], "augment")

    def _defined(self, number: int, own: dict[str, Any]) -> dict[str, Any]:
        flag = self._defaults[number].no_loss
        no_loss = Deferred(partial(_flags, flag), own) if flag else np.False_
        source = np.uint8(self.labels.index(self.present[number]))
        return self._fields[number].apply(own) | {SOURCE_FIELD: source, _NO_LOSS: no_loss}


def _flags(name: str, entries: Mapping[str, Any]) -> Column:
    return Mapped(columns_of(entries, [name])[name], lambda rows: rows.reshape(len(rows)) != 0)
