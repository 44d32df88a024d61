"""Presents a loader comparison as tables, ratios and a plot."""

from pathlib import Path
from typing import Any

from harness.loaders import INDEXED, LABELS, LATER, LIMIT, OURS
from harness.output import table

Results = dict[str, dict[str, Any]]  # by workload

# Each ratio divides one of streamtrain's rows by the best of some other rows.
_RATIOS = {
    "first run / plain torch": (OURS, ("torch",)),
    "index kept / plain torch": (INDEXED, ("torch",)),
    "later epochs / plain torch": (LATER, ("torch",)),
    "first run / best peer with our reader": (OURS, ("torch-ours", "grain-ours")),
    "first run / limit": (OURS, (LIMIT,)),
}


def ratios(rows: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Compute each ratio by steps per second and by whole epochs. Above 1, streamtrain is faster."""
    found = {}
    for title, (ours, names) in _RATIOS.items():
        if ours in rows and (others := [rows[name] for name in names if name in rows]):
            own = rows[ours]
            found[title] = {
                "by_rate": own["steps_per_second"] / max(row["steps_per_second"] for row in others),
                "by_whole_epoch": min(row["epoch_seconds"] for row in others) / own["epoch_seconds"],
            }
    return found


def tables(results: Results) -> str:
    def grid(title: str, part: str, labels: dict[str, str], cell: Any) -> str:
        rows = [
            [label, *(cell(own[part][name]) if name in own[part] else None for own in results.values())]
            for name, label in labels.items()
        ]
        return table(title, ["", *results], [row for row in rows if any(row[1:])])

    def rate(row: dict[str, Any]) -> str:
        return f"{row['steps_per_second']:,.0f} ({row['workers']})"

    def epoch(row: dict[str, Any]) -> str:
        return f"{'' if row['complete'] else '~'}{row['epoch_seconds']:.2f}"

    titles = {title: title for title in _RATIOS}
    parts = (
        grid("Steps per second from the first batch on (loaders)", "rows", LABELS, rate),
        grid("Seconds to the first batch", "rows", LABELS, lambda row: row.get("first_batch_seconds")),
        grid("Seconds for the epoch, with opening and start-up (~: extrapolated)", "rows", LABELS, epoch),
        grid("Ratios of steps per second", "ratios", titles, lambda ratio: ratio["by_rate"]),
        grid("The same ratios by whole epochs", "ratios", titles, lambda ratio: ratio["by_whole_epoch"]),
    )
    return "\n".join(parts)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(2, len(results))
    lines = -(-len(results) // columns)
    figure = Figure((6 * columns, 3.2 * lines), layout="constrained")
    for place, (workload, result) in enumerate(results.items(), 1):
        names = [name for name in reversed(LABELS) if name in result["rows"]]
        axes = figure.add_subplot(lines, columns, place, title=workload, xlabel="thousand steps per second")
        bars = axes.barh(
            [LABELS[name] for name in names],
            [result["rows"][name]["steps_per_second"] / 1000 for name in names],
            color=[
                "#1f6fb2" if name.startswith(OURS) else "#444" if name == LIMIT else "#aaa" for name in names
            ],
        )
        axes.bar_label(bars, fmt="{:,.1f}", padding=3)
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
