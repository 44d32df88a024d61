"""Matches the columns of a field by their names, where the parts of a dataset store them differently."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from streamtrain.data.columns import Column, Mapped
from streamtrain.data.episode import as_column
from streamtrain.data.health.sources import COLUMN_ORDER, Difference, other_units
from streamtrain.data.metadata import Metadata
from streamtrain.errors import DataError, listing, shell_word
from streamtrain.formats.common.columns import Deferred

Names = Mapping[str, Sequence[str]]  # of the columns, by field

_POSITION = re.compile(r".*\[[0-9]+\]")  # such as `state[3]`, which `--define` gives a column without a name


def first_names(parts: Iterable[Metadata]) -> dict[str, Sequence[str]]:
    """For each field, the names in the first part that has any."""
    found: dict[str, Sequence[str]] = {}
    for part in parts:
        found = {**part.names, **found}
    return found


@lru_cache(maxsize=256)
def _places(own: tuple[str, ...], wanted: tuple[str, ...]) -> list[int] | None:
    """The stored position of each wanted column. Letter case and punctuation count only where needed."""
    for spelled in (str, lambda name: re.sub(r"[\W_]", "", name.casefold())):
        places = {spelled(name): place for place, name in enumerate(own)}
        if len(places) == len(own) == len(wanted) and places.keys() == set(map(spelled, wanted)):
            return [places[spelled(name)] for name in wanted]
    return None


def matches(own: Metadata, wanted: Names) -> dict[str, list[int]]:
    """For each field that has the wanted names, the stored position of each wanted column."""
    found = {field: _places(tuple(names), tuple(wanted.get(field, ()))) for field, names in own.names.items()}
    return {field: order for field, order in found.items() if order}


def new_orders(own: Metadata, wanted: Names) -> dict[str, list[int]]:
    return {field: order for field, order in matches(own, wanted).items() if order != sorted(order)}


def conflicts(own: Metadata, wanted: Names) -> list[str]:
    """The fields that have as many columns as are wanted, but not the same ones."""
    matched = matches(own, wanted)
    return [
        field
        for field, names in own.names.items()
        if field not in matched
        and 1 < len(names) == len(wanted.get(field, ()))
        and not any(map(_POSITION.fullmatch, (*names, *wanted[field])))
    ]


def differences(own: Metadata, wanted: Names, first: Metadata) -> list[Difference]:
    """How a part's column order differs from the wanted one, and its units from those of the first part."""
    orders = [
        Difference(COLUMN_ORDER, field, tuple(own.names[field]), tuple(wanted[field]))
        for field in new_orders(own, wanted)
    ]
    return [*orders, *other_units(rearranged(own, wanted), rearranged(first, wanted))]


def rearranged(own: Metadata, wanted: Names) -> Metadata:
    """`own` after its columns are put in the wanted order."""
    orders = matches(own, wanted)
    if all(own.names[field] == wanted[field] for field in orders):
        return own
    units = {
        field: [own.column_units(field, len(order))[place] for place in order]
        for field, order in orders.items()
        if not isinstance(own.units.get(field, ""), str)
    }
    names = {field: wanted[field] for field in orders}
    return replace(own, names={**own.names, **names}, units={**own.units, **units})


def reordered(entries: Mapping[str, Any], orders: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """An episode with the columns of some fields in a new order. Nothing is read yet."""
    if not orders:
        return dict(entries)
    changed = (field for field in orders if field in entries)
    return {**entries, **{it: Deferred(partial(_reordered, it, orders[it]), entries[it]) for it in changed}}


def _reordered(field: str, order: Sequence[int], value: Any) -> Column:
    column = as_column(field, value)
    if math.prod(column.shape[1:]) != len(order):  # the names are not those of this field
        return column
    return Mapped(column, lambda rows: rows.reshape(len(rows), len(order))[:, order].reshape(rows.shape))


def with_rejected(
    entries: Mapping[str, Any],
    own: Metadata,
    wanted: Names,
    fields: Iterable[str],
    label: str,
    is_source: bool,
) -> dict[str, Any]:
    """An episode in which the `fields` whose columns cannot be matched keep their shape, and fail if read.

    Args:
        label: that of the episode's source or, without `is_source`, of its part if that were made one.
    """
    result = dict(entries)
    first = "source" if is_source else "episodes. Give each part its own --episodes-dir path"
    for field in (field for field in fields if field in entries):
        same, reordering = (
            shell_word(f"{label}:{field}={it}") for it in (field, f"{field}[NAME],{field}[NAME]")
        )
        message = (
            f"field {field!r} has the columns {listing(own.names[field])} here, but {listing(wanted[field])} "
            f"in the first {first}. "
            f"If they are the same columns in the same order, say so with --define {same}. "
            f"If not, list them in the right order, as --define {reordering}."
        )
        result[field] = Deferred(partial(_rejected, field, len(wanted[field]), message), entries[field])
    return result


def _rejected(field: str, size: int, message: str, value: Any) -> Column:
    column = as_column(field, value)
    return _Rejected(column, message) if math.prod(column.shape[1:]) == size else column


class _Rejected(Column):
    def __init__(self, source: Column, message: str) -> None:
        self.shape, self.dtype, self.message = source.shape, source.dtype, message

    def read_into(self, out: np.ndarray, start: int) -> None:
        raise DataError(COLUMN_ORDER, self.message)
