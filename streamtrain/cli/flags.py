"""Command-line parsing: flags made from settings, and errors that suggest the nearest name."""

import argparse
import ctypes
import dataclasses
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

from streamtrain.errors import StreamtrainError, unknown
from streamtrain.runs.options import flag, takes_several
from streamtrain.runs.settings import Settings

SOURCE_SETTINGS = ("episodes_dir", "format", "format_options", "loader", "define")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # or a new flag could break a script

    @property
    def has_positionals(self) -> bool:
        return any(not action.option_strings for action in self._actions)

    def error(self, message: str) -> NoReturn:
        raise StreamtrainError(f"{message}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        for word in arguments:
            name = word.partition("=")[0]
            if name.startswith("--") and name != "--" and name not in self._option_string_actions:
                raise StreamtrainError(unknown("flag", name, self._option_string_actions))
        return self.parse_args(arguments)


def add_settings(parser: Parser, only: Collection[str] | None = None) -> None:
    """Values stay text, and absent flags stay absent: `Settings` converts, checks and fills in."""
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(Settings):
        if only is not None and field.name not in only:
            continue
        rule = field.metadata["rule"]
        if rule.group not in groups:
            groups[rule.group] = parser.add_argument_group(rule.group)
        default = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        text = (
            rule.help if default in (None, "", dataclasses.MISSING) else f"{rule.help} (default: {default})"
        )
        several = {"nargs": "+", "action": "extend"} if takes_several(field.type) else {}
        if field.name == "episodes_dir" and parser.has_positionals:  # which a list of paths would swallow
            several = {"action": "append"}
        if field.type is bool:
            groups[rule.group].add_argument(
                flag(field.name), action=argparse.BooleanOptionalAction, help=rule.help
            )
            continue
        groups[rule.group].add_argument(
            flag(field.name),
            metavar=rule.metavar or "|".join(rule.choices),
            help=text.replace("%", "%%"),
            **several,
        )


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(Settings)}
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


@contextmanager
def results_alone_on_stdout() -> Iterator[None]:
    """What simulators and users' code print within the block goes to standard error."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)  # what C libraries have printed
        os.dup2(kept, 1)
        os.close(kept)
