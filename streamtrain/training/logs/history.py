"""history.csv, usage.csv and rollouts.csv, and the same numbers for TensorBoard."""

from typing import Any

import numpy as np

from streamtrain.runs.folder import RunFolder
from streamtrain.storage.atomic import write_text
from streamtrain.storage.tables import Table, csv_text, read_csv
from streamtrain.training.job import TrainingJob
from streamtrain.training.logs.monitor import USAGE_COLUMNS
from streamtrain.training.logs.tensorboard import TensorBoardWriter
from streamtrain.training.objective import Objective
from streamtrain.training.step import Update

_RESULTS = ("success_rate", "mean_return", "mean_length")


def added(sums: list[float], update: Update) -> list[float]:
    """Add an update to the running sums: each term's sum, then its count, the gradient norm, and 1."""
    return (np.append(update.totals, [update.gradient_norm, 1]) + (sums or 0)).tolist()


def means(objective: Objective, sums: list[float]) -> dict[str, float]:
    if not sums:
        return {}
    return {**objective.means(np.reshape(sums[:-2], (2, -1))), "gradient_norm": sums[-2] / sums[-1]}


class History:
    """Writes the tables of a run. history.csv holds only what is reproducible; timings go in usage.csv.

    Args:
        rows: how many earlier rows to keep. Later ones belong to updates that will be made again.
    """

    def __init__(self, run: RunFolder, job: TrainingJob, rows: int) -> None:
        names, validation, tried_at = job.objective.reported, job.validates, job.progress.tried_at
        columns = ["update", "epoch", "episodes", "steps", *job.columns, *names]
        columns += ["gradient_norm", "learning_rate"]
        earlier = read_csv(run / "history.csv")[:rows]
        columns += [f"val_{name}" for name in names if validation or (earlier and "val_loss" in earlier[0])]
        self.rows = len(earlier)
        self._history = Table(run / "history.csv", columns, earlier)
        usage = read_csv(run / "usage.csv")[:rows]
        self._usage = Table(run / "usage.csv", USAGE_COLUMNS, usage)
        self._rollouts_file = run / "rollouts.csv"
        self._rollouts: list[dict[str, Any]] = [
            row for row in read_csv(self._rollouts_file) if int(row["update"]) <= tried_at
        ]
        self.tensorboard = TensorBoardWriter(run / "tensorboard")
        for group, table in (("train", earlier), ("usage", usage)):
            for row in table:
                self.tensorboard.write(group, row)
        if self._rollouts_file.exists():
            self.write_rollouts([], replay=True)

    def write(self, counters: dict[str, int], values: dict[str, float], usage: dict[str, float]) -> None:
        self._history.append({**counters, **{name: f"{value:.8g}" for name, value in values.items()}})
        self._usage.append(usage)
        self.tensorboard.write("train", {**counters, **values})
        self.tensorboard.write("usage", usage)
        self.rows += 1

    def write_rollouts(self, rows: list[dict[str, Any]], replay: bool = False) -> None:
        """Rewrite rollouts.csv with the new rows, since an environment may add a measure of success later."""
        self._rollouts += rows
        columns = dict.fromkeys(name for row in self._rollouts for name in row) or ["update"]
        write_text(self._rollouts_file, csv_text(list(columns), self._rollouts))
        for row in self._rollouts if replay else rows:
            self.tensorboard.write(f"rollouts/{row['env']}", row)

    def latest_rollouts(self) -> dict[str, float]:
        """For callbacks: the first environment's results, and if there are several, each one's by name."""
        rows, logs = list({row["env"]: row for row in self._rollouts}.values()), dict[str, float]()
        named = [(f"/{row['env']}", row) for row in rows if len(rows) > 1]
        for suffix, row in [*(("", row) for row in rows[:1]), *named]:
            logs |= {f"rollout_{it}{suffix}": float(row[it]) for it in _RESULTS if row[it] not in (None, "")}
        return logs

    def flush(self) -> None:
        self._history.flush()
