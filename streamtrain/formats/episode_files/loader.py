"""One HDF5 or npz file per episode."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from streamtrain.data.defaults import Defaults, role
from streamtrain.data.fields import Spec
from streamtrain.data.health.failures import Mark
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.base import FileLoader, choice, is_time_last, on_or_off, switch
from streamtrain.formats.common.alignment import (
    TIME_LAST_ADVICE,
    Plan,
    Rule,
    actions_among,
    apply_plan,
    holds_bytes,
    plan_rows,
    seems_time_last,
    with_time_first,
)
from streamtrain.formats.common.default_fields import guessed
from streamtrain.formats.common.folders import (
    CSV_SUFFIXES,
    HDF5_SUFFIXES,
    Survey,
    find_files,
    suffix,
)
from streamtrain.formats.episode_files import aloha
from streamtrain.formats.filetypes.named_arrays import (
    ARRAY_SUFFIXES,
    Stored,
    attribute_instruction,
    attribute_mark,
    stored_arrays,
    stored_metadata,
)
from streamtrain.storage.files import COLUMN_BYTES, File, Location, known

_PROBED_FILES = 8  # these first files decide the `auto` options for the whole dataset
_NUMBERED = re.compile(r"\d.*\.")  # the digit in .hdf5 does not count
_REPLAY_NAME = re.compile(r"\d{8}T\d{6}.*[_-]\d+\.npz", re.IGNORECASE)
_EPISODE_GROUP = re.compile(r"(episode|demo|traj|trajectory|ep)_?\d+(?=/)", re.IGNORECASE)


class EpisodeFilesLoader(FileLoader):
    """One HDF5 or npz file per episode, in any depth of folders. A key is the file's relative path.

    Args:
        path: a folder, or one episode's file.
        jpeg_order: `bgr` for JPEG rows stored with red and blue exchanged, as ALOHA's recorder leaves
            them; `rgb` for ordinary JPEGs. `auto` is `bgr` for ALOHA's layout and `rgb` for any other.
            Frames come out in true colours.
        shift_actions: whether row 0 holds a dummy action, so that observation t goes with action t+1,
            as in DrQ and Dreamer. `auto` decides from the first files.
        mirrored: whether ALOHA's mirrored copies count as episodes. They do not by default, since an
            episode could then be used for validation while its copy is trained on.
        time_axis: `-1` for arrays stored as `(D, T)`.
    """

    format_name = "episodes"
    _listing = "_files"

    def __init__(
        self,
        path: Location,
        *,
        jpeg_order: str = "auto",
        shift_actions: bool | str = "auto",
        mirrored: bool | str = False,
        time_axis: int | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self._jpeg_order = choice("jpeg_order", jpeg_order, ("auto", "bgr", "rgb"))
        shift = switch("shift_actions", shift_actions)
        self._is_time_last = is_time_last(time_axis)
        root, names = find_files(self.path, ARRAY_SUFFIXES)
        if not names:
            raise StreamtrainError(f"there are no .hdf5 or .npz files in {self.path} or below it")
        self._root = os.path.join(root, "")
        self._files = self._without_companions(names)
        if not on_or_off("mirrored", mirrored):
            self._files = self._without_mirrored(self._files)
        probed = list(islice(self._readable(self._files), _PROBED_FILES))
        if not probed:
            _stored(File.at(self._root + self._files[0]))  # raises what is wrong with it
        if time_axis is None and all(seems_time_last(stored) for _, stored in probed):
            self._advice = TIME_LAST_ADVICE
        self._shift_actions = all(_has_dummy_action(*file) for file in probed) if shift is None else shift
        self._find_instructions(self._files)

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        paths = survey.ending(*ARRAY_SUFFIXES)
        for path, stored in islice(_readable(map(str, paths)), 1):
            # Read as one episode, such a file would train across resets without any sign of it.
            if len({match[0] for name in stored if (match := _EPISODE_GROUP.match(name))}) > 1:
                raise StreamtrainError(
                    f"{path} seems to hold many episodes, in a layout that no built-in format reads. "
                    "Subclass EpisodeLoader to cut it. If it is one episode, use --format episodes."
                )
        if len(survey.ending(*CSV_SUFFIXES)) > len(paths):  # these may be statistics beside CSV episodes
            numbered = any(_NUMBERED.search(path.name) for path in paths)
            return numbered or any(
                actions_among(stored) for _, stored in _readable(map(str, paths[:_PROBED_FILES]))
            )
        return bool(paths)

    def list_episodes(self) -> list[str]:
        return list(self._files)

    def load(self, key: str) -> Episode:
        file = File.at(self._root + key)
        entry = file, "plan", self._shift_actions, self._is_time_last
        if (planned := known.get(entry)) is None:
            stored = self._time_first(_stored(file))
            planned = stored, plan_rows(stored, self._shift_actions)
            known.put(entry, planned, COLUMN_BYTES * (len(stored) + 3))
        stored, plan = planned
        columns = apply_plan(plan, stored, file.path, self._swaps_jpeg(stored))
        return self._matched_by_name(key, self._with_instruction(key, columns))

    def default_fields(self, spec: Spec) -> Defaults:
        _, stored = next(self._readable(self._files), ("", {}))
        plan = plan_rows(stored, self._shift_actions)
        defaults = guessed(spec, self._notes(stored, plan, spec), plan.named(Rule.PER_EPISODE))
        if aloha.is_aloha(stored):
            return replace(aloha.aloha_defaults(spec, defaults), notes=defaults.notes)
        return defaults

    def _metadata_parts(self) -> Sequence[str]:
        return self._files

    def _metadata_part_of(self, key: str) -> str:
        return key

    def _stated_metadata(self, part: str) -> Metadata:
        return stored_metadata(File.at(self._root + part))

    def _stored_mark(self, key: str) -> Mark | None:
        return attribute_mark(File.at(self._root + key))

    def _stored_instruction(self, key: str) -> str | None:
        return attribute_instruction(File.at(self._root + key))

    def _swaps_jpeg(self, stored: Stored) -> bool:
        return aloha.is_aloha(stored) if self._jpeg_order == "auto" else self._jpeg_order == "bgr"

    def _notes(self, stored: Stored, plan: Plan, spec: Spec) -> Iterator[str]:
        if self._advice:
            yield self._advice
        if self._shift_actions:
            yield (
                "Row 0 holds a dummy action, as in DrQ and Dreamer: observation t is paired with action t+1, "
                "and the final observation is dropped. "
                "To keep the stored rows, use --format-options shift_actions=false."
            )
        elif longer := plan.named(Rule.WITHOUT_LAST):
            yield f"The final observation has no action and is dropped: T+1 rows in {listing(longer, 5)}."
        if unread := plan.named(Rule.LEFT_OUT):
            yield f"Not read, since they are neither numbers nor text: {listing(unread, 5)}."
        if self._swaps_jpeg(stored) and any(holds_bytes(stored[name]) for name in spec if name in stored):
            yield (
                "JPEG frames are taken to have red and blue exchanged, as ALOHA's recorder stores them. "
                "If your recorder writes ordinary JPEGs, use --format-options jpeg_order=rgb."
            )
        if cleared := [name for name in stored if role(name) == "flag" and _is_cleared(stored, name)]:
            yield (
                f"Each file is taken as one episode, although {cleared[0]} is set and then cleared. "
                "If that flag ends episodes within a file, use --format flat."
            )

    def _readable(self, names: Iterable[str]) -> Iterator[tuple[str, Stored]]:
        return ((path, self._time_first(it)) for path, it in _readable(self._root + name for name in names))

    def _time_first(self, stored: Stored) -> Stored:
        return with_time_first(stored) if self._is_time_last else stored

    def _without_mirrored(self, names: list[str]) -> list[str]:
        plain = [name for name in names if not aloha.is_mirrored(os.path.basename(name))]
        if len(plain) == len(names) or not aloha.is_aloha(next(self._readable(plain), ("", {}))[1]):
            return names
        warn(
            f"left out {len(names) - len(plain)} mirrored copies of episodes. "
            "To train on them too, use --format-options mirrored=true."
        )
        return plain

    def _without_companions(self, names: list[str]) -> list[str]:
        """Leave out files that have the episodes' suffix but hold cached features or statistics."""
        plain = [name for name in names if not aloha.is_cached_features(os.path.basename(name))]
        numbered = self._readable(filter(_NUMBERED.search, plain))
        if not any(actions_among(stored) for _, stored in islice(numbered, _PROBED_FILES)):
            return names
        unnumbered = self._readable(name for name in plain if not _NUMBERED.search(name))
        others = [path.removeprefix(self._root) for path, stored in unnumbered if not actions_among(stored)]
        if others:
            warn(f"left out files with neither a number nor an action: {listing(others, 5)}")
        return [name for name in plain if name not in others]


