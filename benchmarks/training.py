"""Measure how fast streamtrain trains, and how its stream copes with longer and more episodes.

    python benchmarks/training.py [--only update fit] [--quick]

Every trial is a fresh process that has already imported its framework. streamtrain and its baseline
alternate and medians are shown, except that a whole `fit` is timed only once. Both get the same TensorFlow
settings, oneDNN included. It needs the `all` extra; torch is optional.
"""

import argparse

from harness import workloads
from harness.isolation import ForkServers
from harness.output import save, table
from harness.training_studies import STUDIES, StudyContext


def main() -> None:
    studies = "\n".join(f"  {name:8} {study.__doc__}" for name, study in STUDIES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"studies:\n{studies}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=list(STUDIES), default=list(STUDIES), help="studies to run")
    add("--repeats", type=int, default=3, help="number of rounds; the median is shown")
    add("--seconds", type=float, default=1.0, help="time measured in each trial")
    add("--epochs", type=int, default=2, help="epochs of each whole fit; more make start-up matter less")
    add("--image-size", type=int, default=64, help="side length to which the network shrinks images")
    workloads.add_flags(parser)
    arguments = parser.parse_args()
    settings = {name: getattr(arguments, name) for name in ("repeats", "seconds", "epochs", "image_size")}
    if arguments.quick:
        settings |= {"repeats": 1, "seconds": 0.05, "epochs": 1}
    results = {}
    with ForkServers() as servers:
        context = StudyContext(servers, workloads.standard(arguments.data_dir, arguments.quick), **settings)
        for name in arguments.only:
            rows = results[name] = STUDIES[name](context)
            header = ["", *next(iter(rows.values()))]
            lines = [[label, *row.values()] for label, row in rows.items()]
            print(table(str(STUDIES[name].__doc__), header, lines), flush=True)
            save(arguments.out / "training.json", {"settings": settings, "studies": results})


if __name__ == "__main__":
    main()
