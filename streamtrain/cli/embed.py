"""Run a frozen encoder over a dataset's images once. A policy trained on that takes images."""

import argparse
import shlex
from pathlib import Path

from streamtrain.cli.flags import SOURCE_SETTINGS, Parser, add_settings, given_settings
from streamtrain.planning.sources import open_source, with_absolute_paths
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.workflows.embed import embed


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", required=True, help="a new folder, or one that embed has begun"
    )
    add_settings(
        parser, [*SOURCE_SETTINGS, "inputs", "encoder", "image_size", "on_error", "workers", "load_timeout"]
    )


def run(arguments: argparse.Namespace) -> None:
    settings = with_absolute_paths(Settings.from_values(given_settings(arguments)))
    print(embed(open_source(settings), settings, Path(arguments.out).expanduser(), Display()))
    print(f"Train on it with: streamtrain fit --episodes-dir {shlex.quote(arguments.out)}")
