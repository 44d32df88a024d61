"""The fields that `--define` makes from others.

A definition with a source's label counts columns as that source stores them. One without a label counts
them after they are matched by name, so that it means the same in every source.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from streamtrain.data.columns import Column, Mapped
from streamtrain.data.episode import columns_of
from streamtrain.data.fields import Spec
from streamtrain.data.named_columns import by_position, joined_spec
from streamtrain.data.selection import Selection, joined, parse_joined
from streamtrain.errors import StreamtrainError, unknown

Specs = Mapping[str, Spec]  # by the label of the source


class Definition(NamedTuple):
    parts: tuple[Selection, ...]
    as_stored: bool

    def column(self, entries: Mapping[str, Any]) -> Column:
        parts = self.parts
        columns = columns_of(entries, list(dict.fromkeys(part.field for part in parts)))
        first, *others = columns.values()
        if len(parts) == 1 and parts[0].part is None:
            return first
        return Mapped(first, lambda *rows: joined(parts, dict(zip(columns, rows, strict=True))), *others)


def with_indices(stored: Specs, ordered: Specs, define: Mapping[str, str]) -> dict[str, str]:
    """Replace column names by indices. Where those differ between the sources, each gets an entry."""
    result: dict[str, str] = {}
    for target, text in define.items():
        label, _, name = target.rpartition(":")
        labels = [it for it in stored if it == label or not (label or f"{it}:{name}" in define)]
        own, shared = {}, set()
        for each in labels:
            with _naming_source(each, stored):
                own[f"{each}:{name}"] = by_position(text, stored[each])
                shared.add(by_position(text, (stored if label else ordered)[each]))
        result |= own if len(shared) > 1 else {target: next(iter(shared), text)}
    return result


def parsed(
    stored: Specs, ordered: Specs, define: Mapping[str, str]
) -> tuple[list[dict[str, Definition]], list[Spec]]:
    """Each source's definitions and resulting spec. A definition with a label overrides one without."""
    texts: dict[str, dict[str, tuple[str, bool]]] = {label: {} for label in stored}
    for target, text in sorted(define.items(), key=lambda item: ":" in item[0]):
        label, _, name = target.rpartition(":")
        if label and label not in stored:
            raise StreamtrainError(f"--define {target}: {unknown('source', label, stored)}")
        for each in [label] if label else stored:
            texts[each][name] = text, bool(label)
    found, defined = [], []
    for label, spec in stored.items():
        with _naming_source(label, stored):
            own = {
                name: Definition(parse_joined(text, spec), is_own)
                for name, (text, is_own) in texts[label].items()
            }
            made = {
                name: joined_spec(it.parts, spec if it.as_stored else ordered[label])
                for name, it in own.items()
            }
        found.append(own)
        defined.append(ordered[label] | made)
    return found, defined


@contextmanager
def _naming_source(label: str, labels: Collection[str]) -> Iterator[None]:
    try:
        yield
    except StreamtrainError as error:
        raise StreamtrainError(f"--define{f', in source {label}' * (len(labels) > 1)}: {error}") from None
