"""Command-line parsing: flags made from settings, and errors that suggest the nearest name."""

import argparse
import ctypes
import dataclasses
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

from streamtrain.errors import StreamtrainError, unknown
from streamtrain.runs.checkpoints import CHOICES
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import Options, flag, takes_several
from streamtrain.settings.resolve import overridden

# `helps` for the commands that open a stored run.
STORED_MODEL = {"model": "the --model that the run was trained with, if that file has moved"}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # with abbreviations, a new flag could break a script

    @property
    def has_positionals(self) -> bool:
        return any(not action.option_strings for action in self._actions)

    def error(self, message: str) -> NoReturn:
        raise StreamtrainError(f"{message}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        for word in arguments:
            name = word.partition("=")[0]
            if name.startswith("--") and name != "--" and name not in self._option_string_actions:
                raise StreamtrainError(self._unknown(name))
        parsed, rest = self.parse_known_args(arguments)
        if (
            rest
            and getattr(parsed, "run_dir", True) is None
            and (vars(parsed).get("resume") or RunFolder(rest[0]).has_run)
        ):
            raise StreamtrainError(f"unexpected {rest[0]!r}. Did you mean --run-dir {rest[0]}?")
        if rest and getattr(parsed, "episodes_dir", True) is None:
            raise StreamtrainError(f"unexpected {rest[0]!r}. Did you mean --episodes-dir {rest[0]}?")
        if rest:
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return parsed

    def list_first(self, title: str, flags: Sequence[str]) -> None:
        """Move these flags to a group that opens --help."""
        first = self.add_argument_group(title)
        for action in (self._option_string_actions[name] for name in flags):
            next(it for it in self._action_groups if action in it._group_actions)._group_actions.remove(
                action
            )
            first._group_actions.append(action)
        self._action_groups.insert(0, self._action_groups.pop())

    def _unknown(self, name: str) -> str:
        if name == "--run-dir" and self.has_positionals:
            return f"unknown flag '--run-dir'. Give the run first, as in `{self.prog} RUN`."
        if name == "--out" and "--run-dir" in self._option_string_actions:
            return "unknown flag '--out'. Did you mean --run-dir?"
        return unknown("flag", name, self._option_string_actions)


def add_settings(
    parser: Parser,
    only: Collection[str] | None = None,
    kind: type[Options] = Settings,
    helps: Mapping[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Add a flag for each setting. Parsed values stay text, and are None for flags that are not given.

    Args:
        only: the names of the settings. Default: all those of `kind`.
        helps, defaults: for --help, where this command's differ from the definitions.
    """
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if only is not None and field.name not in only:
            continue
        rule = field.metadata["rule"]
        if rule.group not in groups:
            groups[rule.group] = parser.add_argument_group(rule.group)
        text = (helps or {}).get(field.name, rule.help)
        default = (defaults or {}).get(field.name, field.default)
        if default not in (None, (), dataclasses.MISSING):
            shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
            text = f"{text.partition(' (default')[0]} (default: {shown})"
        several = {"nargs": "+", "action": "extend"} if takes_several(field.type) else {}
        if field.name == "episodes_dir" and parser.has_positionals:  # a list of paths would swallow RUN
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


def add_run_flags(parser: Parser) -> None:
    """Add the flags that every training command has."""
    parser.add_argument(
        "--run-dir", metavar="RUN", help="a new or empty folder for the run (default: a new one under ./runs)"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a YAML, TOML or JSON file of settings; flags override them"
    )
    parser.add_argument(
        "--resume", action="store_true", help="resume the run in --run-dir, or start it if there is none"
    )
    parser.add_argument(
        "--allow-changes",
        action="store_true",
        help="let --resume continue although the data or the settings have changed",
    )


def add_checkpoint_flag(parser: Parser) -> None:
    parser.add_argument(
        "--checkpoint",
        metavar=CHOICES,
        help="the checkpoint or named milestone to use (default: the final weights)",
    )


def add_limits_flag(parser: Parser) -> None:
    parser.add_argument(
        "--limits",
        metavar="data|none|FILE",
        help="keep commands within the demonstrated range and change per step, or within the robot's own "
        "limits in a file (default: data for a run of the automatic recipe, else none)",
    )


def run_keywords(
    arguments: argparse.Namespace, from_file: Mapping[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    """The keywords for the function that trains. Flags override the config file."""
    settings = {name: value for name, value in from_file.items() if name != "run_dir"}
    Options.check_names(settings, names)  # so that no key of the file reaches the function's other arguments
    return overridden(settings, given_settings(arguments, names)) | {
        "run_dir": arguments.run_dir or from_file.get("run_dir"),
        "resume": arguments.resume,
        "allow_changes": arguments.allow_changes,
    }


def given_settings(
    arguments: argparse.Namespace, names: Collection[str] = tuple(Settings.names())
) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


@contextmanager
def results_alone_on_stdout() -> Iterator[None]:
    """Redirect all that is printed within the block to standard error, even by C libraries."""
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
