"""Resolves the settings of `fit`: which recipe a run gets, and what the automatic one has to keep."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from streamtrain.data.fields import Output, Spec
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.blend import definitions_for
from streamtrain.planning.resume import starting_point
from streamtrain.planning.sources import labelled_paths, with_absolute_paths
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import (
    NEEDS,
    Settings,
    overruled_by_quick,
    quick_settings,
    recipe_settings,
)
from streamtrain.settings.options import flag, without_none
from streamtrain.settings.resolve import resolve


@dataclass(frozen=True)
class FitSettings:
    """The sources of the settings. Given values win, then those of an earlier run, then the recipe's."""

    given: Mapping[str, Any]
    stored: Mapping[str, Any] | None  # of the run that is resumed
    inherited: Mapping[str, Any]  # from the --init-from run
    earlier: Settings | None  # those of either run
    hint: str  # why the recipe is plain, if the user did not ask for that
    columns: Mapping[str, list[str]] | None  # the column order of either run

    @classmethod
    def collect(cls, given: Mapping[str, Any], resumed: RunFolder | None, own_objects: bool) -> "FitSettings":
        if resumed:
            return cls(
                given, resumed.record["settings"], {}, resumed.settings, "", resumed.record.get("columns")
            )
        asked = Settings.from_values({name: given.get(name) for name in ("init_from", "episodes_dir")})
        recipe, hint = recipe_of(given, own_objects)
        inherited, theirs, columns = {}, None, None
        if asked.init_from:
            run = starting_point(asked.init_from)[0]
            theirs, columns = run.settings, run.record.get("columns")
            inherited = {name: getattr(theirs, name) for name, it in Settings.rules().items() if it.inherited}
            inherited["define"] = definitions_for(labelled_paths(asked), theirs.define)
        return cls({**without_none(given), "recipe": recipe}, None, inherited, theirs, hint, columns)

    @property
    def needs_recipe(self) -> bool:
        return self.stored is None and self.given["recipe"] == "auto"

    def before_recipe(self) -> Settings:
        """The settings so far, without those that depend on one that the recipe has yet to choose."""
        known = {**self.inherited, **self.given}
        waiting = [name for name, needed in NEEDS.items() if needed not in known and needed != "encoder"]
        given = {name: it for name, it in self.given.items() if not (self.needs_recipe and name in waiting)}
        resolved = resolve(Settings, given, self.stored, self.inherited)
        return with_absolute_paths(quick_settings(resolved.settings))

    def warn_if_overruled(self, settings: Settings) -> None:
        if settings.quick and (names := overruled_by_quick(self.given)):
            warn(
                f"--quick trains for {settings.epochs} short epochs on a few episodes, so it ignores "
                f"{listing(map(flag, names))}. Leave it out for a real run."
            )

    def fixed(self, so_far: Settings) -> dict[str, Any]:
        """The values that the recipe must choose around, converted to their types."""
        enabling = {"chunk": 255, "whiten": True}
        later = resolve(Settings, self.given, None, self.inherited, enabling).settings
        names = {*self.inherited, *self.given, *("epochs", "epoch_updates") * so_far.quick}
        return {name: getattr(later if name in NEEDS else so_far, name) for name in names}

    def with_recipe(self, so_far: Settings, chosen: Mapping[str, Any]) -> Settings:
        """The final settings. The recipe's `outputs` are the given ones, with their heads."""
        fixed = {name: value for name, value in self.fixed(so_far).items() if name != "outputs"}
        return quick_settings(resolve(Settings, fixed, recipe={**so_far.to_values(), **chosen}).settings)


def recipe_of(given: Mapping[str, Any], own_objects: bool = False) -> tuple[str, str]:
    """The recipe of a new run, and a hint if a given setting made it `plain`.

    Args:
        own_objects: a model or a twin was given as a Python object.
    """
    given = without_none(given)
    asked = Settings.from_values({name: given.get(name) for name in ("recipe", "effort")})
    if asked.recipe == "plain" and asked.effort:
        raise StreamtrainError(
            "--effort scales the training that --recipe auto chooses. Give --epochs instead."
        )
    if asked.effort and (lengths := [flag(name) for name in ("epochs", "updates", "steps") if name in given]):
        raise StreamtrainError(
            f"--effort and {lengths[0]} both set the length of the run. "
            "Give only one, and remove `epochs` and `epoch_updates` from a config file."
        )
    if asked.recipe or asked.effort:
        return asked.recipe or "auto", ""
    causes = [flag(name) for name in recipe_settings() if name in given] or ["a model"] * own_objects
    if causes:
        return (
            "plain",
            f"plain, since you gave {listing(causes, 2)}; --recipe auto chooses the rest from the data",
        )
    return "auto", ""


def with_earlier_heads(settings: Settings, earlier: Settings, spec: Spec) -> Settings:
    """Give each output that is named without a head the one that the recipe chose for an earlier run."""
    if not earlier.decode:
        return settings
    heads = {text.rpartition(":")[0]: text for text in earlier.outputs}
    outputs = []
    for text in settings.outputs:
        bare = str(Output.parse(text, spec)).rpartition(":")[0]
        outputs.append(text if Output.names_head(text, spec) else heads.get(bare, text))
    return replace(settings, outputs=tuple(outputs))
