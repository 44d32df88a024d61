"""`option`, which defines a setting, and the conversion of its value from Python values or from text."""

import ast
import contextlib
import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import UnionType
from typing import Any, Self

from streamtrain.errors import StreamtrainError, unknown

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_EXPECTED = {
    int: "a whole number",
    float: "a number, such as 0.001 or 1e-3",
    bool: "true or false",
    str: "text",
}


class Role(Enum):
    """What happens when a run is resumed with another value of a setting."""

    NETWORK = auto()  # it is rejected, because the stored network is reused
    RESULT = auto()  # it needs --allow-changes, because the result would differ
    FREE = auto()  # it is accepted
    PLACEMENT = auto()  # it is accepted, and the stored value is never reused: it says where a run computes


@dataclass(frozen=True)
class Rule:
    """Everything about a setting but its name, type and default.

    Attributes:
        group: its heading in --help.
        metavar: the placeholder for its value in --help. Default: the `choices`.
        commands: those that take it.
        inherited: whether `--init-from` takes it from the other run. Default: if its role is NETWORK.
        legacy: its value for runs that were stored before it existed. Default: its default.
        least, most, above, below: its limits; the first two are inclusive.
        parse: reads a value from text, or raises a ValueError that says what it expected.
    """

    group: str
    metavar: str | None
    help: str
    role: Role = Role.RESULT
    commands: Collection[str] = ("fit",)
    inherited: bool = False
    legacy: Any = None
    choices: tuple[str, ...] = ()
    least: float | None = None
    most: float | None = None
    above: float | None = None
    below: float | None = None
    parse: Callable[[str], Any] | None = None


def option(default: Any, group: str, metavar: str | None = None, *, help: str, **rule: Any) -> Any:
    """Define a setting as a dataclass field. The keywords are the attributes of `Rule`."""
    implied = {"legacy": default, "inherited": rule.get("role") is Role.NETWORK}
    metadata = {"rule": Rule(group, metavar, help, **implied | rule)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Options:
    """Base of a frozen dataclass of `option`s. Values are converted to their declared types and checked."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _convert(getattr(self, field.name), field.type, field.metadata["rule"], flag(field.name))
            object.__setattr__(self, field.name, value)

    @classmethod
    def rules(cls) -> dict[str, Rule]:
        return {field.name: field.metadata["rule"] for field in dataclasses.fields(cls)}

    @classmethod
    def names(cls, *roles: Role) -> list[str]:
        """The names of all settings, or of those with one of the `roles`."""
        return [name for name, rule in cls.rules().items() if not roles or rule.role in roles]

    @classmethod
    def legacy_values(cls) -> dict[str, Any]:
        return {name: rule.legacy for name, rule in cls.rules().items()}

    @classmethod
    def check_names(cls, given: Iterable[str], among: Sequence[str] = ()) -> None:
        names = among or cls.names()
        for name in given:
            if name not in names:
                raise StreamtrainError(unknown("setting", name, names))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of `values` that are settings of this class."""
        return {name: values[name] for name in cls.names() if name in values}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Settings from one source, where None means the default. `resolve` combines several sources."""
        cls.check_names(values)
        return cls(**without_none(values))

    def to_values(self) -> dict[str, Any]:
        """The settings as plain values, for JSON and YAML."""
        values = dataclasses.asdict(self)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def literal(given: Any) -> Any:
    """Read an argument for a user's code: as a number, boolean or list if it is one, else as text."""
    if not isinstance(given, str):
        return given
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return _WORDS[given.lower()] if given.lower() in _WORDS else ast.literal_eval(given)
    return given


def takes_several(kind: Any) -> bool:
    return typing.get_origin(kind) in (tuple, dict)


def _convert(value: Any, kind: Any, rule: Rule, name: str) -> Any:
    arguments = typing.get_args(kind)
    if isinstance(kind, UnionType):
        return None if value is None else _scalar(value, arguments[0], rule, name)
    if not takes_several(kind):
        return _scalar(value, kind, rule, name)
    if typing.get_origin(kind) is dict and isinstance(value, Mapping):
        joined = {key: ",".join(map(str, it)) for key, it in value.items() if isinstance(it, list | tuple)}
        value = {**value, **joined} if arguments[1] is str else value
        return {str(key): _scalar(item, arguments[1], rule, name) for key, item in value.items()}
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if typing.get_origin(kind) is tuple:
        return tuple(_scalar(item, arguments[0], rule, name) for item in items)
    for item in items:
        if "=" not in str(item):
            raise StreamtrainError(f"{name} takes {rule.metavar} pairs, not {item!r}")
    return _convert(dict(str(item).split("=", 1) for item in items), kind, rule, name)


def _scalar(value: Any, kind: type, rule: Rule, name: str) -> Any:
    try:
        result = rule.parse(value) if rule.parse and isinstance(value, str) else _read(value, kind)
    except ValueError as error:
        raise StreamtrainError(f"{name} must be {error}, not {value!r}") from None
    if rule.choices and (result := result.lower()) not in rule.choices:
        raise StreamtrainError(f"{name}: {unknown('value', result, rule.choices)}")
    if rule.least is not None and result < rule.least:
        raise StreamtrainError(f"{name} must be at least {rule.least}, not {value}")
    if rule.above is not None and result <= rule.above:
        raise StreamtrainError(f"{name} must be above {rule.above}, not {value}")
    if rule.below is not None and result >= rule.below:
        raise StreamtrainError(f"{name} must be below {rule.below}, not {value}")
    if rule.most is not None and result > rule.most:
        raise StreamtrainError(f"{name} must be at most {rule.most}, not {value}")
    return result


def _read(value: Any, kind: Any) -> Any:
    if kind is Any:
        return value
    if kind is str and isinstance(value, str | os.PathLike | numbers.Real):
        return str(value)
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            number = float(value)
            if math.isfinite(number) and (kind is float or number.is_integer()):
                return kind(number)
    raise ValueError(_EXPECTED[kind])
