"""The base class of every format's loader, and the parsers of format options."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from streamtrain.data.columns import LazyEpisode
from streamtrain.data.loader import EpisodeLoader, has_built_in_load
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.formats.common.folders import Survey, existing, splits_by_folder
from streamtrain.formats.common.timestamps import rate_in_episode, shows_rate
from streamtrain.storage.files import Location

_CLOCK_SPREAD = 1.1  # episodes whose measured rates differ by a larger factor have no common rate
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

    def _stated_metadata(self) -> Metadata:
        """A format's own way to state names, units and the rate."""
        return Metadata()

    @cached_property
    def _metadata_of_files(self) -> Metadata:
        # Whatever is wrong with a file is reported when its episode is read.
        found = Metadata()
        with suppress(Exception):
            found = self._stated_metadata()
        if found.rate is None and has_built_in_load(self):  # a user's `load` runs only in a loader process
            return replace(found, rate=self._measured_rate(found))
        return found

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
        return sorted(rates)[len(rates) // 2] if rates and max(rates) <= _CLOCK_SPREAD * min(rates) else None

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
