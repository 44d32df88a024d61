"""Runs the checks on one episode in a loader process, and judges what they saw in the main process."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.episode import Columns, columns_of
from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import Spec
from streamtrain.data.health import (
    angle_wraps,
    cameras,
    copied_inputs,
    lengths,
    mixed_units,
    outliers,
    sign_flips,
    stalls,
    time_gaps,
)
from streamtrain.data.health.duplicates import Duplicates, Fingerprint, fingerprint
from streamtrain.data.health.facts import Facts, FactTally, fact_reader
from streamtrain.data.health.idleness import idle_steps
from streamtrain.data.health.layout import Layout, Suspect, Suspects, read_blocks
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual
from streamtrain.data.loader import WrapperLoader
from streamtrain.data.reader import Reader

# Each has `find(layout, block)`, which yields suspects, and `judge(layout, suspects, usual)`.
_BLOCK_CHECKS = (mixed_units, outliers, angle_wraps, sign_flips, copied_inputs, stalls)
_MOST_HELD_VALUES = 1 << 18  # of one field; a longer one is read again for the checks
_MOST_ROWS_KEPT = 16  # episodes, for each column of each check


@dataclass
class Observations:
    """What the checks saw in one episode."""

    length: int
    idle_steps: int = 0
    profile: np.ndarray | None = None  # see `Usual`
    fingerprint: Fingerprint | None = None
    facts: Facts = field(default_factory=Facts)
    suspects: dict[tuple[str, str, int | None], Suspect] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)  # those that need no other episode to be judged

    def note(self, check: str, suspects: Iterable[Suspect]) -> None:
        for suspect in suspects:
            place = check, suspect.field, suspect.column
            if place not in self.suspects or suspect.size > self.suspects[place].size:
                self.suspects[place] = suspect


class _Held(Column):
    """A small column that is read only once, on first use."""

    def __init__(self, source: Column) -> None:
        self.source, self.shape, self.dtype = source, source.shape, source.dtype
        self._rows: np.ndarray | None = None

    def read_into(self, out: np.ndarray, start: int) -> None:
        if self._rows is None:
            self._rows = self.source.read()
        out[...] = self._rows[start : start + len(out)]


class Checker:
    """Checks the fields of `reader`, which must give whole episodes and labels as they are stored.

    Args:
        frames: the number of frames of each camera that are compared in an episode.
    """

    def __init__(self, reader: Reader, spec: Spec, frames: int) -> None:
        self.reader = reader
        self.layout = Layout(reader, spec)
        self.spec = spec
        self._frames = frames
        self._facts = fact_reader(reader.loader, spec, list(self.layout.cameras))

    def watch(self, columns: Columns) -> Columns:
        """Wrap an episode's columns, so that `observe` need not read again what is read through them."""
        watched = dict(columns)
        for name, column in columns.items():
            expected = self.layout.spec.get(name)
            if not column.shape or (expected is not None and column.shape[1:] != expected.shape):
                continue
            if name in self.layout.cameras:
                watched[name] = cameras.SampledFrames(column, self.layout.cameras[name], self._frames)
            elif name in self.layout.vectors or name in self.layout.clocks:
                is_small = column.shape[0] * (expected.size if expected else 1) <= _MOST_HELD_VALUES
                watched[name] = _Held(column) if is_small and type(column) is not ArrayColumn else column
        return watched

    def observe(self, key: str, entries: Mapping[str, object]) -> Observations:
        """Check a usable episode, whose `entries` hold the columns from `watch`."""
        layout, columns = self.layout, columns_of(entries, self.reader.fields)
        seen = Observations(length := next(iter(columns.values())).shape[0])
        seen.facts = self._facts(key, entries)
        if isinstance(self.reader, ExampleReader):
            seen.idle_steps = idle_steps(self.reader, self.reader.open(key, None, columns))
        if seen.idle_steps:
            message = f"the first {seen.idle_steps} of {length} steps are idle"
            seen.problems.append(Problem(key, "idle start", None, message, step=0))
        if any(columns[name].shape[1:] != field.shape for name, field in layout.spec.items()):
            return seen
        if layout.no_loss and columns[layout.no_loss].read(length - 1, length).any():
            length -= 1  # that step's action is a placeholder
        with np.errstate(all="ignore"):
            for block in read_blocks(layout, columns, 0, length):
                profile = np.array([block.magnitude, block.high - block.low, block.largest])
                seen.profile = profile if seen.profile is None else np.maximum(seen.profile, profile)
                seen.fingerprint = fingerprint(layout, block, seen.fingerprint)
                for check in _BLOCK_CHECKS:
                    seen.note(check.__name__, check.find(layout, block))
            # These read what training may never need. If that is damaged, it is for its reader to say so.
            previews = b""
            for name in layout.cameras:
                if isinstance(frames := columns[name], cameras.SampledFrames) and _is_readable(frames):
                    thumbnails = frames.thumbnails()
                    seen.note(cameras.__name__, cameras.find(layout, name, frames, thumbnails, columns))
                    previews += cameras.preview(thumbnails, frames.dtype)
            seen.fingerprint = seen.fingerprint and seen.fingerprint._replace(previews=previews)
            for name in layout.clocks:
                with suppress(Exception):
                    clock = columns_of(entries, [name])[name]
                    seen.problems += time_gaps.check(key, name, clock, min(length, clock.shape[0]))
        return seen


