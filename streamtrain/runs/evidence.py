"""A figure for each problem in a dataset: the values around its step, or the frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from streamtrain.data.columns import Column
from streamtrain.data.dataset import Dataset
from streamtrain.data.episode import open_episode
from streamtrain.data.fields import MOST_COLUMNS, image_layout
from streamtrain.data.health.grouping import Record
from streamtrain.runs.plots import grid, title
from streamtrain.runs.previews import plot_field, show_frame

_STEPS_BEFORE, _STEPS_AFTER, _MOST_STEPS = 60, 140, 2000
_FRAMES = 6
_ONE_COLUMN = ("outlier", "angle wrap", "not finite", "mixed units")  # the others show the whole field
_WITH_FIELDS = ("copy of input", "stalled", "idle start")  # shown as the state beside the commands


class Evidence:
    """Draws the problems of `dataset`, whose usable episodes have these `lengths`."""

    def __init__(
        self, dataset: Dataset, lengths: Mapping[str, int], inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self._dataset, self._spec, self._lengths = dataset, dataset.spec, lengths
        self._state, self._command = (next(filter(self._is_vector, it), None) for it in (inputs, outputs))

    def figure(self, problem: Record) -> Figure | None:
        """None if there is nothing to show, or if it cannot be read."""
        try:
            return self._figure(problem, problem["kind"], problem["episode"], problem["field"])
        except Exception:
            return None

    def _figure(self, problem: Record, kind: str, key: str | None, name: str | None) -> Figure | None:
        first, *_, last = [*self._lengths] * 2 or [str(key)] * 2
        if kind in ("short", "long"):
            return self._length_among_all(str(key))
        if name and image_layout(name, self._spec[name]):
            return (
                self._frames(key or str(first), name, problem["step"] or 0)
                if kind == "frozen camera"
                else None
            )
        if kind == "time gap":
            return self._intervals(str(key), str(name), problem["step"])
        if kind in _WITH_FIELDS:
            state = name if kind == "stalled" else self._state
            panels = [
                (key or first, it) for it in (state, name if kind == "copy of input" else self._command)
            ]
        elif kind in ("mixed units", "column order"):
            panels = [(key or last, name), (last if key == first else first, name)]
        elif kind == "duplicate" and key:
            original = max((it for it in self._lengths if f" {it}" in problem["message"]), key=len)
            panels = [(it, self._command) for it in (key, original)]
        elif key and kind in (*_ONE_COLUMN, "sign flip", "failed"):
            panels = [(key, name or self._command)]
        else:
            return None
        shown = [(str(episode), field) for episode, field in panels if field and self._is_vector(field)]
        figure, (row,) = grid(1, len(shown), width=5.5)
        for axes, (episode, field) in zip(row, shown, strict=True):
            step = problem["step"] if episode == key else None
            self._plot(axes, episode, field, step, problem["column"] if kind in _ONE_COLUMN else None)
        return figure

    def _is_vector(self, name: str) -> bool:
        field = self._spec[name]
        return field.is_numeric and 0 < field.size <= MOST_COLUMNS and not image_layout(name, field)

    def _column(self, key: str, name: str) -> Column:
        return open_episode(self._dataset.loader, key, [name], None)[name]

    def _around(self, key: str, name: str, step: int | None) -> tuple[int, np.ndarray]:
        column, start = self._column(key, name), max(0, (step or 0) - _STEPS_BEFORE)
        return start, column.read(start, min(column.shape[0], step + _STEPS_AFTER if step else _MOST_STEPS))

    def _plot(self, axes: Any, key: str, name: str, step: int | None, column: str | None) -> None:
        start, rows = self._around(key, name, step)
        plot_field(axes, name, self._spec[name], rows, start, column)
        _finish(axes, key, step)

    def _intervals(self, key: str, name: str, step: int) -> Figure:
        figure, ((axes,),) = grid(1, 1, width=5.5)
        start, times = self._around(key, name, step)
        times = times.ravel().astype(np.float64 if times.dtype.kind == "f" else np.int64)
        plot_field(axes, f"interval of {name}", self._spec[name], np.diff(times), start + 1)
        _finish(axes, key, step)
        return figure

    def _frames(self, key: str, name: str, step: int) -> Figure:
        """Frames from just before the step to the end, above the robot's state in the same steps."""
        column, figure = self._column(key, name), Figure(figsize=(11, 4), dpi=90, layout="constrained")
        above, below = figure.subfigures(2, squeeze=False).flat
        steps = np.linspace(max(0, step - column.shape[0] // 8), column.shape[0] - 1, _FRAMES).astype(int)
        for axes, at in zip(above.subplots(1, _FRAMES), steps.tolist(), strict=True):
            show_frame(axes, column.read(at, at + 1)[0], image_layout(name, self._spec[name]))
            title(axes, f"step {at}")
            axes.set_axis_off()
        if moving := self._state or self._command:
            self._plot(below.subplots(), key, moving, None, None)
        return figure

    def _length_among_all(self, key: str) -> Figure:
        figure, ((axes,),) = grid(1, 1, width=5.5)
        axes.hist(list(self._lengths.values()), bins=40)
        axes.set_ylabel("episodes", fontsize=9)
        _finish(axes, key, self._lengths[key], "length in steps")
        return figure


def _finish(axes: Any, key: str, marked: int | None, label: str = "step") -> None:
    if marked:
        axes.axvline(marked, color="crimson", linewidth=5, alpha=0.2)
    axes.set_xlabel(label, fontsize=9)
    title(axes, key)
