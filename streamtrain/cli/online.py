"""The shared code of the online training commands, which differ only in their options."""

import argparse
from dataclasses import dataclass

from streamtrain.algorithms.options import HELPS, Algorithm
from streamtrain.algorithms.train import learn
from streamtrain.cli.flags import Parser, add_run_flags, add_settings, run_keywords
from streamtrain.settings.config_file import read_config
from streamtrain.settings.definitions import settings_of


@dataclass(frozen=True)
class Command:
    algorithm: Algorithm

    def add_flags(self, parser: Parser) -> None:
        algorithm = self.algorithm
        parser.usage = "%(prog)s --env ID --steps N [flags]"
        add_run_flags(parser)
        add_settings(parser, kind=algorithm.options)
        defaults = algorithm.defaults | {
            name: f"{value}; with --memory none {algorithm.without_memory[name]}"
            for name, value in algorithm.defaults.items()
            if name in algorithm.without_memory
        }
        add_settings(
            parser, settings_of(algorithm.name), helps=HELPS, defaults=defaults | {"patience_on": "return"}
        )

    def run(self, arguments: argparse.Namespace) -> None:
        from_file = read_config(arguments.config) if arguments.config else {}
        learn(self.algorithm, **run_keywords(arguments, from_file, self.algorithm.names))
