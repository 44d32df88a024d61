"""Precompute a frozen encoder's features for a dataset. A policy trained on them still takes images."""

import argparse
from pathlib import Path

from streamtrain.cli.flags import Parser, add_settings, given_settings
from streamtrain.errors import shell_word
from streamtrain.planning.sources import open_source, with_absolute_paths
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings, settings_of
from streamtrain.workflows.embed import embed


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", required=True, help="the folder for the features: a new one, or one to finish"
    )
    add_settings(
        parser,
        settings_of("embed"),
        helps={
            "inputs": "the image fields to encode, and any other inputs (default: those that fit would use)"
        },
    )


def run(arguments: argparse.Namespace) -> None:
    settings = with_absolute_paths(Settings.from_values(given_settings(arguments)))
    print(embed(open_source(settings), settings, Path(arguments.out).expanduser(), Display()))
    print(f"Train on it with: streamtrain fit --episodes-dir {shell_word(arguments.out)}")
