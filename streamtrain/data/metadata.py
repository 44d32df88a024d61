"""What the numbers of a dataset mean: the names and units of its columns, and its rate."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Protocol, TypeVar

import numpy as np

from streamtrain.data.fields import Spec
from streamtrain.errors import printable, warn

CLOCK_SPREAD = 1.1  # measured rates that differ by a larger factor are different rates

_RATE_TOLERANCE = 0.02  # 29.97 Hz is 30 Hz, and a measured rate is never exact
_GIVEN_RATE = "_streamtrain_given_rate"


@dataclass(frozen=True)
class Metadata:
    """The rate of a dataset, and the names and units of its fields' columns.

    A column is one number of a field's flattened step. Values of the wrong type are dropped, and so are
    names that repeat within a field. Control characters are escaped, so the texts are safe to print.

    Attributes:
        rate: steps per second, or None if unknown.
        names: by field, a name for each column. They are ignored if the field has another size.
        units: by field, one unit for all its columns, or a unit for each.
    """

    rate: float | None = None
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    units: Mapping[str, str | Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = {name: (texts,) if isinstance(texts, str) else texts for name, texts in _texts(self.names)}
        usable = {name: texts for name, texts in names.items() if all(texts) and len({*texts}) == len(texts)}
        object.__setattr__(self, "rate", as_rate(self.rate))
        object.__setattr__(self, "names", usable)
        object.__setattr__(self, "units", dict(_texts(self.units)))

    def has_names(self, field: str, size: int) -> bool:
        return size > 0 and len(self.names.get(field, ())) == size

    def column_names(self, field: str, size: int) -> tuple[str, ...]:
        """A name for each of a field's `size` columns. Without names: `field[i]`, or `field` for just one."""
        if self.has_names(field, size):
            return tuple(self.names[field])
        field = printable(field)
        return (field,) if size == 1 else tuple(f"{field}[{index}]" for index in range(size))

    def column_units(self, field: str, size: int) -> tuple[str, ...]:
        """The unit of each of a field's `size` columns; "" where it is unknown."""
        units = self.units.get(field, "")
        if isinstance(units, str):
            return (units,) * size
        return tuple(units) if len(units) == size else ("",) * size


class _Loader(Protocol):
    def declared_metadata(self) -> Metadata: ...


_AnyLoader = TypeVar("_AnyLoader", bound=_Loader)


def metadata_of(loader: _Loader) -> Metadata:
    """A loader's metadata, with any rate from `--rate`. It makes no pass over the data."""
    try:
        found = loader.declared_metadata()
        if not isinstance(found, Metadata):
            raise TypeError(f"it must return a streamtrain.Metadata, not {type(found).__name__}")
    except Exception as error:  # the episodes are usable without it
        method = f"{type(loader).__name__}.declared_metadata()"
        warn(f"column names, units and the rate are left out, since {method} failed: {error!r}")
        found = Metadata()
    given = vars(loader).get(_GIVEN_RATE)
    return replace(found, rate=given) if given else found


def with_rate(loader: _AnyLoader, rate: float) -> _AnyLoader:
    """A copy of `loader` for which `metadata_of` gives this rate."""
    loader = copy.copy(loader)
    vars(loader)[_GIVEN_RATE] = rate
    return loader


def has_given_rate(loader: _Loader) -> bool:
    return _GIVEN_RATE in vars(loader)


def described(spec: Spec, metadata: Metadata) -> Spec:
    """`spec` with the names and units of `metadata` that fit the size of their field."""
    result = {}
    for name, own in spec.items():
        units = metadata.units.get(name, "")
        if not isinstance(units, str):
            units = metadata.column_units(name, own.size)
            units = units if len(set(units)) > 1 else "".join(units[:1])
        names = metadata.column_names(name, own.size) if metadata.has_names(name, own.size) else ()
        result[name] = replace(own, names=names, units=units)
    return result


def metadata_in(spec: Spec, rate: float | None = None) -> Metadata:
    """The names and units that a spec holds."""
    names = {name: own.names for name, own in spec.items()}
    return Metadata(rate, names, {name: own.units for name, own in spec.items()})


def agreed(parts: Sequence[Metadata]) -> Metadata:
    """What holds for several datasets together.

    They have a rate only if each has that rate. A field keeps its names or units unless a part gives others.
    """
    rate = parts[0].rate if parts else None
    return Metadata(
        rate if all(is_same_rate(rate, part.rate) for part in parts) else None,
        _undisputed([part.names for part in parts]),
        _undisputed([part.units for part in parts]),
    )


def is_same_rate(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and math.isclose(one, other, rel_tol=_RATE_TOLERANCE)


def as_rate(value: object) -> float | None:
    """A stored value as a rate, if it is a positive number or the text of one."""
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return None
    try:
        rate = float(value)
    except (ValueError, OverflowError):
        return None
    return rate if 0 < rate < math.inf else None


def _texts(by_field: object) -> Iterable[tuple[str, str | tuple[str, ...]]]:
    """The entries that are a text or a list of texts."""
    for name, value in by_field.items() if isinstance(by_field, Mapping) else ():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if isinstance(value, str) and value:
            yield name, printable(value)
        elif isinstance(value, list | tuple) and all(isinstance(text, str) for text in value) and any(value):
            yield name, tuple(map(printable, value))


def _undisputed(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    merged = {name: value for part in parts for name, value in part.items()}
    return {name: value for name, value in merged.items() if all(p.get(name, value) == value for p in parts)}
