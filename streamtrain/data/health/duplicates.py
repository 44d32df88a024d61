"""`duplicate`: episodes that are read more than once, as exact copies or with other labels."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamtrain.data.health.cameras import look_alike
from streamtrain.data.health.layout import Block, Layout
from streamtrain.data.health.problems import Problem
from streamtrain.errors import listing

# Values that more episodes share come from the task, such as a clock or one of a few possible mazes.
_MOST_COPIES = 3
_MOST_VARIANTS = 16  # of one recording, such as the views of several cameras
_LEAST_FRACTIONS = 8  # this many distinct fractional values are measurements, which do not repeat by chance
_VALUES_COUNTED = 64
_BACKUP = re.compile(r"(?<![a-z])(old|backup|bak|copy|orig|original|tmp)(?![a-z])", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|training|val|valid|validation|test)(?![a-z])")


class Fingerprint(NamedTuple):
    """Digests of an episode's vector fields, and tiny previews of its images."""

    inputs: bytes
    labels: bytes
    is_measured: bool  # the inputs hold measurements, so that they cannot be equal by chance
    previews: bytes = b""  # compared loosely, since editing a video encodes it again


def fingerprint(layout: Layout, block: Block, before: Fingerprint | None) -> Fingerprint:
    """Add a block to the fingerprint."""
    before = before or Fingerprint(b"", b"", False)
    states, commands = (
        block.values[columns].astype(np.float32) for columns in (layout.states, layout.commands)
    )
    is_uneven = block.largest > 1.01 * block.mean_move  # unlike a constant or a measure of progress
    some = states[is_uneven[layout.states]].ravel()
    some = some[:: max(1, len(some) // _VALUES_COUNTED) | 1]
    return Fingerprint(
        hashlib.blake2b(states.data, digest_size=12, key=before.inputs).digest(),
        hashlib.blake2b(commands.data, digest_size=12, key=before.labels).digest(),
        before.is_measured or len(set(some[some != np.rint(some)].tolist())) >= _LEAST_FRACTIONS,
    )


class Duplicates:
    """Compares the episodes by their fingerprints, and by the digests of all values that were read."""

    def __init__(self) -> None:
        self._episodes: dict[str, tuple[str, Fingerprint | None]] = {}

    def add(self, key: str, digest: str, found: Fingerprint | None) -> None:
        self._episodes[key] = digest, found

    def copies(self) -> list[list[str]]:
        """The groups of episodes that are one recording. A task with few possible episodes has none."""
        groups = self._equal
        if any(len(group) > _MOST_COPIES and not self._is_measured(group[0]) for group in groups):
            return [group for group in groups if self._is_measured(group[0])]
        return groups

    def problems(self) -> Iterator[Problem]:
        copies = self.copies()
        for one, other, keys in self._overlaps(copies):
            if _SPLIT.findall(one.lower()) == _SPLIT.findall(other.lower()):  # else see `overlap_problems`
                message = f"{one} and {other} overlap in {len(keys)} episodes. {_advice(one)}"
                yield Problem(None, "duplicate", None, message)
        copied = {group[0] for group in copies}
        for original, *others in self._equal:
            message = f"it has the same values as {original}"
            message += "" if original in copied else "; the task seems to have few possible episodes"
            yield from (
                Problem(it, "duplicate", None, message, handled=original not in copied) for it in others
            )
        yield from self._relabelling_problems()

    def _relabelling_problems(self) -> Iterator[Problem]:
        groups, unusable = self._relabelled(), set[str]()
        for one, other, keys in self._overlaps(groups):
            unusable.update(keys)
            message = (
                f"{one} and {other} hold the same {len(keys)} demos with different actions, "
                f"such as absolute ones and differences. {_advice(one)}"
            )
            yield Problem(None, "duplicate", None, message, unusable=True)
            for key, original in keys.items():
                yield Problem(key, "duplicate", None, f"it has the inputs of {original}", unusable=True)
        for original, *others in (group for group in groups if len(group) <= _MOST_COPIES):
            message = f"it has the inputs of {original}, but other actions"
            for key in others:
                if key not in unusable and self._known[key].labels != self._known[original].labels:
                    yield Problem(key, "duplicate", None, message)

    @cached_property
    def _known(self) -> dict[str, Fingerprint]:
        return {key: found for key, (_, found) in self._episodes.items() if found}

    def _same_views(self, groups: Iterable[list[str]]) -> Iterator[list[str]]:
        """Divide each group into those of its episodes whose images look alike."""
        for group in groups:
            while 1 < len(group) <= _MOST_VARIANTS:
                first = self._known[group[0]].previews
                alike = [key for key in group if look_alike(first, self._known[key].previews)]
                group = [key for key in group if key not in alike]
                if len(alike) > 1:
                    yield alike

    def _is_measured(self, key: str) -> bool:
        return key in self._known and self._known[key].is_measured

    @cached_property
    def _equal(self) -> list[list[str]]:
        """Equal vectors suffice if they are measurements, or if two folders share many of them."""
        equal = _groups((key, (found.inputs, found.labels)) for key, found in self._known.items())
        alike = [group for group in self._same_views(equal) if len(group) <= _MOST_COPIES]
        shared = {key for _, _, keys in self._overlaps(alike) for key in keys.values()}
        trusted = (group for group in alike if self._is_measured(group[0]) or group[0] in shared)
        numbers = {key: number for number, group in enumerate(trusted) for key in group}
        return _groups((key, numbers.get(key, digest)) for key, (digest, _) in self._episodes.items())

    def _relabelled(self) -> list[list[str]]:
        """The groups with the same inputs and different labels."""
        equal = _groups((key, found.inputs) for key, found in self._known.items() if found.is_measured)
        return [
            group
            for group in self._same_views(equal)
            if len({self._known[key].labels for key in group}) > 1
            and (len(group) <= _MOST_COPIES or len(set(map(os.path.dirname, group))) == len(group))
        ]

    def _overlaps(self, groups: Iterable[Sequence[str]]) -> Iterator[tuple[str, str, dict[str, str]]]:
        """Two files or folders that share many episodes: the one to keep, the other, and its shared keys."""
        shared: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for group in groups:
            original, *others = group
            for key in others:
                shared[_parts(original, key)][key] = original
        shared = {parts: keys for parts, keys in shared.items() if len(keys) > 1}
        sizes = Counter(part for key in self._episodes if shared for part in _parents(key))
        for (one, other), keys in shared.items():
            if one in sizes and other in sizes and 2 * len(keys) >= min(sizes[one], sizes[other]):
                yield one, other, keys


def on_both_sides(copies: Iterable[Sequence[str]], validation: Collection[str]) -> list[Sequence[str]]:
    return [group for group in copies if len({key in validation for key in group}) > 1]


def overlap_problems(keys: Sequence[str]) -> list[Problem]:
    """Report these validation episodes, if there are any, as copies of training episodes."""
    message = (
        f"the splits overlap: {len(keys)} validation episode(s) are copies of training episodes "
        f"({listing(keys, 3)}), so the validation error is too low. --val-fraction draws new splits"
    )
    return [Problem(None, "duplicate", None, message)] * bool(keys)


def _advice(kept: str) -> str:
    return f"Name only one of them in --episodes-dir, such as {kept}"


def _groups(labelled: Iterable[tuple[str, object]]) -> list[list[str]]:
    groups = defaultdict(list)
    for key, label in labelled:
        groups[label].append(key)
    return [sorted(group, key=_originality) for group in groups.values() if len(group) > 1]


def _originality(key: str) -> tuple[bool, int, str]:
    """Sorts the key first that is least like that of a backup or a variant."""
    return bool(_BACKUP.search(key)), len(key), key


def _parents(key: str) -> list[str]:
    return [key[: match.start()] for match in re.finditer("/", key)]


def _parts(one: str, other: str) -> tuple[str, str]:
    """The outermost folders or files in which two keys differ."""
    mine, theirs = ([*_parents(key), key] for key in (one, other))
    return next((pair for pair in zip(mine, theirs, strict=False) if pair[0] != pair[1]), (one, other))
