"""List or clear what is kept between runs: shrunk frames, results of the first pass, indexes and downloads.

Clearing loses nothing but time, and is safe while runs are going on.
"""

import argparse
import json
from datetime import datetime

from streamtrain.cli.flags import Parser
from streamtrain.errors import printable
from streamtrain.runs.display import aligned
from streamtrain.storage.cache_home import LIMIT_VARIABLE, cache_folder, size_limit
from streamtrain.units import format_bytes
from streamtrain.workflows.cache import cached_parts, clear


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [list|clear] [DATASET ...] [flags]"
    parser.add_argument(
        "action",
        nargs="?",
        metavar="ACTION",
        choices=("list", "clear"),
        default="list",
        help="list or clear (default: list)",
    )
    parser.add_argument(
        "datasets", metavar="DATASET", nargs="*", help="only these, or those in these folders (default: all)"
    )
    parser.add_argument("--json", action="store_true", help="print what is listed or cleared as JSON")


def run(arguments: argparse.Namespace) -> None:
    parts, home = cached_parts(arguments.datasets), printable(str(cache_folder("")))
    total = format_bytes(sum(part.size for part in parts))
    if arguments.action == "clear":
        clear(parts)
    if arguments.json:
        print(json.dumps([{"name": it.name, "bytes": it.size, "used": it.used} for it in parts], indent=2))
    elif not parts:
        print(f"nothing is cached in {home}")
    elif arguments.action == "clear":
        print(f"cleared {total} from {home}")
    else:
        rows = [
            (format_bytes(it.size), f"{datetime.fromtimestamp(it.used):%Y-%m-%d %H:%M}", it.name)
            for it in parts
        ]
        print(aligned([("size", "last used", "dataset"), *rows]))
        print(f"\n{total} in {home}. Datasets may take {format_bytes(size_limit())} ({LIMIT_VARIABLE}).")
