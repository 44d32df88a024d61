"""`inspect`: what a dataset holds, what `fit` would use, and every problem. It never imports TensorFlow."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from streamtrain.data.dataset import Dataset, unreadable_fields
from streamtrain.data.health.blank_cameras import blank_problems
from streamtrain.data.health.overview import Overview
from streamtrain.data.reader import Reader
from streamtrain.errors import StreamtrainError
from streamtrain.planning.exclusions import left_out_episodes, left_out_note, without
from streamtrain.planning.fields import (
    Fields,
    check_named_fields,
    choose_fields,
    with_instruction,
    without_blank_cameras,
)
from streamtrain.planning.findings import with_handled
from streamtrain.planning.fit_settings import recipe_of
from streamtrain.planning.language import choose_encoders
from streamtrain.planning.recipe.rules import draft_recipe, instruction_to_add
from streamtrain.planning.ros import topics_and_command
from streamtrain.planning.sources import format_of
from streamtrain.planning.splits import Episodes, choose_episodes
from streamtrain.planning.texts import Texts
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.settings.resolve import resolve
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import map_episodes


def inspect_dataset(dataset: Dataset, settings: Settings, display: Display) -> dict[str, Any]:
    """Read every episode, and return the findings as plain values for JSON."""
    check_named_fields(dataset, settings)
    left_out = left_out_episodes(dataset, settings)
    keys = without(dataset.select(settings.select) if settings.select else dataset, left_out).episode_keys
    with (
        Pool(settings.workers, settings.load_timeout) as pool,
        display.counting("reading episodes", len(keys)) as advance,
    ):
        texts = Texts(dataset, settings, Display(quiet=True))
        fields, episodes, fit = _as_fit_would(pool, dataset, settings, left_out, texts)
        is_auto = recipe_of({"recipe": settings.recipe, "effort": settings.effort})[0] == "auto"
        added = None
        if fields and episodes and is_auto:
            added = instruction_to_add(pool, texts, episodes.train, fields)
            fields = with_instruction(fields, added, dataset.spec)
            names = fields.texts(dataset.spec)
            encoders = choose_encoders(pool, texts, episodes.train, names, settings, None, False)
            fields = replace(fields, encoders=encoders)
            fit |= _choices(fields, dataset)
        reader = (
            fields.reader(dataset.loader, dataset.spec) if fields else Reader(dataset.loader, dataset.spec)
        )
        overview = Overview(reader, dataset.spec, keys, partial(map_episodes, pool), advance)
        if fields and episodes:
            fit["recipe"] = _recipe(pool, episodes.train, fields, settings, added) if is_auto else None
    if episodes and not episodes.random:
        overview.check_splits(episodes.train.episode_keys, episodes.validation.episode_keys)
    overview.add(blank_problems(fields.blank) if fields else ())
    overview.add_unreadable_fields(unreadable_fields(dataset))
    if fit.get("recipe"):
        own = {"inputs": fit["inputs"], "outputs": fit["outputs"]}
        chosen = resolve(Settings, {}, recipe=own | fit["recipe"]["settings"]).settings
        coded = Fields.of_run(chosen, dataset.spec, None)
        overview.problems = with_handled(overview.problems, overview.checker.layout, coded, chosen.trim_idle)
    splits = {name: len(part) for name, part in dataset.splits.items()}
    found = {"format": format_of(dataset), **overview.to_json(dataset.rate, splits), "fit": fit}
    return found | topics_and_command(dataset, settings, fields, skips=bool(found["unusable"]))


def _as_fit_would(
    pool: Pool, dataset: Dataset, settings: Settings, excluded: Mapping[str, str], texts: Texts
) -> tuple[Fields | None, Episodes | None, dict[str, Any]]:
    """The fields and the episodes of `fit`, where it could choose them, and its choices as plain values."""
    try:
        fields = choose_fields(dataset, settings)
    except StreamtrainError as error:
        return None, None, {"error": str(error)}
    fields = without_blank_cameras(pool, dataset, fields, settings)
    fit = _choices(fields, dataset)
    fit["notes"] = [*fields.notes, *[f"episodes left out: {left_out_note(excluded)}"] * bool(excluded)]
    try:
        episodes = choose_episodes(dataset, None, settings, excluded, partial(texts.tasks, pool=pool))
    except StreamtrainError as error:
        return fields, None, fit | {"error": str(error)}
    fit |= {"train": len(episodes.train), "held_out": len(episodes.validation), "split": episodes.how}
    return fields, episodes, fit


def _choices(fields: Fields, dataset: Dataset) -> dict[str, Any]:
    left_out = fields.left_out(dataset)
    return {
        "inputs": list(fields.inputs),
        "outputs": list(map(str, fields.outputs)),
        "history": fields.history,
        "left_out": list(left_out),
        "left_out_reasons": left_out,
    }


def _recipe(
    pool: Pool, train: Dataset, fields: Fields, settings: Settings, added: str | None
) -> dict[str, Any] | None:
    """What the automatic recipe would choose, and why. None if there is no usable data."""
    draft = draft_recipe(pool, train, fields, {"effort": settings.effort}, False, added)
    return {"reasons": draft.reasons, "settings": draft.values} if draft else None
