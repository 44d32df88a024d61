"""Measure how loading scales with the number of loader processes, against a plain torch DataLoader.

    python benchmarks/scaling.py [--workloads png jpeg] [--workers 1 2 4 8]

The workloads, consumer and timing are those of throughput.py. Each trial repeats its data without a cache
until the time is up, and is timed once all of its loaders have started. The two libraries alternate.
"""

import argparse
import statistics
import sys

from harness import workloads
from harness.isolation import ForkServers
from harness.loaders import LOADERS, OURS, steady_rate
from harness.output import save, table
from harness.writers import written

from streamtrain.stream.platform import usable_cores


def main() -> None:
    counts = [2**power for power in range(usable_cores().bit_length())]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=workloads.NAMES,
        default=["raw", "png", "low-dim", "jpeg"],
        help="datasets to load",
    )
    add(
        "--workers",
        nargs="+",
        type=int,
        default=counts,
        help="loader counts (default: powers of two, up to the cores)",
    )
    add("--seconds", type=float, default=1.5, help="time measured in each trial")
    add("--repeats", type=int, default=3, help="number of rounds; the median is shown")
    workloads.add_flags(parser)
    arguments = parser.parse_args()
    names = [name for name in (OURS, "torch") if LOADERS[name].is_installed]
    standard = workloads.standard(arguments.data_dir, arguments.quick)
    trials: dict[str, dict[int, list[float]]] = {}
    with ForkServers() as servers:
        for workload in map(standard.get, arguments.workloads):
            written(workload).warm()
            for repeat in range(arguments.repeats):
                print(f"{workload.name}: round {repeat + 1} of {arguments.repeats}", file=sys.stderr)
                for workers in arguments.workers:
                    for name in names[::-1] if repeat % 2 else names:
                        rate = servers.call(
                            LOADERS[name].framework,
                            steady_rate,
                            name,
                            workload,
                            workers,
                            arguments.seconds,
                        )
                        trials.setdefault(f"{workload.name}, {name}", {}).setdefault(workers, []).append(rate)
            save(arguments.out / "scaling.json", {"steps_per_second": trials})
    rows = [[title, *map(statistics.median, rates.values())] for title, rates in trials.items()]
    print(table("Steps per second, by loader processes", ["", *map(str, arguments.workers)], rows))


if __name__ == "__main__":
    main()
