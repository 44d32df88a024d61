"""The pass over all episodes before training: which are usable, what is wrong with them, and their sides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from streamtrain.data.dataset import Dataset
from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import Spec
from streamtrain.data.health.blank_cameras import blank_problems
from streamtrain.data.health.cameras import FEW_FRAMES
from streamtrain.data.health.checker import Checker, Findings
from streamtrain.data.health.duplicates import on_both_sides, overlap_problems
from streamtrain.data.health.idleness import idle_start
from streamtrain.data.health.problems import Problem
from streamtrain.data.shrinking import Shrinking, shrinkings
from streamtrain.data.summary import Summary
from streamtrain.errors import EpisodeError
from streamtrain.planning.fields import Fields
from streamtrain.planning.findings import rejections, with_handled
from streamtrain.planning.scan_cache import Scanned, reused_or_scanned
from streamtrain.planning.splits import Episodes, Split, with_sides
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.stream.cache.frames import make_shrinker
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import DatasetScan, map_episodes, scan

_Unread = Mapping[str, Summary | EpisodeError]


def scan_splits(
    pool: Pool,
    spec: Spec,
    episodes: Episodes,
    fields: Fields,
    settings: Settings,
    display: Display,
    known: Mapping[str, Summary],
    whole: Dataset | None,
    shrinks: bool,
) -> tuple[Split, Split, list[Problem]]:
    """Scan and check every episode that is not `known`, and again if a finding changes the splits.

    Args:
        whole: the dataset that a random split was drawn from, if copies may be moved to one side.
        shrinks: the model may let the loaders shrink its frames, so they are stored in this pass.
    """
    total, skip = len(episodes.train) + len(episodes.validation), settings.on_error == "skip"
    # Keys are unique only within a loader.
    loaders = {id(it.loader): it.loader for it in (episodes.train, episodes.validation)}
    policies = {it: ErrorPolicy(skip, int(settings.max_skipped * total)) for it in loaders}
    plain = {it: fields.plain().reader(loader, spec) for it, loader in loaders.items()}
    findings = {it: Findings(Checker(reader, spec, FEW_FRAMES)) for it, reader in plain.items()}

    cameras = _camera_shrinkings(spec, fields, settings) if shrinks else {}
    shrinkers = {it: make_shrinker(loader, cameras, settings.cache != 0) for it, loader in loaders.items()}

    def read(splits: list[Split], unread: _Unread, checks: bool, advance: Callable[[], None]) -> Scanned:
        scans, problems = [], []
        for split in splits:
            own, reader, keys = id(split.reader.loader), split.reader, split.asked
            reader.idle = idle_starts(pool, plain[own], keys) if settings.trim_idle else {}
            own_findings = findings[own] if checks else None
            scans.append(
                scan(pool, reader, keys, policies[own], advance, unread, own_findings, split.shrinker)
            )
        for part in findings.values() if checks else ():
            problems += with_handled(part.problems(), part.checker.layout, fields, settings.trim_idle)
        copies = findings[id(splits[0].reader.loader)].copies() if checks else []
        return Scanned(scans, [split.reader.idle for split in splits], problems, copies)

    def scanned(chosen: Episodes, unread: _Unread, checks: bool) -> tuple[Split, Split, Scanned]:
        splits = []
        for name, dataset in (("train", chosen.train), ("val", chosen.validation)):
            own, reader = id(dataset.loader), fields.reader(dataset.loader, spec)
            splits.append(
                Split(name, reader, policies[own], dataset.episode_keys, DatasetScan(), shrinkers[own])
            )
        checkers = [part.checker for part in findings.values() if checks]
        with display.counting("checking episodes", total) as advance:
            work, depends_on = (
                partial(read, splits, unread, checks, advance),
                (checkers, fields, settings.trim_idle),
            )
            found = (
                work()
                if settings.cache == 0
                else reused_or_scanned(pool, splits, unread, depends_on, work, advance)
            )
        return replace(splits[0], scan=found.scans[0]), replace(splits[1], scan=found.scans[1]), found

    train, validation, found = scanned(episodes, known, checks=True)
    problems = blank_problems(fields.blank) + found.problems
    rejected = rejections(problems, skip)
    copies = [[key for key in group if key not in rejected] for group in found.copies]
    held_out = set(validation.scan.keys) - rejected.keys()
    sides = _one_side_each(copies, held_out, len(train.scan.keys)) if whole and episodes.random else {}
    if sides or rejected:
        episodes = with_sides(episodes, whole, settings, sides) if sides and whole else episodes
        train, validation, _ = scanned(episodes, {**known, **rejected}, checks=False)
    if len(loaders) == 1:
        held_out = set(validation.scan.keys)
        seen = [key for group in on_both_sides(copies, held_out) for key in group if key in held_out]
    else:
        trained = set(train.scan.digests)
        seen = [
            key
            for key, it in zip(validation.scan.keys, validation.scan.digests, strict=True)
            if it in trained
        ]
    return train, validation, problems + overlap_problems(seen)


def _camera_shrinkings(spec: Spec, fields: Fields, settings: Settings) -> dict[str, Shrinking]:
    """For the images that the model only looks at. Labels and ids are needed as they are stored."""
    exact = {*settings.ids, *(output.field for output in fields.outputs)}
    seen = {name: spec[name] for name in (*fields.inputs, *fields.goals) if name not in exact}
    return shrinkings(seen, settings.image_size) if settings.antialias else {}


def _one_side_each(copies: Sequence[Sequence[str]], held_out: set[str], trained: int) -> dict[str, str]:
    """Give all copies the side of the first by key, so that the splits keep about their sizes."""
    groups = on_both_sides(copies, held_out)
    sides = {key: "val" if min(group) in held_out else "train" for group in groups for key in group}
    if groups and all(sides.get(key) == "train" for key in held_out):
        sides |= dict.fromkeys(groups[0], "val")
    if groups and sum(side == "val" and key not in held_out for key, side in sides.items()) >= trained:
        largest = max(groups, key=len)  # or nothing would be left to train on
        sides |= dict.fromkeys(largest, "train")
    return sides


def idle_starts(pool: Pool, reader: ExampleReader, keys: Sequence[str]) -> dict[str, int]:
    """The number of idle steps at the start of each episode. Unreadable ones are left for the scan."""
    return {
        key: steps
        for key, steps in map_episodes(pool, reader, keys, idle_start)
        if isinstance(steps, int) and steps
    }
