"""Evaluates a model on recorded episodes: each head's loss and metric, per episode and in total."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.examples import label_key, reach_key, valid_key
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError
from streamtrain.models.twin.policy import TwinPolicy
from streamtrain.planning.texts import Tasks
from streamtrain.runs import plots
from streamtrain.runs.display import Display, Report
from streamtrain.settings.definitions import Settings
from streamtrain.storage.atomic import write_text
from streamtrain.storage.tables import csv_text
from streamtrain.stream.feed import Feed
from streamtrain.training.step import MeasureStep
from streamtrain.verdict.judge import Judgement
from streamtrain.verdict.reference import Candidate


@dataclass(frozen=True)
class Evaluation:
    episodes: dict[str, dict[str, float]]  # by key: steps, loss, and each head's loss and metric
    total: dict[str, float]  # over all steps, so that a long episode counts for more
    sums: np.ndarray  # the sums and counts that give `total`; see `Objective.means`
    traces: list[plots.Trace]
    tasks: dict[str, dict[str, float]] = field(default_factory=dict)  # if there are several; the worst first

    def write(self, folder: Path, split: str, judgement: Judgement) -> None:
        """Write evaluation.csv, whose last row is the total, tasks.csv, verdict.json and predictions.png.

        The plot shows the deployed policy's commands. Only if it was not replayed, it shows the model's.
        """
        rows = [
            {"episode": key, "split": split, **_cells(results)}
            for key, results in [*self.episodes.items(), ("total", self.total)]
        ]
        write_text(folder / "evaluation.csv", csv_text(list(rows[-1]), rows))
        if by_task := [{"task": task, **_cells(results)} for task, results in self.tasks.items()]:
            write_text(folder / "tasks.csv", csv_text(["task", "episodes", *self.total], by_task))
        judgement.verdict.write(folder)
        plots.save(plots.predictions_figure(judgement.traces or self.traces), folder / "predictions.png")


def _cells(results: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.7g}" for name, value in results.items()}


def evaluate(
    measure: MeasureStep, feed: Feed, report: Report, trace: bool = False, tasks: Tasks | None = None
) -> Evaluation | None:
    """Evaluate one pass over an unshuffled feed, or return None if all of its episodes were skipped."""
    totals: dict[str, Any] = defaultdict(float)
    steps: dict[str, int] = defaultdict(int)
    segments: dict[str, dict[str, list[np.ndarray]]] = {}
    for index, batch in feed.batches(0, count := feed.sampler.batches_per_epoch):
        report(index + 1, count)
        if batch is None:
            continue
        (sums, predictions), mask = measure(batch), batch.loss_mask
        for row, (key, size) in enumerate(zip(batch.episode_keys, mask.sum(axis=1).tolist(), strict=True)):
            room = plots.PLOTTED_STEPS - steps[key]
            totals[key] += sums[row]
            steps[key] += size
            if trace and room > 0 and key in islice(totals, plots.PLOTTED_EPISODES):
                shown = np.flatnonzero(mask[row])[:room]
                for name, predicted in predictions.items():
                    labels = batch[label_key(name)][row, shown]
                    if reach_key(name) in batch:  # plot only the first step of a chunk
                        labels = labels[:, 0]
                    pair = np.stack([np.asarray(predicted)[row, shown], labels])
                    pair = pair.reshape(2, len(shown), math.prod(labels.shape[1:]))
                    pair = pair[:, :, : plots.PLOTTED_COLUMNS].astype(np.float64)
                    pair[1, ~batch[valid_key(name)][row, shown]] = np.nan
                    segments.setdefault(name, {}).setdefault(key, []).append(pair)
    if not totals:
        return None
    means, whole = measure.objective.means, np.sum(list(totals.values()), axis=0)
    groups: dict[str, list[str]] = {}
    for key in totals if tasks else ():
        groups.setdefault((tasks or {}).get(key, ""), []).append(key)
    by_task = {
        task: {
            "episodes": len(keys),
            "steps": sum(steps[it] for it in keys),
            **means(np.sum([totals[it] for it in keys], axis=0)),
        }
        for task, keys in groups.items()
        if len(groups) > 1
    }
    return Evaluation(
        {key: {"steps": steps[key], **means(totals[key])} for key in totals},
        {"steps": sum(steps.values()), **means(whole)},
        whole,
        [trace for name, episodes in segments.items() for trace in _traces(name, episodes)],
        dict(sorted(by_task.items(), key=lambda pair: -pair[1].get("loss", -math.inf))),
    )


def evaluate_fully(measure: MeasureStep, feed: Feed, display: Display, tasks: Tasks) -> Evaluation:
    with display.reporting("evaluating batch") as report:
        evaluation = evaluate(measure, feed, report, True, tasks)
    if evaluation is None:
        raise StreamtrainError("there is no usable episode to evaluate")
    return evaluation


def _traces(output: str, segments: dict[str, list[np.ndarray]]) -> list[plots.Trace]:
    episodes = {key: np.concatenate(parts, axis=1) for key, parts in segments.items()}
    size = next(iter(episodes.values())).shape[2]
    return plots.traces_of(Metadata().column_names(output, size), [""] * size, episodes)


def candidate_of(policy: TwinPolicy, settings: Settings, update: int, checkpoint: str = "final") -> Candidate:
    return Candidate(policy, policy._twin._remembers, settings, update, checkpoint)