def _is_readable(frames: cameras.SampledFrames) -> bool:
    try:
        frames.read_missing()
    except Exception:
        return False
    return True


class Findings:
    """Gathers the observations of all episodes, a few numbers for each, and turns them into problems."""

    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self._layout = checker.layout
        loader = checker.reader.loader
        self._usual = Usual(loader.label_of if isinstance(loader, WrapperLoader) else lambda key: "")
        self._suspects: dict[str, Suspects] = {check.__name__: [] for check in (*_BLOCK_CHECKS, cameras)}
        self._rows_kept = Counter[tuple[str, str, int | None]]()
        self._problems: list[Problem] = []
        self._facts = FactTally(checker.spec)
        self._duplicates = Duplicates()
        self.copies = self._duplicates.copies

    def add(self, key: str, digest: str, seen: Observations) -> None:
        self._facts.add(key, seen.facts)
        if self._layout.spec:  # clocks and counters alone are equal in many episodes
            self._duplicates.add(key, digest, seen.fingerprint)
        self._usual.add(key, seen.length, seen.profile)
        self._problems += seen.problems
        for place, suspect in seen.suspects.items():
            self._rows_kept[place] += 1
            kept = suspect if self._rows_kept[place] <= _MOST_ROWS_KEPT else suspect._replace(rows=None)
            self._suspects[place[0]].append((key, kept))

    def problems(self) -> list[Problem]:
        found = [
            *self._problems,
            *self._facts.problems(),
            *self._duplicates.problems(),
            *lengths.judge(self._usual),
        ]
        with np.errstate(all="ignore"):
            for check in (*_BLOCK_CHECKS, cameras):
                found += check.judge(self._layout, self._suspects[check.__name__], self._usual)
        return _without_side_effects(found)


def _without_side_effects(found: list[Problem]) -> list[Problem]:
    # A column that is stuck at an error code has another size and stands still.
    stuck = {(it.episode, it.column) for it in found if it.kind == "outlier" and it.step}
    found = [
        it
        for it in found
        if (it.episode, it.column) not in stuck
        or not (it.kind == "stalled" or (it.kind, it.step) == ("mixed units", 0))
    ]
    # In other units, ordinary moves look like jumps.
    rescaled = {(it.episode, it.field) for it in found if it.kind == "mixed units"}
    return [it for it in found if it.kind != "outlier" or (it.episode, it.field) not in rescaled]
