"""Previews of a dataset, which show faults such as swapped colours, upside-down frames or a dead joint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from streamtrain.data.dataset import Dataset
from streamtrain.data.episode import open_episode
from streamtrain.data.fields import FieldSpec, image_layout
from streamtrain.data.metadata import metadata_in
from streamtrain.errors import printable
from streamtrain.runs.plots import grid, save, title

_EPISODES = 4
_FRAMES = 6
_MOST_CAMERAS = 8
_MOST_STEPS = 5000
_MOST_COLUMNS = 16


def write_previews(dataset: Dataset, keys: Sequence[str], actions: Sequence[str], folder: Path) -> list[Path]:
    """Write frames.png and actions.png, if there are such fields, from episodes spread over `keys`."""
    keys = [keys[index] for index in _spread(len(keys), _EPISODES)]
    cameras = [name for name, field in dataset.spec.items() if image_layout(name, field)][:_MOST_CAMERAS]
    actions = [name for name in actions if name not in cameras]
    written = []
    for file, draw, names in (
        ("frames.png", _contact_sheet, cameras),
        ("actions.png", _action_plots, actions),
    ):
        if keys and names:
            save(draw(dataset, keys, names), folder / file)
            written.append(folder / file)
    return written


def _spread(total: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, total - 1, min(total, most)).round().astype(int)).tolist()


def _contact_sheet(dataset: Dataset, keys: Sequence[str], cameras: Sequence[str]) -> Figure:
    rows = [(key, name) for name in cameras for key in keys[: max(2, _EPISODES * 2 // len(cameras))]]
    figure = Figure(figsize=(2 * _FRAMES, 2 * len(rows)), dpi=90, layout="constrained")
    for strip, (key, name) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
        heading = printable(f"{name}  {key}")
        panels = strip.subplots(1, _FRAMES)
        for axes in panels:
            axes.set_axis_off()
        try:
            column = open_episode(dataset.loader, key, [name], None)[name]
            for axes, step in zip(panels, _spread(column.shape[0], _FRAMES), strict=False):
                show_frame(axes, column.read(step, step + 1)[0], image_layout(name, dataset.spec[name]))
                title(axes, f"step {step}")
        except Exception:  # a camera that training does not need; the list of problems has the cause
            heading += "  (unreadable)"
        strip.suptitle(heading, fontsize=9, parse_math=False)
    return figure


def show_frame(axes: Any, frame: np.ndarray, layout: str | None) -> None:
    if layout == "CHW":
        frame = np.moveaxis(frame, 0, -1)
    if frame.ndim == 3:  # of stacked frames the newest, and of RGB-D the colours
        channels = frame.shape[-1]
        frame = frame[..., 0] if channels < 3 else frame[..., -3:] if channels % 3 == 0 else frame[..., :3]
    if frame.ndim == 3 and frame.dtype != np.uint8:
        low, high = min(0, frame.min()), 1 if frame.max() <= 1 else max(255, frame.max())
        frame = (frame - low) / (high - low)
    axes.imshow(frame, cmap="gray" if frame.dtype == np.uint8 else "viridis", interpolation="nearest")


def plot_field(
    axes: Any,
    name: str,
    field: FieldSpec,
    rows: np.ndarray,
    start: int = 0,
    only: str | None = None,
    legend: bool = True,
) -> None:
    """Plot the columns of a field from step `start` on, or `only` the one of that name."""
    metadata = metadata_in({name: field})
    names, units = metadata.column_names(name, field.size), metadata.column_units(name, field.size)
    places = [names.index(only)] if only in names else list(range(min(field.size, _MOST_COLUMNS)))
    lines = axes.plot(start + np.arange(len(rows)), rows.reshape(len(rows), -1)[:, places], linewidth=1)
    unit = {units[place] for place in places}
    label = name + (f" ({unit.pop()})" if len(unit) == 1 and "" not in unit else "")
    axes.set_ylabel(printable(label), fontsize=9, parse_math=False)
    if legend and field.size > 1:
        labels = [
            names[place] + (f" ({units[place]})" if len(unit) > 1 and units[place] else "")
            for place in places
        ]
        for text in axes.legend(
            lines, labels, fontsize=6, ncols=1 + len(places) // 8, loc="upper right"
        ).texts:
            text.set_parse_math(False)


def _action_plots(dataset: Dataset, keys: Sequence[str], actions: Sequence[str]) -> Figure:
    figure, panels = grid(len(actions), len(keys))
    for place, key in enumerate(keys):
        for axes, (name, column) in zip(
            panels[:, place], open_episode(dataset.loader, key, actions, None).items(), strict=True
        ):
            rows = column.read(0, min(column.shape[0], _MOST_STEPS))
            plot_field(axes, name, dataset.spec[name], rows, legend=place == 0)
            title(axes, key)
    return figure
