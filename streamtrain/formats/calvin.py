"""CALVIN: one npz file per step, and a table of the steps at which episodes start and end."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.columns import Column, LazyEpisode
from streamtrain.data.defaults import Defaults
from streamtrain.data.fields import FieldSpec, Spec
from streamtrain.data.loader import Episode
from streamtrain.data.text_columns import TextColumn
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.base import FileLoader, on_or_off
from streamtrain.formats.common.columns import Deferred, constant, read_whole
from streamtrain.formats.common.default_fields import guessed
from streamtrain.formats.common.folders import Survey, walk
from streamtrain.formats.filetypes.npz import read_members, read_npy, read_object_npy
from streamtrain.storage.files import COLUMN_BYTES, File, Location, exists, is_folder, known

_RANGES_FILE = "ep_start_end_ids.npy"
_LANGUAGE_FILE = "lang_annotations/auto_lang_ann.npy"
_STEP_FILE = re.compile(r"(?P<prefix>\D*)(?P<number>\d{1,18})(?P<suffix>\.npz)", re.IGNORECASE)
_INPUTS = ("rgb_static", "rgb_gripper", "robot_obs")
_ACTIONS = ("rel_actions", "actions")


class _Steps(NamedTuple):
    """The files of one episode."""

    prefix: str  # the path up to the number
    digits: int
    suffix: str
    first: int
    length: int
    instruction: str | None = None  # of an annotated window that is an episode

    def file(self, row: int) -> File:
        path = f"{self.prefix}{self.first + row:0{self.digits}}"
        other_case = not exists(path + self.suffix) and exists(path + self.suffix.swapcase())
        return File.at(path + (self.suffix.swapcase() if other_case else self.suffix))


class CalvinLoader(FileLoader):
    """CALVIN's play data. A key is the relative folder and the number of the episode's first step.

    The folders `training` and `validation` are the splits `train` and `validation`.

    Args:
        annotated: the episodes are the windows that have a language annotation. Their keys end in the
            annotation's number.
    """

    format_name = "calvin"

    def __init__(self, path: Location, *, annotated: bool | str = False, **options: Any) -> None:
        super().__init__(path, **options)
        self._annotated = on_or_off("annotated", annotated)
        root = self.path if is_folder(self.path) else self.path.parent
        self._episodes: dict[str, _Steps] = {}
        absent: list[str] = []
        for prefix, folders, files in walk(root):
            ranges = next((name for name in files if name.lower() == _RANGES_FILE), None)
            if ranges or not is_folder(self.path):
                folders.clear()
            if ranges:
                absent += self._add(root / prefix / ranges, prefix, files)
            elif (name := next(filter(_STEP_FILE.fullmatch, files), None)) and _is_step(root / prefix / name):
                raise StreamtrainError(
                    f"{root / prefix} holds one CALVIN step per file, but lacks {_RANGES_FILE}, "
                    "which says where the episodes start and end"
                )
        if not self._episodes:
            why = f"the steps of all {len(absent)} are absent" if absent else f"no {_RANGES_FILE} lists any"
            raise StreamtrainError(f"found no CALVIN episodes in {root}: {why}")
        if absent:
            warn(f"{len(absent)} episode(s) in {_RANGES_FILE} have no files here: {listing(absent, 5)}")

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        if any(file.name.lower() == _RANGES_FILE for file in survey.files):
            return True
        steps = [file for file in survey.ending(".npz") if _STEP_FILE.fullmatch(file.name)]
        return any(exists(file.parent / _RANGES_FILE) or _is_step(file) for file in steps[:2])

    def list_episodes(self) -> list[str]:
        return list(self._episodes)

    def load(self, key: str) -> Episode:
        steps = self._episodes[key]
        first = steps.file(0)
        if (members := known.get((first, "step"))) is None:
            members = read_members(first)
            known.put((first, "step"), members, COLUMN_BYTES * (len(members) + 1))
        names = [n for n, c in members.items() if isinstance(c, Deferred) or c.dtype.kind in "biuf"]
        columns = {name: Deferred(partial(_StepFiles, steps, members), name) for name in names}
        if exists(table := os.path.join(os.path.dirname(steps.prefix), _LANGUAGE_FILE)):
            columns.setdefault("instruction", Deferred(partial(_instructions, table), steps))
        return LazyEpisode(columns)

    def default_fields(self, spec: Spec) -> Defaults:
        guess = guessed(spec)
        inputs = tuple(name for name in _INPUTS if name in spec)
        outputs = tuple(name for name in _ACTIONS if name in spec)[:1]
        notes = () if outputs else guess.notes
        if "instruction" in spec and not self._annotated:
            notes += (
                "Most steps have no instruction. For those that do, use --format-options annotated=true.",
            )
        return Defaults(inputs or guess.inputs, outputs or guess.outputs, notes=notes)

    def _add(self, table: Path, prefix: str, files: list[str]) -> list[str]:
        """Add the episodes of one folder, and return the keys of those that have no files."""
        matches = [match for match in map(_STEP_FILE.fullmatch, files) if match]
        numbers = np.sort(np.array([int(match["number"]) for match in matches], np.int64))
        # The listing has no order, and padding shows only in the names of small numbers.
        example = min(matches, key=lambda match: int(match["number"]), default=None)
        absent = []
        spans: dict[str, tuple[int, int, str | None]]
        if self._annotated:
            windows = _annotations(File.at(table.parent / _LANGUAGE_FILE))
            spans = {f"{prefix}annotation_{number}": it for number, it in enumerate(windows)}
        else:
            spans = {f"{prefix}{first}": (first, last, None) for first, last in _ranges(File.at(table))}
        for key, (first, last, text) in spans.items():
            if not example or np.searchsorted(numbers, first) == np.searchsorted(numbers, last, "right"):
                absent.append(key)
                continue
            stem, digits = os.path.join(table.parent, example["prefix"]), len(example["number"])
            self._episodes[key] = _Steps(stem, digits, example["suffix"], first, last - first + 1, text)
        return absent


class _StepFiles(Column):
    """One field, read from the npz file of each step. No other field is decompressed."""

    def __init__(self, steps: _Steps, first: Mapping[str, Column], name: str) -> None:
        self.steps = steps
        self.name = name
        self.shape = (steps.length, *first[name].shape)
        self.dtype = first[name].dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        expected = FieldSpec(self.shape[1:], self.dtype)
        for row in range(len(out)):
            file = self.steps.file(start + row)
            member = read_members(file, (self.name,)).get(self.name)
            if member is None:
                raise StreamtrainError(f"{file.path} has no field {self.name!r}")
            found = FieldSpec(member.shape, member.dtype)
            if found.shape != expected.shape or not np.can_cast(found.dtype, self.dtype, "same_kind"):
                raise StreamtrainError(
                    f"{file.path}: field {self.name!r} is {found}, but {expected} in the first step"
                )
            if found == expected and found.shape:
                member.read_into(out[row], 0)
            else:
                out[row] = read_whole(member)


def _ranges(file: File) -> list[list[int]]:
    """The first and the last step of each episode, in order. The last is included."""
    table = read_npy(file)
    if table.dtype.kind not in "iu" or table.shape[-1:] != (2,) or table.ndim > 2:
        raise StreamtrainError(
            f"{file.path} should hold pairs of step numbers, not {table.dtype}{table.shape}"
        )
    ranges = sorted(table.reshape(-1, 2).tolist())
    previous = -1
    for first, last in ranges:
        if not previous < first <= last:
            raise StreamtrainError(
                f"{file.path}: the range {first} to {last} is reversed or overlaps another"
            )
        previous = last
    return ranges


def _annotations(file: File) -> list[tuple[int, int, str]]:
    """The first step, the last step and the sentence of each annotated window. Windows may overlap."""
    if (windows := known.get((file, "annotations"))) is None:
        stored = read_object_npy(file)
        try:
            pairs = zip(stored["info"]["indx"], stored["language"]["ann"], strict=True)
            windows = [(int(first), int(last), str(text)) for (first, last), text in pairs]
        except (LookupError, TypeError, ValueError):
            raise StreamtrainError(
                f"{file.path} should list info/indx and language/ann, one for one"
            ) from None
        known.put((file, "annotations"), windows, 200 * len(windows))
    return windows


def _instructions(table: str, steps: _Steps) -> Column:
    """Where windows overlap, a step has the sentence of the one that began last."""
    if steps.instruction is not None:
        return constant(steps.instruction, steps.length)
    texts = np.full(steps.length, "", object)
    for first, last, text in sorted(_annotations(File.at(table))):
        texts[max(0, first - steps.first) : max(0, last + 1 - steps.first)] = text
    return TextColumn.of("instruction", texts)


def _is_step(path: Path) -> bool:
    with suppress(StreamtrainError):
        members = read_members(File.at(path), ("rel_actions", "robot_obs"))
        return len(members) == 2 and all(len(member.shape) == 1 for member in members.values())
    return False
