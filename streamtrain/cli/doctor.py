"""Show versions, devices and extras, and try a short training, a resume and an export on this machine.

The output is meant for pasting into a bug report. The exit status is 1 if a check fails.
"""

import argparse

from streamtrain.cli.flags import Parser
from streamtrain.runs.display import labelled
from streamtrain.workflows.doctor import checks, installation


def add_flags(parser: Parser) -> None:
    parser.add_argument("--cpu-only", action="store_true", help="do not use any GPU")


def run(arguments: argparse.Namespace) -> int:
    print(labelled(installation()), flush=True)  # first, in case importing TensorFlow ends the process
    for check in checks(arguments.cpu_only):
        print(labelled({check.name: check.text}), flush=True)
        if not check.passed:
            return 1
    return 0
