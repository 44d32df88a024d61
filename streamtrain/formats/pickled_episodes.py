"""Pickles that hold a list of episodes, as in CS285 and Decision Transformer, or one episode each."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from streamtrain.data.columns import LazyEpisode
from streamtrain.data.defaults import Defaults
from streamtrain.data.fields import Spec
from streamtrain.data.loader import Episode
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.base import is_time_last
from streamtrain.formats.common.alignment import (
    TIME_LAST_ADVICE,
    Rule,
    actions_among,
    apply_plan,
    plan_rows,
    seems_time_last,
    with_time_first,
)
from streamtrain.formats.common.default_fields import guessed
from streamtrain.formats.common.folders import CSV_SUFFIXES, Survey, find_files
from streamtrain.formats.common.shards import ShardsLoader
from streamtrain.formats.filetypes.named_arrays import ARRAY_SUFFIXES, Stored
from streamtrain.formats.filetypes.pickle_records import PICKLE_SUFFIXES, Contents, contents
from streamtrain.formats.filetypes.torch_files import TORCH_SUFFIXES
from streamtrain.storage.files import File, Location

_PROBED_FILES = 4
_PROBED_UNNUMBERED = 16
_NUMBERED = re.compile(r"\d")


class PickledEpisodesLoader(ShardsLoader):
    """Pickled episodes, read through an allow-list. An episode is a dict of arrays, or a list of steps.

    A key is the episode's position in the list, after the file's path if there are several. Where each
    file is one episode, it is that path.

    Args:
        time_axis: `-1` for arrays stored as `(D, T)`.
    """

    format_name = "pickles"

    def __init__(self, path: Location, *, time_axis: int | str | None = None, **options: Any) -> None:
        super().__init__(path, **options)
        self._is_time_last = is_time_last(time_axis)
        root, names = find_files(self.path, PICKLE_SUFFIXES)
        names = (
            names or find_files(self.path, TORCH_SUFFIXES)[1]
        )  # beside pickles, these are a model's weights
        self._root = str(root)
        # Only lists must be unpickled to be counted. Files without a number may be settings or statistics.
        unnumbered = [name for name in names if not _NUMBERED.search(name)]
        wanted = {*unnumbered[:_PROBED_UNNUMBERED]}
        counts: dict[str, int | None] = {}
        with_action: set[str] = set()
        with_steps: set[str] = set()
        errors = []
        for name in names:
            if name not in wanted and len(with_steps - wanted) >= _PROBED_FILES and not any(counts.values()):
                continue
            try:
                found = contents(self._file(name))
            except StreamtrainError as error:
                errors.append(error)
                continue
            counts[name] = len(found.parts) if found.listed else None
            if any(plan_rows(part).length for part in found.parts):
                with_steps.add(name)
            if _has_action(found):
                with_action.add(name)
        if not with_steps:
            absent = f"found no pickled episodes at {self.path}: expected a dict of arrays, or a list of them"
            raise errors[0] if errors else StreamtrainError(absent)
        strays = counts.keys() - (with_action or with_steps)
        # Among numbered files of one episode each, an odd one is a bad episode and is reported as such.
        foreign = [name for name in counts if name in strays and (name in wanted or any(counts.values()))]
        if foreign:
            warn(f"left out files with no episodes: {listing(foreign, 5)}")
        self._counts = {name: counts.get(name) for name in names if name not in foreign}
        if time_axis is None and seems_time_last(next(self._readable(), {})):
            self._advice = TIME_LAST_ADVICE
        self._find_instructions(PickledEpisodesLoader.list_episodes(self))

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        paths, others = survey.ending(*PICKLE_SUFFIXES), survey.ending(*ARRAY_SUFFIXES, *CSV_SUFFIXES)
        if not paths and not others:  # beside any other file, PyTorch's may be a model's weights
            paths = survey.ending(*TORCH_SUFFIXES)
            others = [it for it in survey.files if it not in paths]
        if not others:
            return bool(paths)  # opening them reports any problem
        for path in paths[:_PROBED_FILES]:
            with suppress(StreamtrainError):
                found = contents(File.at(path))
                if _has_action(found) and (
                    found.listed or len(paths) > len(others) or path.suffix in TORCH_SUFFIXES
                ):
                    return True
        return False

    def load(self, key: str) -> Episode:
        stored, path = self._stored(key)
        return LazyEpisode(self._with_instruction(key, apply_plan(plan_rows(stored), stored, path)))

    def default_fields(self, spec: Spec) -> Defaults:
        plan = plan_rows(next(self._readable(), {}))
        longer = plan.named(Rule.WITHOUT_LAST)
        note = f"The final observation has no action and is dropped: T+1 rows in {listing(longer, 5)}."
        return guessed(
            spec, filter(None, [self._advice, note if longer else ""]), plan.named(Rule.PER_EPISODE)
        )

    def _readable(self) -> Iterator[Stored]:
        for key in self.list_episodes():
            with suppress(StreamtrainError):
                if stored := self._stored(key)[0]:
                    yield stored

    def _stored(self, key: str) -> tuple[Stored, str]:
        name, index = self._place(key)
        file = self._file(name)
        parts = contents(file).parts
        if index is not None and len(parts) != self._counts[name]:
            raise StreamtrainError(f"{file.path} has changed since the dataset was opened")
        if not parts:
            raise StreamtrainError(f"{file.path} holds no episode: expected a dict of arrays")
        if index is None and len(parts) > 1:
            raise StreamtrainError(
                f"{file.path} holds {len(parts)} episodes, but the first files hold one each. "
                "Keep the two kinds in separate folders."
            )
        return (with_time_first if self._is_time_last else dict)(parts[index or 0]), file.path


def _has_action(found: Contents) -> bool:
    return any(actions_among(part) for part in found.parts)
