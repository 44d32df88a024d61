"""Plots of a run. They are drawn without pyplot, so that no window opens and no global state changes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from streamtrain.storage.atomic import atomic_file

# By episode, then by output: predictions and labels as [T, columns], NaN where there is no label.
Traces = dict[str, dict[str, tuple[np.ndarray, np.ndarray]]]

_MOST_COLUMNS = 8


def grid(rows: int, columns: int) -> tuple[Figure, Any]:
    """A figure and its grid of axes. The margins are fixed, since fitting them takes as long as drawing."""
    figure = Figure(figsize=(4.4 * columns, 2.7 * rows), dpi=90)
    margins = {
        "left": 0.17 / columns,
        "right": 1 - 0.03 / columns,
        "bottom": 0.17 / rows,
        "top": 1 - 0.12 / rows,
    }
    spaces = {"wspace": 0.25, "hspace": 0.42}
    return figure, figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins | spaces)


def save(figure: Figure, path: Path) -> None:
    with atomic_file(path) as temporary:
        figure.savefig(temporary)


def title(axes: Any, text: str) -> None:
    axes.set_title(text if len(text) < 50 else f"...{text[-46:]}", fontsize=9, parse_math=False, y=1)
    axes.tick_params(labelsize=8)
    axes.locator_params(nbins=4)


def predictions_figure(traces: Traces) -> Figure:
    outputs = list(next(iter(traces.values())))
    figure, panels = grid(len(outputs), len(traces))
    for column, (key, episode) in enumerate(traces.items()):
        for row, name in enumerate(outputs):
            axes, (predicted, labels) = panels[row, column], episode[name]
            for index in range(min(labels.shape[1], _MOST_COLUMNS)):
                axes.plot(labels[:, index], color=f"C{index}", linewidth=3, alpha=0.3)
                axes.plot(predicted[:, index], color=f"C{index}", linewidth=1)
            title(axes, key if row == 0 else "")
            axes.set_ylabel(name if column == 0 else "", fontsize=9, parse_math=False)
        panels[-1, column].set_xlabel("step (thin: prediction, thick: label)", fontsize=8)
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
