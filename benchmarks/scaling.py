"""How loading scales with the number of loader processes, beside a plain torch DataLoader with as many.

    python benchmarks/scaling.py [--workloads png jpeg] [--workers 1 2 4 8]

The workloads, consumer and clock are those of throughput.py. Each trial goes round its data until the time
is up, with no cache, and is timed once all of its loaders are under way. The two take turns.
"""

import argparse
import statistics
import sys
from pathlib import Path

from harness import workloads
from harness.contenders import CONTENDERS, OURS, steady_rate
from harness.isolation import Hosts
from harness.output import save, table

from streamtrain.stream.platform import usable_cores


def main() -> None:
    counts = [2**power for power in range(usable_cores().bit_length())]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=workloads.NAMES, default=["raw", "png", "low-dim", "jpeg"])
    add("--workers", nargs="+", type=int, default=counts, help="default: powers of two, up to the cores")
    add("--seconds", type=float, default=1.5, help="that each trial is timed for")
    add("--repeats", type=int, default=3, help="rounds, of which the median is shown")
    add("--quick", action="store_true", help="tiny data, only to see that it works")
    add("--data-dir", type=Path, default=workloads.DEFAULT_FOLDER, help="keeps the standard workloads")
    add("--out", type=Path, default=Path("runs/benchmarks"), help="folder for the JSON")
    arguments = parser.parse_args()
    names = [name for name in (OURS, "torch") if CONTENDERS[name].is_installed]
    standard = workloads.standard(arguments.data_dir, arguments.quick)
    trials: dict[str, dict[int, list[float]]] = {}
    with Hosts() as hosts:
        for workload in map(standard.get, arguments.workloads):
            workload.made().warm()
            for repeat in range(arguments.repeats):
                print(f"{workload.name}: round {repeat + 1} of {arguments.repeats}", file=sys.stderr)
                for workers in arguments.workers:
                    for name in names[::-1] if repeat % 2 else names:
                        rate = hosts.call(
                            CONTENDERS[name].framework,
                            steady_rate,
                            name,
                            workload,
                            workers,
                            arguments.seconds,
                        )
                        trials.setdefault(f"{workload.name}, {name}", {}).setdefault(workers, []).append(rate)
            save(arguments.out / "scaling.json", {"steps_per_second": trials})
    rows = [[title, *map(statistics.median, rates.values())] for title, rates in trials.items()]
    print(table("Steps a second, by loader processes", ["", *map(str, arguments.workers)], rows))


if __name__ == "__main__":
    main()