class AlohaLoader(EpisodeFilesLoader):
    """ALOHA, Mobile ALOHA and ACT: `episode_<N>.hdf5` with `action` and `observations/qpos`."""

    format_name = "aloha"

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        paths = [str(path) for path in survey.ending(*HDF5_SUFFIXES)[:_PROBED_FILES]]
        return any(aloha.is_aloha(_top_names(path)) for path in paths)


def _top_names(path: str) -> list[str]:
    """Enough names to recognise ALOHA, without walking what may be a file of many episodes."""
    from streamtrain.formats.filetypes.hdf5 import members

    try:
        file = File.at(path)
        return members(file, "/") + [f"observations/{name}" for name in members(file, "observations")]
    except StreamtrainError:
        return []


def _stored(file: File) -> Stored:
    stored = stored_arrays(file)
    stored.pop(aloha.JPEG_LENGTHS, None)
    return stored


def _readable(paths: Iterable[str]) -> Iterator[tuple[str, Stored]]:
    for path in paths:
        try:
            yield path, _stored(File.at(path))
        except StreamtrainError:
            continue  # reported when that episode is loaded


def _numbers(stored: Stored, name: str, stop: int | None = None) -> np.ndarray:
    """The first rows of a numeric array; nothing if it is absent or cannot be read."""
    try:
        column = stored.get(name)
        if column and column.shape and column.shape[0] and column.dtype.kind in "biuf":
            return column.read(0, stop)
    except StreamtrainError:
        pass
    return np.empty(0)


def _has_dummy_action(path: str, stored: Stored) -> bool:
    """Whether a file has a replay buffer's fields or name, an action per observation, and zeros in row 0."""
    named = _REPLAY_NAME.fullmatch(os.path.basename(path))
    if suffix(path) != ".npz" or not (named or "discount" in stored or "is_first" in stored):
        return False
    first_rows = [_numbers(stored, name, 1) for name in ("action", "reward")]
    zeros = all(row.size and not row.any() for row in first_rows)
    return zeros and not plan_rows(stored).named(Rule.WITHOUT_LAST)


def _is_cleared(stored: Stored, name: str) -> bool:
    flag = _numbers(stored, name)
    return flag.size == len(flag) and bool((np.diff((flag.ravel() != 0).astype(np.int8)) < 0).any())
