"""How the fields of each source become those of a mixed dataset: matched by column name, and defined."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamtrain.data.fields import Spec
from streamtrain.data.health.sources import COLUMN_ORDER, Difference
from streamtrain.data.metadata import Metadata, described, metadata_in
from streamtrain.formats.common import column_order, definitions
from streamtrain.formats.common.column_order import Names, new_orders, rearranged, reordered
from streamtrain.formats.common.columns import Deferred
from streamtrain.formats.common.definitions import Definition, Specs


@dataclass(frozen=True)
class SourceFields:
    label: str
    stated: Metadata  # of the stored fields
    wanted: Names  # their order
    orders: Mapping[str, list[int]]
    definitions: Mapping[str, Definition]
    last_orders: Mapping[str, list[int]]  # a definition may rename a field that is in another order
    conflicts: list[str]  # the fields that cannot be matched
    spec: Spec  # of the result
    differences: tuple[Difference, ...]  # from the first source

    def apply(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of an episode. Nothing is read yet."""
        ordered = reordered(stored, self.orders)
        new = {
            name: Deferred(it.column, stored if it.as_stored else ordered)
            for name, it in self.definitions.items()
        }
        if self.conflicts:
            ordered = column_order.with_rejected(
                ordered, self.stated, self.wanted, self.conflicts, self.label, True
            )
        return reordered(ordered | new, self.last_orders)


def source_fields(
    stored: Specs, define: Mapping[str, str], names: Names
) -> tuple[list[SourceFields], dict[str, str]]:
    """The fields of each source, and `define` with indices in place of any column names.

    Args:
        names: the column order of some fields. The others take that of the first source.
    """
    stated = {label: metadata_in(spec) for label, spec in stored.items()}
    wanted = column_order.first_names(stated.values()) | dict(names)
    ordered = {label: described(stored[label], rearranged(own, wanted)) for label, own in stated.items()}
    define = definitions.with_indices(stored, ordered, define)
    made, specs = definitions.parsed(stored, ordered, define)
    results = [metadata_in(spec) for spec in specs]
    last, first = column_order.first_names(results), next(iter(stated.values()))
    sources = []
    for (label, own), defined, spec, result in zip(stated.items(), made, specs, results, strict=True):
        before = (it for it in column_order.differences(own, wanted, first) if it.kind == COLUMN_ORDER)
        sources.append(
            SourceFields(
                label,
                own,
                wanted,
                new_orders(own, wanted),
                defined,
                new_orders(result, last),
                [
                    field
                    for field in column_order.conflicts(own, wanted)
                    if not any(field in it for it in made)
                ],
                described(spec, rearranged(result, last)),
                (
                    *(it for it in before if it.field not in defined),
                    *column_order.differences(result, last, results[0]),
                ),
            )
        )
    return sources, define
