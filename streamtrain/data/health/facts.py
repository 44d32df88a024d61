"""What is stated about an episode, apart from its values: its rate, its outcome and its columns."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from streamtrain.data.episode import flattened, formatted
from streamtrain.data.fields import Spec
from streamtrain.data.health import failures, sources
from streamtrain.data.health.failures import Mark
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.sources import Difference, Rate, Tally
from streamtrain.data.loader import EpisodeLoader
from streamtrain.data.metadata import metadata_of


class Facts(NamedTuple):
    rate: Rate | None = None
    mark: Mark | None = None
    differences: tuple[Difference, ...] = ()  # from the first episodes, or the first source
    problems: tuple[Problem, ...] = ()  # that leave the episode usable


# Takes an episode's key, and those of its fields that are loaded already.
FactReader = Callable[[str, Mapping[str, Any]], Facts]


def fact_reader(loader: EpisodeLoader, spec: Spec, cameras: Collection[str] = ()) -> FactReader:
    """Make this in the main process, and call it in any. A format adds what only its files can tell.

    Args:
        cameras: the fields whose videos are compared with the steps.
    """
    outcomes = list(filter(failures.is_outcome, spec))
    general = partial(_general_facts, loader, outcomes, metadata_of(loader).rate)
    return loader._fact_reader(general, cameras) if hasattr(loader, "_fact_reader") else general


def episode_rate(
    loader: EpisodeLoader, overall: float | None, key: str, entries: Mapping[str, Any]
) -> Rate | None:
    """The dataset's `overall` rate, unless the episode's own file or timestamps clearly give another."""
    own = loader._episode_rate(key, entries) if hasattr(loader, "_episode_rate") else None
    usual = Rate(overall, is_measured=False) if overall else None
    return own if own and not (usual and sources.are_alike(own, usual)) else usual


def _general_facts(
    loader: EpisodeLoader, outcomes: list[str], rate: float | None, key: str, entries: Mapping[str, Any]
) -> Facts:
    if not all(name in entries for name in outcomes):
        entries = dict(flattened(entries))
    if not all(name in entries for name in outcomes):
        entries = dict(flattened(formatted(loader, key)))
    in_fields = failures.field_mark({name: entries[name] for name in outcomes if name in entries})
    mark = failures.strongest(in_fields, failures.name_mark(key.split("/")))
    return Facts(episode_rate(loader, rate, key, entries), mark)


class FactTally:
    """Gathers the facts of all episodes, and compares them."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._count = 0
        self._marks: dict[str, Mark] = {}
        self._distinct_marks: dict[Mark, Mark] = {}  # so that episodes share them
        self._rates: dict[Rate, Tally] = {}
        self._differences: dict[Difference, list[str]] = {}
        self._problems: list[Problem] = []

    def add(self, key: str, facts: Facts) -> None:
        self._count += 1
        if facts.mark:
            self._marks[key] = self._distinct_marks.setdefault(facts.mark, facts.mark)
        if facts.rate:
            self._rates.setdefault(facts.rate, Tally(key)).count += 1
        for difference in facts.differences:
            self._differences.setdefault(difference, []).append(key)
        self._problems += (replace(problem, episode=key) for problem in facts.problems)

    def problems(self) -> list[Problem]:
        checks = {sources.COLUMN_ORDER: sources.column_order, sources.MIXED_UNITS: sources.mixed_units}
        differences: list[Problem] = []
        for difference, keys in self._differences.items():
            if difference.field in self._spec:
                problem = checks[difference.kind](difference, self._spec)
                differences += (replace(problem, episode=key) for key in keys)
        failed = failures.failed(failures.trusted(self._marks), self._count)
        return [*differences, *sources.mixed_rates(self._rates), *failed, *self._problems]
