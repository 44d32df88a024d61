"""Train a policy on episode files, and leave a run folder with a checked stateful twin."""

import argparse

from streamtrain.cli.flags import Parser, add_settings, given_settings
from streamtrain.errors import warn
from streamtrain.runs.config import read_config
from streamtrain.runs.settings import Settings, overridden
from streamtrain.training.trainer import Trainer


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s --episodes-dir PATH [flags]"
    parser.add_argument("--run-dir", metavar="RUN", help="a new or empty folder (default: one under ./runs)")
    parser.add_argument(
        "--config", metavar="FILE", help="settings in YAML, TOML or JSON; flags override them"
    )
    parser.add_argument("--resume", action="store_true", help="go on with the run in --run-dir, or start it")
    parser.add_argument(
        "--allow-changes", action="store_true", help="resume although data or settings differ"
    )
    add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    from_file = read_config(arguments.config) if arguments.config else {}
    run_dir = from_file.pop("run_dir", None)
    values = overridden(from_file, given_settings(arguments))
    if arguments.format_options and (
        fixed := [
            name for name in ("inputs", "outputs") if name in from_file and not getattr(arguments, name)
        ]
    ):
        warn(f"the config file sets the {' and '.join(fixed)}, so --format-options does not choose them")
    Settings.check_names(values)  # so that no key of the file reaches Trainer's other arguments
    trainer = Trainer(
        run_dir=arguments.run_dir or run_dir,
        resume=arguments.resume,
        allow_changes=arguments.allow_changes,
        **values,
    )
    run_dir = trainer.fit()
    print(f"results: {run_dir / 'report.html'}")
    if trainer.twin is not None:
        print(f"the twin matches the trained model. Load it with streamtrain.load_policy({str(run_dir)!r})")
