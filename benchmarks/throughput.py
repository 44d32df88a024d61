"""Measure how fast episodes reach a consumer. Compare loaders, or tune streamtrain on your own data.

    python benchmarks/throughput.py [--workloads png jpeg] [--contenders streamtrain torch] [--quick]
    python benchmarks/throughput.py --episodes-dir demos/ [--model file.py:function] [--window 16]
    python benchmarks/throughput.py --lerobot lerobot-env/bin/python

Without your data it writes the standard workloads (about 3 GB) and compares loaders on them, from a warm
page cache. Every trial is a fresh process with an empty index, the loaders alternate, and medians are shown.
All load the same batches for one consumer that reads every byte, and their checksums must agree.

Steps per second are counted after the first batch, or after one batch per worker if that rate is lower, so
that batches loaded before timing starts do not inflate it. This leaves out start-up, so the whole epoch is
timed too, from before the dataset is opened.

It needs the `all` extra. torch and Grain are compared if they are installed: pip install torch grain

With --lerobot it compares with LeRobot's loader instead, on random windows of two 640x480 cameras. LeRobot
needs Python 3.12 and an environment of its own; conda-forge has it for the CPU.
"""

import argparse
import sys

from harness import comparison_report, lerobot_comparison, workloads
from harness.comparison import compare
from harness.isolation import ForkServers
from harness.loaders import LOADERS
from harness.output import run_main, save

SOURCE_SETTINGS = ("episodes_dir", "format", "format_options", "loader", "define")
USER_SETTINGS = ("model", "inputs", "outputs", "window", "batch_size", "image_size", "memory", "units")


def parse() -> argparse.Namespace:
    from streamtrain.cli.flags import Parser, add_settings

    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    workloads.add_flags(parser)
    add("--seconds", type=float, help="time limit of each trial (default: 6; on your data 2)")
    add("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES, help="datasets to load")
    add("--contenders", nargs="+", choices=list(LOADERS), default=list(LOADERS), help="loaders to compare")
    add("--repeats", type=int, help="number of rounds (default: 3; with --quick 1)")
    add(
        "--our-workers",
        type=int,
        help="streamtrain's loader processes in the comparison (default: as for fit)",
    )
    add("--lerobot", metavar="PYTHON", help="compare with LeRobot, which this Python has installed")
    add_settings(parser, only=(*SOURCE_SETTINGS, *USER_SETTINGS))
    return parser.parse(sys.argv[1:])


def compare_loaders(servers: ForkServers, arguments: argparse.Namespace) -> int:
    names = [name for name in arguments.contenders if LOADERS[name].is_installed]
    skipped = [name for name in arguments.contenders if name not in names]
    repeats, seconds = arguments.repeats or (1 if arguments.quick else 3), arguments.seconds or 6.0
    standard = workloads.standard(arguments.data_dir, arguments.quick)
    later_seconds = 0.01 if arguments.quick else 0.75
    results = {}
    for name in arguments.workloads:
        result = results[name] = compare(
            servers, standard[name], names, repeats, seconds, arguments.our_workers, later_seconds
        )
        result["ratios"] = comparison_report.ratios(result["rows"])
        save(
            arguments.out / "throughput.json", {"repeats": repeats, "skipped": skipped, "workloads": results}
        )
    comparison_report.plot(results, arguments.out / "throughput.png")
    print(comparison_report.tables(results), end="\n\n")
    if skipped:
        print(f"Skipped, since they are not installed: {', '.join(skipped)}")
    for workload, result in results.items():
        for name, error in result["failures"].items():
            print(f"{name} failed on {workload}: {error}")
        for name in result["mismatches"]:
            print(f"{name} delivered different data from the others on {workload}")
    print(f"JSON and plot: {arguments.out}")
    return int(any(result["failures"] or result["mismatches"] for result in results.values()))


def compare_with_lerobot(servers: ForkServers, arguments: argparse.Namespace) -> int:
    video = workloads.standard(arguments.data_dir, arguments.quick)["video"]
    repeats = arguments.repeats or (1 if arguments.quick else 3)
    result = lerobot_comparison.compare(servers, arguments.lerobot, video, repeats, arguments.quick)
    save(arguments.out / "lerobot.json", result)
    print(lerobot_comparison.report(result))
    return 0


def tune_on_own_data(servers: ForkServers, arguments: argparse.Namespace) -> int:
    from harness.tuning import advice, tune

    from streamtrain.cli.flags import given_settings
    from streamtrain.planning.sources import with_absolute_paths
    from streamtrain.settings.definitions import Settings

    settings = with_absolute_paths(Settings.from_values(given_settings(arguments)))
    result = tune(servers, settings, arguments.seconds or (0.05 if arguments.quick else 2.0))
    save(arguments.out / "tuning.json", result)
    print(advice(result))
    return 0


def main() -> int:
    arguments = parse()
    job = tune_on_own_data if arguments.episodes_dir or arguments.loader else compare_loaders
    with ForkServers() as servers:
        return (compare_with_lerobot if arguments.lerobot else job)(servers, arguments)


if __name__ == "__main__":
    run_main(main)
