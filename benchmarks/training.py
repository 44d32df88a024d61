"""How fast streamtrain trains, and how its stream copes with longer and more episodes.

    python benchmarks/training.py [--only update fit] [--quick]

Every trial is a fresh process that has already imported its framework. Rivals take turns and medians are
shown, except that a run of `fit` is made only once. Rival and streamtrain get the same TensorFlow
settings, oneDNN included. It needs Pillow and streamtrain[all]; torch is optional.
"""

import argparse
from pathlib import Path

from harness import workloads
from harness.isolation import Hosts
from harness.output import save, table
from harness.studies import STUDIES, Bench


def main() -> None:
    studies = "\n".join(f"  {name:8} {study.__doc__}" for name, study in STUDIES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"studies:\n{studies}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    add("--out", type=Path, default=Path("runs/benchmarks"), help="folder for the JSON")
    add("--data-dir", type=Path, default=workloads.DEFAULT_FOLDER, help="keeps the standard workloads")
    add("--repeats", type=int, default=3, help="rounds, of which the median is shown")
    add("--seconds", type=float, default=1.0, help="timed in each trial")
    add("--epochs", type=int, default=2, help="of each whole fit; start-up weighs less with more")
    add("--image-size", type=int, default=64, help="the side to which the network shrinks frames")
    add("--quick", action="store_true", help="tiny data and one round, only to see that it works")
    arguments = parser.parse_args()
    settings = {name: getattr(arguments, name) for name in ("repeats", "seconds", "epochs", "image_size")}
    if arguments.quick:
        settings |= {"repeats": 1, "seconds": 0.05, "epochs": 1}
    results = {}
    with Hosts() as hosts:
        bench = Bench(hosts, workloads.standard(arguments.data_dir, arguments.quick), **settings)
        for name in arguments.only:
            rows = results[name] = STUDIES[name](bench)
            header = ["", *next(iter(rows.values()))]
            lines = [[label, *row.values()] for label, row in rows.items()]
            print(table(str(STUDIES[name].__doc__), header, lines), flush=True)
            save(arguments.out / "training.json", {"settings": settings, "studies": results})


if __name__ == "__main__":
    main()
