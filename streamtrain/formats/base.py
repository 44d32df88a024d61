"""The base class of every format's loader, and the parsers of format options."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any, ClassVar

from streamtrain.data.columns import Column, LazyEpisode
from streamtrain.data.episode import reference_field
from streamtrain.data.health.facts import FactReader, Facts
from streamtrain.data.health.failures import Mark, strongest
from streamtrain.data.health.kinds import VIDEO_MISMATCH
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.sources import Rate
from streamtrain.data.loader import EpisodeLoader, has_built_in_load
from streamtrain.data.metadata import CLOCK_SPREAD, Metadata, agreed, has_given_rate
from streamtrain.data.sample import evenly_spaced
from streamtrain.data.text_columns import TextColumn, instruction_rank
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.formats.common.column_order import (
    Names,
    conflicts,
    differences,
    first_names,
    new_orders,
    rearranged,
    reordered,
    with_rejected,
)
from streamtrain.formats.common.columns import Deferred
from streamtrain.formats.common.folders import Survey, existing, splits_by_folder
from streamtrain.formats.common.sidecars import INSTRUCTION, Sidecars
from streamtrain.formats.common.timestamps import rate_in_episode, shows_rate
from streamtrain.storage.files import Location

_PROBED_PARTS, _PROBED_INSTRUCTIONS = 16, 4
_NOTHING = Metadata()
_FLAG_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_SWITCH_WORDS = {**_FLAG_WORDS, "auto": None, "none": None}


class FileLoader(EpisodeLoader):
    """A loader of the episodes under a folder or in a file.

    A subclass declares its options as keyword-only arguments of `__init__` and passes the rest on.
    Their values may be strings from the command line.

    Attributes:
        path: the folder or file, as an absolute `pathlib.Path` so that loader processes find it from
            anywhere. For a URL, it supports a path's name operations but not its I/O methods.
    """

    format_name: ClassVar[str] = "custom"
    _listing: ClassVar[str] = ""  # an attribute that only lists the episodes, and shapes no frame
    _advice = ""  # added to the error of any episode
    _instruction_files: Sidecars | None = None  # set if the instructions are stored apart from the steps

    def __init__(self, path: Location, **options: Any) -> None:
        self.path = existing(path)
        for name in options:
            raise StreamtrainError(unknown(f"{self.format_name} option", name, self._option_names()))

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        """Whether the sampled files are of this format. Opens a few files at most, and skips bad ones."""
        return False

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        """The splits given by folders or files called `train`, and `valid`, `val` or `test`."""
        return splits_by_folder(self.list_episodes())

    def declared_metadata(self) -> Metadata:
        """What the files state. If that is no rate, it comes from the timestamps of a few episodes."""
        return self._metadata_of_files

    def _metadata_parts(self) -> Sequence[str]:
        """The files or folders of the dataset that each state their own metadata."""
        return [""]

    def _metadata_part_of(self, key: str) -> str:
        return ""

    def _stated_metadata(self, part: str) -> Metadata:
        """A format's own way to state names, units and the rate."""
        return Metadata()

    def _stored_mark(self, key: str) -> Mark | None:
        """How an episode ended, if the format stores that apart from the episode's fields."""
        return None

    def _give_instruction(self) -> None:
        """Give the instruction as a field even if all episodes have the same, unless an option forbids it."""

    def _stored_instruction(self, key: str) -> str | None:
        """An episode's instruction, if the format stores it apart from the fields, as in an attribute."""
        return None

    def _find_instructions(self, keys: Sequence[str]) -> None:
        """Look in the attributes and the sidecar files of a few episodes."""
        self._instruction_files = Sidecars(self.path, keys, INSTRUCTION)
        with suppress(StreamtrainError):
            if any(map(self._instruction_of, evenly_spaced(keys, _PROBED_INSTRUCTIONS))):
                return
        self._instruction_files = None

    def _instruction_of(self, key: str) -> str:
        return (
            self._stored_instruction(key)
            or (self._instruction_files and self._instruction_files.of(key))
            or ""
        )

    def _with_instruction(self, key: str, columns: Mapping[str, Column]) -> Mapping[str, Column]:
        """Add the field `instruction`, if `_find_instructions` has found any and the steps have none."""
        if not self._instruction_files or any(instruction_rank(name) == 0 for name in columns):
            return columns

        def column(_: None) -> Column:
            length = columns[reference_field(dict.fromkeys(columns, 0))].shape[0]
            return TextColumn([self._instruction_of(key)], [0], length)

        return {**columns, "instruction": Deferred(column, None)}

    def _surplus_frames(self, key: str, camera: str) -> str | None:
        """A message, if a camera's video goes on after the episode's last step."""
        return None

    def _episode_problems(self, key: str) -> Iterable[Problem]:
        """What only the format can tell of a usable episode."""
        return ()

    @cached_property
    def _probed_metadata(self) -> list[Metadata]:
        """What some parts state, from the first on. Empty if none states anything."""
        found = []
        for part in evenly_spaced(self._metadata_parts(), _PROBED_PARTS):
            with suppress(Exception):  # whatever is wrong with a file is reported when its episode is read
                found.append(self._stated_metadata(part))
        return found if any(it != Metadata() for it in found) else []

    @cached_property
    def _first_column_names(self) -> Names:
        return first_names(self._probed_metadata)

    @cached_property
    def _metadata_of_files(self) -> Metadata:
        found = replace(
            agreed([rearranged(it, self._first_column_names) for it in self._probed_metadata]),
            names=self._first_column_names,
        )
        # A user's `load` runs only in a loader process.
        if not any(it.rate for it in self._probed_metadata) and has_built_in_load(self):
            return replace(found, rate=self._measured_rate(found))
        return found

    def _own_metadata(self, key: str) -> Metadata:
        """What the part that holds an episode states."""
        if len(self._probed_metadata) < 2:
            return next(iter(self._probed_metadata), _NOTHING)
        return self._stated_metadata(self._metadata_part_of(key))

    def _matched_by_name(self, key: str, entries: Mapping[str, Any]) -> LazyEpisode:
        """An episode with its columns in the order of the first part."""
        if self._first_column_names and len(self._probed_metadata) > 1:
            own, label = self._own_metadata(key), PurePath(self._metadata_part_of(key)).stem
            entries = reordered(entries, new_orders(own, self._first_column_names))
            entries = with_rejected(
                entries, own, self._first_column_names, conflicts(own, self._first_column_names), label, False
            )
        return LazyEpisode(entries)

    def _measured_rate(self, stated: Metadata) -> float | None:
        keys, rates = list(self.list_episodes()), []
        for key in dict.fromkeys(keys[:1] + keys[len(keys) // 2 :][:1] + keys[-1:]):
            with suppress(Exception):
                episode = self.load(key)
                entries = episode.entries if isinstance(episode, LazyEpisode) else episode
                if not any(map(shows_rate, entries)):
                    break
                if rate := rate_in_episode(entries, stated):
                    rates.append(rate)
        return sorted(rates)[len(rates) // 2] if rates and max(rates) <= CLOCK_SPREAD * min(rates) else None

    def _episode_rate(self, key: str, entries: Mapping[str, Any]) -> Rate | None:
        """An episode's own rate, unless a subclass or `--rate` has corrected what the files say."""
        if type(self).declared_metadata is not FileLoader.declared_metadata or not has_built_in_load(self):
            return None
        if has_given_rate(self) and self._metadata_of_files.rate:
            return None
        own = self._own_metadata(key)
        rate = own.rate or rate_in_episode(entries, own)
        return Rate(rate, is_measured=not own.rate) if rate else None

    def _fact_reader(self, general: FactReader, cameras: Collection[str]) -> FactReader:
        return partial(self._episode_facts, general, cameras, Sidecars(self.path, list(self.list_episodes())))

    def _episode_facts(
        self,
        general: FactReader,
        cameras: Collection[str],
        sidecars: Sidecars,
        key: str,
        entries: Mapping[str, Any],
    ) -> Facts:
        facts = general(key, entries)
        facts = facts._replace(mark=strongest(facts.mark, sidecars.of(key)))
        with suppress(Exception):  # a subclass may have keys of its own
            facts = facts._replace(mark=strongest(facts.mark, self._stored_mark(key)))
            if (
                len(self._probed_metadata) > 1
                and (own := self._own_metadata(key)) != self._probed_metadata[0]
            ):
                facts = facts._replace(
                    differences=tuple(differences(own, self._first_column_names, self._probed_metadata[0]))
                )
            surplus = ((name, self._surplus_frames(key, name)) for name in cameras)
            mismatches = (Problem(key, VIDEO_MISMATCH, name, text) for name, text in surplus if text)
            facts = facts._replace(problems=(*mismatches, *self._episode_problems(key)))
        return facts

    @classmethod
    def _option_names(cls) -> list[str]:
        signatures = (
            inspect.signature(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base)
        )
        parameters = (parameter for signature in signatures for parameter in signature.parameters.values())
        return sorted(
            {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"


def choice(option: str, value: object, valid: Sequence[str]) -> str:
    """Parse an option that is one of the `valid` words."""
    if str(value).lower() not in valid:
        raise StreamtrainError(f"the option {option}: {unknown('value', str(value), valid)}")
    return str(value).lower()


def is_time_last(value: object) -> bool | None:
    """Parse the option `time_axis`. None if it is not given."""
    return (
        None if value is None else choice("time_axis", value, ("0", "-1", "first", "last")) in ("-1", "last")
    )


def whole_number(option: str, value: object) -> int:
    """Parse an option that is a positive integer."""
    if not str(value).isdecimal() or not int(str(value)):
        raise StreamtrainError(f"the option {option} is a whole number above 0, not {value!r}")
    return int(str(value))


def on_or_off(option: str, value: object) -> bool:
    """Parse an option that is true or false."""
    if str(value).lower() not in _FLAG_WORDS:
        raise StreamtrainError(f"the option {option} is true or false, not {value!r}")
    return _FLAG_WORDS[str(value).lower()]


def switch(option: str, value: object) -> bool | None:
    """Parse an option that is true, false or `auto`. `auto` gives None, meaning that the data decides."""
    if str(value).lower() not in _SWITCH_WORDS:
        raise StreamtrainError(f"the option {option} is true, false or auto, not {value!r}")
    return _SWITCH_WORDS[str(value).lower()]
