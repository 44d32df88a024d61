"""Many episodes end to end in one set of arrays: D4RL, Stable-Baselines, imitation and similar."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.columns import Column, Rows
from streamtrain.data.defaults import Defaults, role
from streamtrain.data.fields import Spec
from streamtrain.data.health.failures import Mark, is_outcome, stored_mark
from streamtrain.data.limits import check_episode_count, check_size
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.formats.base import switch, whole_number
from streamtrain.formats.common import boundaries
from streamtrain.formats.common.alignment import (
    Plan,
    Rule,
    actions_among,
    apply_plan,
    follows_action,
    plan_rows,
)
from streamtrain.formats.common.columns import Deferred, broken
from streamtrain.formats.common.default_fields import guessed
from streamtrain.formats.common.folders import Survey, find_files, suffix
from streamtrain.formats.common.shards import ShardsLoader
from streamtrain.formats.filetypes.named_arrays import ARRAY_SUFFIXES, Stored, stored_arrays, stored_metadata
from streamtrain.formats.filetypes.npz import inflated_once
from streamtrain.formats.filetypes.pickle_records import PICKLE_SUFFIXES, contents
from streamtrain.storage.files import COLUMN_BYTES, File, Location, known

_SUFFIXES = (*ARRAY_SUFFIXES, *PICKLE_SUFFIXES)
_PROBED_FILES = 4
_LONGEST_DEFAULT_EPISODE = 1000  # steps: the limit of Gym's MuJoCo tasks
_EPISODE_FOLDER = re.compile(r"(ep|episode|demo|traj|trajectory|rollout)[_\- ]?\d+", re.IGNORECASE)
_EPISODE_FILE = re.compile(rf"(.*[^a-z])?{_EPISODE_FOLDER.pattern}.*|\d+|\d{{8}}T\d{{6}}.*", re.IGNORECASE)
_LIMIT_ADVICE = "give the environment's step limit with --format-options max_steps=N"


class _Table(NamedTuple):
    stored: Stored
    rows: int
    unusable: list[str]  # neither numbers nor text


class FlatLoader(ShardsLoader):
    """Arrays of many episodes in HDF5, npz or a pickle, cut where the file marks their ends.

    Args:
        path: a file, or a folder of such files.
        max_steps: the environment's step limit, for files that do not flag timeouts.
        end_flags: the only fields that mark an episode's last row, as a list or joined by commas, or
            `none`. Default: whatever marks the file has.
        cut_at_jumps: whether an episode also ends where the next observation differs from the following
            row's. `auto` compares vectors, in files that do not flag timeouts.
    """

    format_name = "flat"

    def __init__(
        self,
        path: Location,
        *,
        max_steps: int | str | None = None,
        end_flags: str | Sequence[str] | None = None,
        cut_at_jumps: bool | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self._max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        self._end_flags = None if end_flags is None else _names(end_flags)
        self._cut_at_jumps = switch("cut_at_jumps", cut_at_jumps)
        root, names = find_files(self.path, _SUFFIXES)
        self._root = str(root)
        self._counts = {}
        self._ends: dict[str, np.ndarray] = {}
        self._errors: dict[str, str] = {}
        self._notes: dict[str, None] = {}
        foreign = []
        for name in names:
            try:
                table = _table(file := self._file(name))
                if len(names) > 1 and not _holds_steps(table) and not self._end_flags:
                    foreign.append(name)
                    continue
                ends = self._cut(table, file.path)
                check_episode_count(file.path, len(ends), file.size)
                self._ends[name], self._counts[name] = ends, len(ends)
            except StreamtrainError as error:
                self._counts[name], self._errors[name] = None, str(error)
        if not self._ends:
            absent = f"found no arrays of steps in HDF5, npz or pickle files at {self.path}"
            raise StreamtrainError(next(iter(self._errors.values()), absent))
        if foreign:
            warn(f"left out files with neither actions nor flags: {listing(foreign, 5)}")

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        paths = survey.ending(*_SUFFIXES)
        probed, others = [], len(paths)
        for path in paths[: 2 * _PROBED_FILES]:
            with suppress(StreamtrainError):
                table = _table(File.at(path))
                others -= 1
                if _holds_steps(table):
                    probed.append((path, table))
            if len(probed) == _PROBED_FILES:
                break
        answers = []
        for path, table in probed:
            try:
                answers.append(_holds_many(path, table, alone=len(probed) == 1 and not others))
            except StreamtrainError:  # its episode marks are invalid, which is reported on opening
                answers.append(bool(boundaries.tables(table.stored)) or _is_d4rl(path, table))
        return True in answers or (bool(answers) and False not in answers)

    def load(self, key: str) -> Episode:
        name, index = self._place(key)
        if index is None:
            raise StreamtrainError(self._errors[name])
        file, ends = self._file(name), self._ends[name]
        table = _table(file)
        if table.rows != ends[-1]:
            raise StreamtrainError(f"{file.path} has changed since the dataset was opened")
        start, stop = int(ends[index - 1]) if index else 0, int(ends[index])
        cut: dict[str, Column] = {}
        for field, column in _per_step(table, len(ends), file.path).items():
            if isinstance(column, Deferred):
                cut[field] = column
            else:
                # With a final observation in every episode, those of episode k start k rows later.
                later = index if column.shape[0] == table.rows + len(ends) else 0
                cut[field] = Rows(column, start + later, stop + later)
        plan = Plan(stop - start, dict.fromkeys(cut, Rule.AS_STORED))
        return self._matched_by_name(key, apply_plan(plan, cut, file.path))

    def default_fields(self, spec: Spec) -> Defaults:
        return guessed(spec, [*self._notes, *self._field_notes()])

    def _metadata_parts(self) -> Sequence[str]:
        return list(self._ends)

    def _metadata_part_of(self, key: str) -> str:
        return self._place(key)[0]

    def _stated_metadata(self, part: str) -> Metadata:
        return Metadata() if suffix(part) in PICKLE_SUFFIXES else stored_metadata(self._file(part))

    def _stored_mark(self, key: str) -> Mark | None:
        name, index = self._place(key)
        named = ((field, it) for field, it in _table(self._file(name)).stored.items() if is_outcome(field))
        whole = {field: it for field, it in named if it.shape[:1] == (len(self._ends[name]),)}
        return stored_mark(
            {field: it.read(index or 0, (index or 0) + 1) for field, it in whole.items()}, name
        )

    def _field_notes(self) -> Iterator[str]:
        name, ends = next(iter(self._ends.items()))
        table = _table(self._file(name))
        kept = _per_step(table, len(ends), name)
        if longer := [n for n, c in kept.items() if not isinstance(c, Deferred) and c.shape[0] > table.rows]:
            yield f"The final observation has no action and is dropped: {listing(longer, 5)}."
        if unread := [field for field in table.stored if field not in kept]:
            yield f"Not read, since they have no number or text for each step: {listing(unread, 5)}."

    def _cut(self, table: _Table, path: str) -> np.ndarray:
        if not table.rows:
            raise StreamtrainError(f"{path} is empty: it holds no steps")
        check_size(f"{path}: an index of its {table.rows:,} rows", 8 * table.rows)
        ends = boundaries.declared_ends(table.stored, table.rows, path) if self._end_flags is None else None
        if ends is None:
            ends = self._cut_at_flags(table, path)
        return boundaries.limited(ends, self._max_steps) if self._max_steps else ends

    def _cut_at_flags(self, table: _Table, path: str) -> np.ndarray:
        stored, rows, _ = table
        names = boundaries.named(stored, boundaries.END_FLAGS) if self._end_flags is None else self._end_flags
        for name in names:
            if name not in stored:
                raise StreamtrainError(f"{path}: {unknown('field', name, stored)}")
        flags = boundaries.flagged(stored, names, rows, path)
        # Unless timeouts are flagged or the user has said how to cut, a reset may have left no mark.
        complete = bool(
            boundaries.named(stored, boundaries.TIMEOUT_FLAGS) or self._max_steps or self._end_flags
        )
        jumps = None
        if self._cut_at_jumps or (self._cut_at_jumps is None and not complete):
            jumps = self._jumps(table, flags, path)
        if jumps is not None:
            if (jumps & ~flags).any():
                self._notes["Episodes also end where the next observation is not the following row's."] = None
            flags = flags | jumps
        elif not complete and not flags.any():
            problem = f"nothing in {path} marks where an episode ends"
            if rows > _LONGEST_DEFAULT_EPISODE:
                raise StreamtrainError(f"{problem}: {_LIMIT_ADVICE}. If it is one episode, N is {rows}.")
            warn(f"{problem}, so its {rows} rows are taken as one. If they are several, {_LIMIT_ADVICE}.")
        elif not complete and boundaries.named(stored, boundaries.TERMINAL_FLAGS):
            note = f"Timeouts are not flagged. If episodes could run out of time, {_LIMIT_ADVICE}."
            self._notes[note] = None
        ends = boundaries.ends_after(flags)
        if len(ends) > 1 and not flags[-1]:
            self._notes["The rows after the last flag are kept as a truncated episode."] = None
        return ends

    def _jumps(self, table: _Table, flags: np.ndarray, path: str) -> np.ndarray | None:
        jumps = boundaries.jumps(table.stored, table.rows, images=bool(self._cut_at_jumps))
        if self._cut_at_jumps and jumps is None:
            raise StreamtrainError(
                f"cut_at_jumps needs observations and next_observations, which {path} lacks"
            )
        if not self._cut_at_jumps and jumps is not None and _are_shuffled(jumps, flags):
            warn(
                f"in {path} most next observations differ from the following row's, as if the steps were "
                "shuffled. For episodes of one step, use --format-options cut_at_jumps=true."
            )
            return None
        return jumps


def _names(value: str | Sequence[str]) -> list[str]:
    names = re.split(r"\s*,\s*", value.strip()) if isinstance(value, str) else [str(name) for name in value]
    return [name for name in names if name and name.lower() != "none"]


def _table(file: File) -> _Table:
    if suffix(file.path) in PICKLE_SUFFIXES:  # not cached here, since that would keep its arrays alive
        found = contents(file)
        return _described({} if found.listed or not found.parts else found.parts[0])
    if table := known.get((file, "flat")):
        return table
    table = _described({name: inflated_once(column) for name, column in stored_arrays(file).items()})
    return known.put((file, "flat"), table, COLUMN_BYTES * (2 * len(table.stored) + 3))


def _described(stored: Stored) -> _Table:
    # D4RL keeps the weights of the policy there, and one might have as many rows as there are steps.
    stored = {name: column for name, column in stored.items() if not name.startswith("metadata/")}
    plan = plan_rows(stored)
    return _Table(stored, plan.length, plan.named(Rule.LEFT_OUT))


def _per_step(table: _Table, episodes: int, path: str) -> Stored:
    """The arrays that have a row for each step. One that should but does not raises if it is asked for."""
    kept: Stored = {}
    skipped = {*table.unusable, *boundaries.tables(table.stored)}
    for name, column in table.stored.items():
        if name in skipped:
            continue
        if isinstance(column, Deferred) or column.shape[:1] == (table.rows,):
            kept[name] = column
        elif column.shape and column.shape[0] != episodes:
            extra = column.shape[0] - table.rows
            if extra in (1, episodes) and not follows_action(name):
                kept[name] = column
            elif role(name) == "observation" or abs(extra) <= table.rows / 4:
                kept[name] = broken(
                    f"{path}: field {name!r} has {column.shape[0]} rows, but there are {table.rows} steps"
                )
    return kept


def _holds_steps(table: _Table) -> bool:
    marks = boundaries.named(table.stored, (*boundaries.END_FLAGS, "episode_starts", "episode_ends"))
    return bool(actions_among(table.stored) or marks)


def _are_shuffled(jumps: np.ndarray, flags: np.ndarray) -> bool:
    return bool(np.count_nonzero(jumps & ~flags) > np.count_nonzero(~flags) / 2)


def _is_named_as_episode(path: Path) -> bool:
    return bool(_EPISODE_FILE.fullmatch(path.stem) or _EPISODE_FOLDER.fullmatch(path.parent.name))


def _is_d4rl(path: Path, table: _Table) -> bool:
    return {"observations", "actions", "terminals"} <= table.stored.keys() and not _is_named_as_episode(path)


def _holds_many(path: Path, table: _Table, alone: bool) -> bool | None:
    """Whether a file holds several episodes. None means probably, unless another file disagrees.

    A flag alone proves little: in a file of one episode, `done` often marks each successful step.
    """
    stored, rows, _ = table
    check_size(str(path), 8 * rows)
    declared = boundaries.declared_ends(stored, rows, str(path))
    if declared is not None:
        return len(declared) > 1 or boundaries.is_imitation(stored)
    names = boundaries.named(stored, boundaries.END_FLAGS)
    flags = boundaries.flagged(stored, names, rows, str(path))
    resumes = bool((flags[:-1] & ~flags[1:]).any())
    isolated = resumes and not (flags[:-1] & flags[1:]).any()
    if _is_named_as_episode(path):
        return alone and isolated
    if _is_d4rl(path, table):
        endless = rows > _LONGEST_DEFAULT_EPISODE and not flags.any() and "timeouts" not in stored
        if alone or resumes or endless:
            return True
    if resumes and (alone or "timeouts" in stored):
        return True
    jumps = boundaries.jumps(stored, rows)
    if jumps is not None and jumps.any() and not _are_shuffled(jumps, flags):
        return True if alone else None
    return None if isolated else False
