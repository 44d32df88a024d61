"""Train a policy on episode files. The run folder gets the model, and a one-step twin for deployment."""

import argparse

from streamtrain.cli.flags import Parser, add_run_flags, add_settings, run_keywords
from streamtrain.errors import warn
from streamtrain.settings.config_file import read_config
from streamtrain.settings.definitions import Settings, settings_of
from streamtrain.training.trainer import Trainer

_COMMON_FLAGS = (
    "--episodes-dir", "--run-dir", "--inputs", "--outputs", "--format-options", "--successes-only", "--quick",
    "--effort", "--env", "--resume",
)  # fmt: skip


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s --episodes-dir PATH [flags]"
    add_run_flags(parser)
    add_settings(parser, settings_of("fit"))
    parser.list_first("the flags that most runs need", _COMMON_FLAGS)


def run(arguments: argparse.Namespace) -> None:
    from_file = read_config(arguments.config) if arguments.config else {}
    fixed = [name for name in ("inputs", "outputs") if name in from_file and not getattr(arguments, name)]
    if arguments.format_options and fixed:
        warn(f"the config file sets the {' and '.join(fixed)}, so --format-options does not choose them")
    Trainer(**run_keywords(arguments, from_file, Settings.names())).fit()
