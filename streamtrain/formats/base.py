"""The base class of every format's loader, and the parsers of format options."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from streamtrain.data.loader import EpisodeLoader
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.formats.common.folders import Survey, existing, splits_by_folder
from streamtrain.storage.files import Location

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
