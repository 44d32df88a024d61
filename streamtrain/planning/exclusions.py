"""Leaves out the episodes that `--exclude` names, and with `--successes-only` those marked as failed."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial

from streamtrain.data.dataset import Dataset
from streamtrain.data.health.facts import FactReader, fact_reader
from streamtrain.data.health.failures import Mark, trusted
from streamtrain.data.reader import Reader
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.settings.definitions import Settings
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import map_episodes


def left_out_episodes(dataset: Dataset, settings: Settings, needs_marks: bool = True) -> dict[str, str]:
    """The reason for each such episode, by key. With `needs_marks`, data without any marks is an error."""
    if not settings.exclude and not settings.successes_only:
        return {}
    try:
        excluded = dataset.select(settings.exclude).episode_keys
    except StreamtrainError as error:
        raise StreamtrainError(f"--exclude: {error}") from None
    failed = _failed(dataset, settings, needs_marks) if settings.successes_only else ()
    reasons = dict.fromkeys(failed, "marked as failed") | dict.fromkeys(excluded, "by --exclude")
    asked = (dataset.select(settings.select) if settings.select else dataset).episode_keys
    reasons = {key: reasons[key] for key in asked if key in reasons}
    if len(reasons) == len(asked):
        raise StreamtrainError(f"no episode remains; left out: {left_out_note(reasons)}")
    return reasons


def left_out_note(reasons: Mapping[str, str]) -> str:
    return " and ".join(f"{count:,} {reason}" for reason, count in sorted(Counter(reasons.values()).items()))


def without(dataset: Dataset, keys: Collection[str]) -> Dataset:
    return dataset.select(key for key in dataset.episode_keys if key not in keys) if keys else dataset


def _failed(dataset: Dataset, settings: Settings, needs_marks: bool) -> set[str]:
    """All episodes are asked, since only all together tell whether a field is filled in."""
    reader = Reader(dataset.loader, dataset.spec)
    read = partial(_mark, fact_reader(dataset.loader, dataset.spec))
    with Pool(settings.workers, settings.load_timeout) as pool:
        found = map_episodes(pool, reader, dataset.episode_keys, read)
        stated = {key: mark for key, mark in found if isinstance(mark, Mark)}  # the scan reports any error
    marks = trusted(stated)
    unfilled = [key for key in stated if key not in marks]
    never = unfilled and (
        f"{stated[unfilled[0]].name} is never true in {len(unfilled):,} episodes ({listing(unfilled, 3)}), "
        "as if their recorder did not fill it in"
    )
    if not marks and needs_marks:
        why = never or "they have no `success` field, attribute or sidecar file, and no name ends in _failed"
        raise StreamtrainError(
            f"--successes-only cannot tell which episodes have failed: {why}. Name them with --exclude."
        )
    if never:
        warn(f"{never}. They are kept; if they have failed, leave them out with --exclude.")
    return {key for key, mark in marks.items() if not mark.succeeded}


def _mark(read: FactReader, reader: Reader, key: str) -> Mark | None:
    return read(key, {}).mark
