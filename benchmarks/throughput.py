"""How fast episodes reach a consumer: against other loaders, or tuned on your own data.

    python benchmarks/throughput.py [--workloads png jpeg] [--contenders streamtrain torch] [--quick]
    python benchmarks/throughput.py --episodes-dir demos/ [--model file.py:function] [--window 16]

Without data it writes the standard workloads (about 3 GB) and compares loaders on them, from a warm page
cache. Every trial is a fresh process with an empty index, the contenders take turns, and medians are
shown. All load the same batches for one consumer that reads every byte, and their checksums must agree.

Steps a second are counted from the first batch on, or from the moment that each loader has delivered one
if that gives less, so that batches loaded ahead of the clock flatter nobody. Since this leaves out
whatever is done before, the whole epoch is timed too, from before the dataset is opened.

It needs Pillow and streamtrain[all]. Peers are optional: pip install torch grain
"""

import argparse
import sys
from pathlib import Path

from harness import scoreboard, workloads
from harness.comparison import compare
from harness.contenders import CONTENDERS
from harness.isolation import Hosts
from harness.output import save

from streamtrain.errors import StreamtrainError

USER_SETTINGS = ("model", "inputs", "outputs", "window", "batch_size", "image_size", "memory", "units")


def parse() -> argparse.Namespace:
    from streamtrain.cli.flags import SOURCE_SETTINGS, Parser, add_settings

    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/benchmarks"), help="folder for the JSON and the plot")
    add("--seconds", type=float, help="after which a trial is cut short (default: 6; on your data 2)")
    add("--quick", action="store_true", help="tiny data and one round, only to see that it works")
    add("--data-dir", type=Path, default=workloads.DEFAULT_FOLDER, help="keeps the standard workloads")
    add("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    add("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    add("--repeats", type=int, help="rounds (default: 3)")
    add("--our-workers", type=int, help="streamtrain's loaders in the comparison (default: its own)")
    add_settings(parser, only=(*SOURCE_SETTINGS, *USER_SETTINGS))
    return parser.parse(sys.argv[1:])


def side_by_side(hosts: Hosts, arguments: argparse.Namespace) -> int:
    names = [name for name in arguments.contenders if CONTENDERS[name].is_installed]
    skipped = [name for name in arguments.contenders if name not in names]
    repeats, seconds = arguments.repeats or (1 if arguments.quick else 3), arguments.seconds or 6.0
    standard = workloads.standard(arguments.data_dir, arguments.quick)
    results = {}
    for name in arguments.workloads:
        result = results[name] = compare(
            hosts, standard[name], names, repeats, seconds, arguments.our_workers
        )
        result["ratios"] = scoreboard.ratios(name, result["rows"])
        save(
            arguments.out / "throughput.json", {"repeats": repeats, "skipped": skipped, "workloads": results}
        )
    scoreboard.plot(results, arguments.out / "throughput.png")
    print(scoreboard.tables(results), end="\n\n")
    if skipped:
        print(f"Skipped, since they are not installed: {', '.join(skipped)}")
    for workload, result in results.items():
        for name, error in result["failures"].items():
            print(f"{name} failed on {workload}: {error}")
        for name in result["mismatches"]:
            print(f"{name} delivered other data than the rest on {workload}")
    print(f"JSON and plot: {arguments.out}")
    return int(any(result["failures"] or result["mismatches"] for result in results.values()))


def on_own_data(hosts: Hosts, arguments: argparse.Namespace) -> int:
    from harness.tuning import advice, tune

    from streamtrain.cli.flags import given_settings
    from streamtrain.planning.sources import with_absolute_paths
    from streamtrain.settings.definitions import Settings

    settings = with_absolute_paths(Settings.from_values(given_settings(arguments)))
    result = tune(hosts, settings, arguments.seconds or (0.05 if arguments.quick else 2.0))
    save(arguments.out / "tuning.json", result)
    print(advice(result))
    return 0


def main() -> int:
    try:
        arguments = parse()
        with Hosts() as hosts:
            return (on_own_data if arguments.episodes_dir or arguments.loader else side_by_side)(
                hosts, arguments
            )
    except StreamtrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
