"""`inspect`: what a dataset holds, what `fit` would use, and every problem. It never imports TensorFlow."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.dataset import Dataset, unreadable_fields
from streamtrain.data.fields import FieldSpec
from streamtrain.data.health.checks import Range, examine, merge_ranges
from streamtrain.data.health.problems import Problem
from streamtrain.data.reader import Reader
from streamtrain.data.statistics import CONSTANT_STD
from streamtrain.errors import EpisodeError, StreamtrainError, listing
from streamtrain.planning.fields import check_named_fields, choose_fields
from streamtrain.planning.fit_settings import recipe_of
from streamtrain.planning.recipe.rules import draft_recipe
from streamtrain.planning.sources import format_of
from streamtrain.planning.splits import choose_episodes
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import map_episodes


def inspect_dataset(dataset: Dataset, settings: Settings, display: Display) -> dict[str, Any]:
    """Read every episode, and return the findings as plain values for JSON."""
    check_named_fields(dataset, settings)
    reader, fit = _as_fit_would(dataset, settings)
    keys = (dataset.select(settings.select) if settings.select else dataset).episode_keys
    lengths: dict[str, int] = {}
    ranges: dict[str, Range] = {}
    originals: dict[str, str] = {}
    problems: list[Problem] = []
    idle = 0
    with (
        Pool(settings.workers, settings.load_timeout) as pool,
        display.counting("reading episodes", len(keys)) as advance,
    ):
        for key, found in map_episodes(pool, reader, keys, partial(examine, dataset.spec)):
            advance()
            if isinstance(found, EpisodeError):
                problems.append(Problem(key, "unreadable", None, found.reason, unusable=True))
                continue
            problems += found.problems
            if any(problem.unusable for problem in found.problems):
                continue
            lengths[key] = found.length
            merge_ranges(ranges, found.ranges)
            if (original := originals.setdefault(found.digest, key)) != key:
                problems.append(Problem(key, "duplicate", None, f"it has the same values as {original}"))
            if found.idle_steps:
                idle += found.idle_steps
                problems.append(
                    Problem(
                        key,
                        "idle start",
                        None,
                        f"the first {found.idle_steps} of {found.length} steps are idle",
                    )
                )
        if "split" in fit:
            fit["recipe"] = _recipe(pool, dataset, settings)
    problems += _constants(ranges)
    for name, error in unreadable_fields(dataset).items():
        fatal = "outputs" not in fit  # no outputs could be chosen, probably because this field is missing
        problems.append(Problem(error.key, "unreadable", name, f"field {name!r}: {error.reason}", fatal))
        lengths = {} if fatal else lengths
    counts = list(lengths.values())
    return {
        "format": format_of(dataset),
        "episodes": len(keys),
        "steps": sum(counts),
        "lengths": {"min": min(counts), "median": float(np.median(counts)), "max": max(counts)}
        if counts
        else None,
        "rate": dataset.rate,
        "episode_lengths": lengths,
        "splits": {name: len(part) for name, part in dataset.splits.items()},
        "fields": {name: _describe(field, ranges.get(name)) for name, field in dataset.spec.items()},
        "fit": fit,
        "idle_share": idle / max(1, sum(counts)),
        "unusable": [key for key in keys if key not in lengths],
        "problems": [asdict(problem) for problem in problems],
    }


def _as_fit_would(dataset: Dataset, settings: Settings) -> tuple[Reader, dict[str, Any]]:
    """The reader and the choices of `fit`. If it could not choose fields, the reader takes them all."""
    try:
        fields = choose_fields(dataset, settings)
    except StreamtrainError as error:
        return Reader(dataset.loader, dataset.spec), {"error": str(error)}
    fit: dict[str, Any] = {
        "inputs": list(fields.inputs),
        "outputs": list(map(str, fields.outputs)),
        "history": fields.history,
        "left_out": fields.left_out(dataset.spec),
        "notes": list(fields.notes),
    }
    try:
        episodes = choose_episodes(dataset, None, settings)
        fit |= {"train": len(episodes.train), "held_out": len(episodes.validation), "split": episodes.how}
    except StreamtrainError as error:
        fit["error"] = str(error)
    return fields.reader(dataset.loader, dataset.spec), fit


def _recipe(pool: Pool, dataset: Dataset, settings: Settings) -> dict[str, Any] | None:
    """What the automatic recipe would choose, and why. None with `--recipe plain` or no usable data."""
    if recipe_of({"recipe": settings.recipe, "effort": settings.effort})[0] == "plain":
        return None
    train, fields = choose_episodes(dataset, None, settings).train, choose_fields(dataset, settings)
    draft = draft_recipe(pool, train, fields, {"effort": settings.effort}, own_model=False)
    return {"reasons": draft.reasons, "settings": draft.values} if draft else None


def _describe(field: FieldSpec, found: Range | None) -> dict[str, Any]:
    low, high = (None, None) if found is None else (float(found[0].min()), float(found[1].max()))
    units = field.units if isinstance(field.units, str) else list(field.units)
    meaning = {"names": list(field.names), "units": units}
    return {
        "shape": list(field.shape),
        "dtype": field.dtype.name if field.is_numeric else "text",
        "min": low,
        "max": high,
        **{key: value for key, value in meaning.items() if value},
    }


def _constants(ranges: dict[str, Range]) -> list[Problem]:
    whole, parts = [], []
    for name, ends in ranges.items():
        low, high = (np.asarray(end, np.float64) for end in ends)
        still = high - low <= CONSTANT_STD * min(1.0, max(np.abs(low).max(), np.abs(high).max()))
        if still.all():
            whole.append(name)
        elif still.any():
            columns = listing(f"{name}{index}" for index in np.argwhere(still).tolist())
            parts.append(Problem(None, "constant", name, f"these columns never change: {columns}"))
    if whole:
        parts.append(
            Problem(None, "constant", None, f"these fields never change: {listing(whole, len(whole))}")
        )
    return parts
