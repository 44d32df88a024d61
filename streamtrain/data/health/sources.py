"""Finds where the parts of a dataset disagree in what they state: column order, units and the rate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from streamtrain.data.fields import Spec
from streamtrain.data.health.problems import Problem
from streamtrain.data.metadata import CLOCK_SPREAD, Metadata, is_same_rate
from streamtrain.errors import listing

COLUMN_ORDER, MIXED_UNITS = "column order", "mixed units"

_SPELLINGS = {"radian": "rad", "degree": "deg", "°": "deg", "meter": "m", "metre": "m", "second": "s"}
_SPELLINGS |= {"millimeter": "mm", "millimetre": "mm", "centimeter": "cm", "centimetre": "cm", "sec": "s"}


class Difference(NamedTuple):
    """The names or the units of a field in one part of a dataset, and in the first part."""

    kind: str
    field: str
    own: tuple[str, ...]
    first: tuple[str, ...]


class Rate(NamedTuple):
    hertz: float
    is_measured: bool


@dataclass
class Tally:
    """A set of episodes, in the same memory however many there are."""

    first: str
    count: int = 0

    def __str__(self) -> str:
        return f"{self.count:,} episodes, the first being {self.first}" if self.count > 1 else self.first


def other_units(own: Metadata, first: Metadata) -> Iterator[Difference]:
    """Compare declared units. Both must have their columns in the same order."""
    for field in own.units.keys() & first.units.keys():
        if own.units[field] != first.units[field]:
            size = max(1 if isinstance(it, str) else len(it) for it in (own.units[field], first.units[field]))
            units = own.column_units(field, size), first.column_units(field, size)
            if _first_other_unit(*units) is not None:
                yield Difference(MIXED_UNITS, field, *units)


def _first_other_unit(own: tuple[str, ...], first: tuple[str, ...]) -> int | None:
    pairs = enumerate(zip(map(_spelled, own), map(_spelled, first), strict=True))
    return next((place for place, (one, other) in pairs if one and other and one != other), None)


def _spelled(unit: str) -> str:
    words = unit.lower().replace(" ", "").split("/")
    return "/".join(_SPELLINGS.get(word, _SPELLINGS.get(word.removesuffix("s"), word)) for word in words)


def column_order(difference: Difference, spec: Spec) -> Problem:
    _, field, own, first = difference
    message = (
        f"field {field!r} has the columns {listing(own)}. "
        f"They are matched by name, and read as {listing(first)}"
    )
    alike = [name for name, it in spec.items() if it.shape == (len(own),) and not it.names]
    if alike:
        message += f". Without names, and so joined by position: {listing(alike, 5)}"
    column = next(name for name, wanted in zip(own, first, strict=True) if name != wanted)
    return Problem(None, COLUMN_ORDER, field, message, column=column, handled=not alike)


def mixed_units(difference: Difference, spec: Spec) -> Problem:
    _, field, own, first = difference
    place = _first_other_unit(own, first) or 0
    names = spec[field].names
    column = None if len(own) == 1 else names[place] if len(names) == len(own) else f"{field}[{place}]"
    message = f"field {field!r} is declared in {own[place]} here, but in {first[place]} in the first episodes"
    return Problem(None, MIXED_UNITS, field, message, column=column)


def mixed_rates(rates: Mapping[Rate, Tally]) -> list[Problem]:
    """Group the rates that are nearly equal, and report if more than one group is left."""
    groups: list[list[Rate]] = []
    for rate in sorted(rates):
        if groups and are_alike(groups[-1][-1], rate):
            groups[-1].append(rate)
        else:
            groups.append([rate])
    if len(groups) < 2:
        return []
    usual = [max(group, key=lambda rate: rates[rate].count) for group in groups]
    found = (
        f"{rate.hertz:g} Hz ({Tally(rates[rate].first, sum(rates[it].count for it in group))})"
        for rate, group in zip(usual, groups, strict=True)
    )
    message = (
        f"the episodes have different rates: {listing(found, 6)}. "
        f"`--resample {usual[0].hertz:g}` brings all to the lowest"
    )
    return [Problem(None, "mixed rates", None, message)]


def are_alike(one: Rate, other: Rate) -> bool:
    lower, higher = sorted((one, other))
    if lower.is_measured or higher.is_measured:
        return higher.hertz <= CLOCK_SPREAD * lower.hertz
    return is_same_rate(lower.hertz, higher.hertz)
