"""Several datasets as one, with fields renamed, sliced and joined so that they agree."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.columns import Column, LazyEpisode, Mapped
from streamtrain.data.dataset import Dataset
from streamtrain.data.defaults import Defaults, guess_defaults
from streamtrain.data.episode import augmented, columns_of, flattened, formatted
from streamtrain.data.fields import FieldSpec, Output, Spec, image_layout
from streamtrain.data.loader import Episode, WrapperLoader, overrides
from streamtrain.data.metadata import Metadata, agreed, described, metadata_in, metadata_of
from streamtrain.data.named_columns import by_position, joined_spec
from streamtrain.data.selection import Selection, joined, parse_joined
from streamtrain.errors import StreamtrainError, listing, unknown
from streamtrain.formats.common.columns import Deferred

SOURCE_FIELD = "source_index"  # which source a step comes from, where there are several
SOURCE_SPEC = FieldSpec((), np.dtype(np.uint8))

_NO_LOSS = "no_loss_flag"  # the common name for each source's `no_loss` field, if any has one
OWN_FIELDS = (SOURCE_FIELD, _NO_LOSS)
_MOST_SOURCES = 256
_OWN = "(own) "  # a prefix for a source's original fields, which its `augment` needs

Definitions = dict[str, tuple[Selection, ...]]


def blended(sources: Mapping[str, Dataset], define: Mapping[str, str], known: Sequence[str] = ()) -> Dataset:
    """Mix datasets into one with the fields that all share. With several, a key is `<label>/<key>`.

    Args:
        define: new fields as `[LABEL:]NAME` and what they are made of, such as `pos,vel[0:3]`.
        known: the source labels of an earlier run. Sources given again keep their keys and indices.
    """
    known = known if sources.keys() & set(known) else ()
    if len(sources) == 1 and not define and not known:
        return next(iter(sources.values()))
    blend = Blend(sources, define, known)
    dataset = Dataset(blend)
    dataset.spec = blend.spec
    return dataset


def definitions_for(labels: Collection[str], define: Mapping[str, str]) -> dict[str, str]:
    """Keep the `--define` entries that apply to all sources or to one of `labels`."""
    return {target: text for target, text in define.items() if target.rpartition(":")[0] in ("", *labels)}


def source_labels(loader: object) -> list[str]:
    """The labels of a mixed dataset's sources. Empty unless there are several."""
    return loader.labels if isinstance(loader, Blend) and len(loader.labels) > 1 else []


def source_of(key: str) -> str:
    return key.partition("/")[0]


class Blend(WrapperLoader):
    """The loader of a `blended` dataset. Its `define` has indices in place of any column names."""

    def __init__(
        self, sources: Mapping[str, Dataset], define: Mapping[str, str], known: Sequence[str]
    ) -> None:
        if len(sources) > _MOST_SOURCES:
            raise StreamtrainError(f"at most {_MOST_SOURCES} sources can be mixed, not {len(sources)}")
        self.labels = list(dict.fromkeys([*known, *sources]))
        self.present = list(sources)
        self.loaders = [dataset.loader for dataset in sources.values()]
        self._prefixes = [f"{label}/" if len(self.labels) > 1 else "" for label in sources]
        self._keys = [dataset.episode_keys for dataset in sources.values()]
        self._own_specs = [dataset.spec for dataset in sources.values()]
        specs = dict(zip(sources, self._own_specs, strict=True))
        self.define = _by_position(specs, define)
        self._definitions, self._specs = _parsed(specs, self.define)
        shared = {name: field for name in self._specs[0] if (field := self._shared(name))}
        self.spec = described(shared, agreed([metadata_in(own) for own in self._specs]))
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
        parts = {name: {part.field for part in parts} for name, parts in self._definitions[0].items()}
        lost = {name for name in first.inputs if name not in spec}
        renamed = [
            name for name, used in parts.items() if used <= set(first.inputs) and used & lost and name in spec
        ]
        used = {field for name in renamed for field in parts[name]}
        inputs = [*(name for name in first.inputs if name in spec and name not in used), *renamed]
        notes = list(dict.fromkeys(note for defaults in self._defaults for note in defaults.notes))
        if odd := list(dict.fromkeys(name for own in self._specs for name in own if name not in spec)):
            notes.append(f"Left out, since they differ between the sources: {listing(odd)}. See --define.")
        return replace(
            first,
            inputs=tuple(dict.fromkeys(inputs)) or guess.inputs,
            outputs=outputs,
            notes=tuple(notes),
            no_loss=_NO_LOSS if _NO_LOSS in spec else None,
        )

    def declared_metadata(self) -> Metadata:
        return metadata_in(self.spec, agreed([metadata_of(loader) for loader in self.loaders]).rate)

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

    def _augments(self, number: int) -> bool:
        return overrides(self.loaders[number], "augment")

    def _defined(self, number: int, own: dict[str, Any]) -> dict[str, Any]:
        new = {
            name: Deferred(partial(_column, parts), own) for name, parts in self._definitions[number].items()
        }
        flag = self._defaults[number].no_loss
        no_loss = Deferred(partial(_flags, flag), own) if flag else np.False_
        return (
            own | new | {SOURCE_FIELD: np.uint8(self.labels.index(self.present[number])), _NO_LOSS: no_loss}
        )


def _flags(name: str, entries: Mapping[str, Any]) -> Column:
    return Mapped(columns_of(entries, [name])[name], lambda rows: rows.reshape(len(rows)) != 0)


def _column(parts: Sequence[Selection], entries: Mapping[str, Any]) -> Column:
    columns = columns_of(entries, list(dict.fromkeys(part.field for part in parts)))
    first, *others = columns.values()
    if len(parts) == 1 and parts[0].part is None:
        return first
    return Mapped(first, lambda *rows: joined(parts, dict(zip(columns, rows, strict=True))), *others)


def _by_position(specs: Mapping[str, Spec], define: Mapping[str, str]) -> dict[str, str]:
    """Replace column names by indices. Where sources order their columns differently, each gets an entry."""
    result: dict[str, str] = {}
    for target, text in define.items():
        label, _, name = target.rpartition(":")
        texts = {}
        for each, spec in specs.items():
            if each == label or not (label or f"{each}:{name}" in define):
                with _naming_source(each, specs):
                    texts[f"{each}:{name}"] = by_position(text, spec)
        result |= texts if len(set(texts.values())) > 1 else {target: next(iter(texts.values()), text)}
    return result


def _parsed(specs: Mapping[str, Spec], define: Mapping[str, str]) -> tuple[list[Definitions], list[Spec]]:
    """Each source's definitions and resulting spec. A definition with a label overrides one without."""
    texts: dict[str, dict[str, str]] = {label: {} for label in specs}
    for target, text in sorted(define.items(), key=lambda item: ":" in item[0]):
        label, _, name = target.rpartition(":")
        if label and label not in specs:
            raise StreamtrainError(f"--define {target}: {unknown('source', label, specs)}")
        for each in [label] if label else specs:
            texts[each][name] = text
    found, defined = [], []
    for label, spec in specs.items():
        with _naming_source(label, specs):
            found.append({name: parse_joined(text, spec) for name, text in texts[label].items()})
            defined.append(spec | {name: joined_spec(parts, spec) for name, parts in found[-1].items()})
    return found, defined


@contextmanager
def _naming_source(label: str, labels: Collection[str]) -> Iterator[None]:
    try:
        yield
    except StreamtrainError as error:
        raise StreamtrainError(f"--define{f', in source {label}' * (len(labels) > 1)}: {error}") from None
