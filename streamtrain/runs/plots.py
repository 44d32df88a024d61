"""Plots of a run. They are drawn without pyplot, so that no window opens and no global state changes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from streamtrain.errors import printable
from streamtrain.storage.atomic import atomic_file
from streamtrain.storage.faults import retried

PLOTTED_EPISODES = 3
PLOTTED_COLUMNS = 64
PLOTTED_STEPS = 2000  # from the start of an episode


@dataclass(frozen=True)
class Trace:
    """One column of an output. Each episode has `[2, T]` predictions and labels, with NaN for no label."""

    name: str
    unit: str
    episodes: dict[str, np.ndarray]


def traces_of(names: Sequence[str], units: Sequence[str], episodes: Mapping[str, np.ndarray]) -> list[Trace]:
    """A trace for each column, from the `[2, T, columns]` predictions and labels of each episode."""
    shown = list(episodes.items())[:PLOTTED_EPISODES]
    return [
        Trace(name, unit, {key: pair[:, :, column] for key, pair in shown})
        for column, (name, unit) in enumerate(zip(names, units, strict=True))
    ]


def grid(rows: int, columns: int, width: float = 4.4, height: float = 2.7) -> tuple[Figure, Any]:
    """A figure and its grid of axes. The margins are fixed, since fitting them takes as long as drawing."""
    figure = Figure(figsize=(width * columns, height * rows), dpi=90)
    margins = {
        "left": 0.75 / width / columns,
        "right": 1 - 0.03 / columns,
        "bottom": 0.46 / height / rows,
        "top": 1 - 0.32 / height / rows,
    }
    spaces = {"wspace": 1.1 / width, "hspace": 1.13 / height}
    return figure, figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins | spaces)


@retried
def save(figure: Figure, path: Path) -> None:
    with atomic_file(path) as temporary:
        figure.savefig(temporary)


def title(axes: Any, text: str) -> None:
    text = printable(text)
    axes.set_title(text if len(text) < 50 else f"...{text[-46:]}", fontsize=9, parse_math=False, y=1)
    axes.tick_params(labelsize=8)
    axes.locator_params(nbins=4)


def predictions_figure(traces: Sequence[Trace]) -> Figure:
    """One panel for each column, in which the episodes follow each other."""
    traces = traces[:PLOTTED_COLUMNS]
    columns = min(2, len(traces))
    figure, panels = grid(-(-len(traces) // columns), columns, 13.2 / columns, 2.1)
    for axes, trace in zip(panels.flat, traces, strict=False):
        starts = np.cumsum([0, *(pair.shape[1] for pair in trace.episodes.values())])
        gap = np.full((2, 1), np.nan)  # no line joins two episodes
        predicted, labels = np.concatenate([part for it in trace.episodes.values() for part in (it, gap)], 1)
        steps = np.insert(np.arange(starts[-1]), starts[1:], starts[1:])
        axes.plot(steps, labels, color="0.7", linewidth=3, label="demo")
        axes.plot(steps, predicted, color="C0", linewidth=1, label="policy")
        title(axes, printable(trace.name))
        axes.set_xlim(0, starts[-1])
        axes.set_ylabel(printable(trace.unit), fontsize=8, parse_math=False)
        keys = (printable(key if len(key) <= 20 else f"...{key[-17:]}") for key in trace.episodes)
        axes.set_xticks(starts[:-1], list(keys), ha="left", parse_math=False)
        axes.grid(axis="x", color="0.4", linestyle=":")
    panels[0, 0].legend(fontsize=8, loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, frameon=False)
    for axes in panels.flat[len(traces) :]:
        axes.remove()
    return figure


def curves_figure(rows: Sequence[Mapping[str, str]], names: Sequence[str]) -> Figure:
    """One panel per column of a table, against `update`, with its `val_` column if there is one."""
    columns = min(3, len(names))
    figure, panels = grid(-(-len(names) // columns), columns)
    for axes, name in zip(panels.flat, names, strict=False):
        for label, points in _series(rows, name):
            axes.plot(
                *points,
                label=label,
                color="C1" if label == "validation" else "C0",
                marker="." if len(points[0]) < 20 else "",
            )
        title(axes, name)
        axes.set_xlabel("update", fontsize=8)
        if any(line.get_label() == "validation" for line in axes.lines):
            axes.legend(fontsize=8)
    for axes in panels.flat[len(names) :]:
        axes.remove()
    return figure


def rollouts_figure(rows: Sequence[Mapping[str, str]]) -> Figure:
    """Success with its interval, return and length against `update`, with a line for each environment."""
    names = [
        name for name in ("success_rate", "mean_return", "mean_length") if any(row[name] for row in rows)
    ]
    figure, panels = grid(1, len(names))
    for number, env in enumerate(dict.fromkeys(row["env"] for row in rows)):
        own = [row for row in rows if row["env"] == env]
        for axes, name in zip(panels.flat, names, strict=True):
            for _, points in _series(own, name):
                axes.plot(*points, f"C{number}.-", label=env.replace("$", r"\$").lstrip("_"))
            title(axes, name)
            axes.set_xlabel("update", fontsize=8)
        for (_, low), (_, high) in zip(
            _series(own, "success_low"), _series(own, "success_high"), strict=True
        ):
            panels[0, 0].fill_between(*low, high[1], color=f"C{number}", alpha=0.15)
    panels[0, -1].legend(fontsize=8)
    return figure


def _series(rows: Sequence[Mapping[str, str]], name: str) -> Iterator[tuple[str, np.ndarray]]:
    for label, column in (("training", name), ("validation", f"val_{name}")):
        points = [(float(row["update"]), float(row[column])) for row in rows if row.get(column)]
        if points:
            yield label, np.array(points).T
