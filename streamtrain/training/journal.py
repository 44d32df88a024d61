"""history.csv and usage.csv."""

import numpy as np

from streamtrain.runs.files import Table, flush, read_csv, writing
from streamtrain.runs.folder import RunFolder
from streamtrain.training.monitor import USAGE_COLUMNS
from streamtrain.training.step import Objective, Update


def added(sums: list[float], update: Update) -> list[float]:
    """Running sums with one more update: each term's sum, then its count, the gradient norm, and 1."""
    return (np.append(update.totals, [update.gradient_norm, 1]) + (sums or 0)).tolist()


def means(objective: Objective, sums: list[float]) -> dict[str, float]:
    if not sums:
        return {}
    return {**objective.means(np.reshape(sums[:-2], (2, -1))), "gradient_norm": sums[-2] / sums[-1]}


class Journal:
    """What is the same in every repeat of a run goes in the history; timings go beside it.

    Args:
        rows: how many earlier rows to keep. Later ones belong to updates that will be made again.
    """

    def __init__(self, run: RunFolder, objective: Objective, held_out: bool, rows: int) -> None:
        names = ["loss", *objective.weights]
        columns = ["update", "epoch", "episodes", "steps", *names, "gradient_norm", "learning_rate"]
        earlier = read_csv(run / "history.csv")[:rows]
        columns += [f"val_{name}" for name in names if held_out or (earlier and "val_loss" in earlier[0])]
        self.rows = len(earlier)
        self._history = Table(run / "history.csv", columns, earlier)
        self._usage = Table(run / "usage.csv", USAGE_COLUMNS, read_csv(run / "usage.csv")[:rows])

    def write(self, counters: dict[str, int], values: dict[str, float], usage: dict[str, float]) -> None:
        self._history.append({**counters, **{name: f"{value:.8g}" for name, value in values.items()}})
        self._usage.append(usage)
        self.rows += 1

    def flush(self) -> None:
        with writing(self._history.path):
            flush(self._history.path)
