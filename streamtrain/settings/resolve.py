"""Combines settings from all their sources, and records where each value came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from streamtrain.settings.definitions import EXCLUSIVE
from streamtrain.settings.options import Options, Role, without_none

Origin = Literal["given", "stored", "inherited", "recipe", "default"]
Values = Mapping[str, Any]
Kind = TypeVar("Kind", bound=Options)


@dataclass(frozen=True)
class Resolved(Generic[Kind]):
    settings: Kind
    origin: dict[str, Origin]  # by setting name


def resolve(
    kind: type[Kind],
    given: Values,
    stored: Values | None = None,
    inherited: Values | None = None,
    recipe: Values | None = None,
    defaults: Values | None = None,
) -> Resolved[Kind]:
    """Take each setting from the first source that has it, or else from its definition.

    Args:
        kind: `Settings`, or the options of an algorithm.
        given: from flags, keywords and the config file. None counts as not given.
        stored: of the run that is being resumed or reopened. Any setting that the run lacks gets its
            `legacy` value, so a stored run leaves nothing to the later sources but the placement.
        inherited: from another run, such as that of `--init-from`.
        recipe: chosen from the data.
        defaults: of this command, where they differ from the definitions.
    """
    sources: dict[Origin, Values] = {
        "default": defaults or {},
        "recipe": recipe or {},
        "inherited": _without_placement(kind, inherited or {}),
        "stored": {} if stored is None else _without_placement(kind, kind.legacy_values() | dict(stored)),
        "given": without_none(given),
    }
    values: dict[str, Any] = {}
    origin: dict[str, Origin] = {}
    for source, own in sources.items():
        values = overridden(values, own)
        origin = {name: source if name in own else origin[name] for name in values}
    kind.check_names(values)
    return Resolved(kind(**values), {name: origin.get(name, "default") for name in kind.names()})


def overridden(base: Values, changes: Values) -> dict[str, Any]:
    """`base` updated with `changes`, without the settings that they exclude: `updates` drops `epochs`."""
    excluded = {
        other for pair in EXCLUSIVE for name, other in (pair, pair[::-1]) if changes.get(name) is not None
    }
    return {**{name: value for name, value in base.items() if name not in excluded}, **changes}


def _without_placement(kind: type[Options], values: Values) -> Values:
    placement = kind.names(Role.PLACEMENT)
    return {name: value for name, value in values.items() if name not in placement}
