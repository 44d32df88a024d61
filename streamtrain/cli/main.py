"""Dispatches to a command, and turns its outcome into an exit status."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from streamtrain import __version__
from streamtrain.errors import (
    LostWorkerError,
    StreamtrainError,
    printable_lines,
    show_warnings_plainly,
    unknown,
)
from streamtrain.storage.faults import naming_the_open_files_limit

if TYPE_CHECKING:
    from streamtrain.cli.flags import Parser

COMMANDS = {
    "demo": "record CartPole demos, train a policy on them, and test it",
    "inspect": "show what a dataset holds, and list its problems",
    "fit": "train a policy on episode files",
    "evaluate": "replay a run's policy on recorded episodes, and give a verdict",
    "compare": "show how runs differ, in their settings and their verdicts",
    "rollout": "measure a policy's success in a Gymnasium environment",
    "export": "convert a policy to LiteRT, ONNX, SavedModel or HDF5, and check it",
    "serve": "serve a policy to a robot on another computer, over a websocket",
    "embed": "precompute a frozen encoder's features for a dataset's images",
    "collect": "record episodes of an expert or a policy",
    "dagger": "train online with DAgger: an expert labels the states that the policy visits",
    "ppo": "train online with PPO, from scratch or from an earlier run",
    "dqn": "train online with DQN, for discrete actions",
    "cache": "list or clear what is kept between runs",
    "doctor": "check this installation, for a bug report",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 for success, 2 for bad usage or input, 128 + N for signal N, else 1."""
    arguments = sys.argv[1:] if arguments is None else arguments
    atexit.register(gc.freeze)  # or the exit would spend seconds searching TensorFlow's objects for garbage
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings(), naming_the_open_files_limit():
            show_warnings_plainly()
            return _dispatch(arguments)
    except StreamtrainError as error:
        print(printable_lines(f"error: {error}"), file=sys.stderr)
        return 1 if isinstance(error, LostWorkerError) else 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        commands = "\n".join(f"  {name:10}{text}" for name, text in COMMANDS.items())
        hint = "`streamtrain COMMAND --help` lists the flags."
        usage = f"usage: streamtrain COMMAND [flags]\n\n{commands}\n\n{hint}"
        print(usage, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    name = arguments[0]
    if name == "--version":
        print(f"streamtrain {__version__}")
        return 0
    if name not in COMMANDS:
        raise StreamtrainError(unknown("command", name, COMMANDS))

    return import_module(f"streamtrain.cli.{name}").run(parser_of(name).parse(arguments[1:])) or 0


def parser_of(name: str) -> "Parser":
    from streamtrain.cli.flags import Parser

    command = import_module(f"streamtrain.cli.{name}")
    parser = Parser(prog=f"streamtrain {name}", description=command.__doc__)
    command.add_flags(parser)
    return parser
