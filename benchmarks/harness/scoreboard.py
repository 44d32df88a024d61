"""A comparison as tables, ratios and a plot."""

from pathlib import Path
from typing import Any

from harness.contenders import KEPT, LABELS, LATER, LIMIT, OURS
from harness.output import table

Results = dict[str, dict[str, Any]]  # by workload

_FIRST_EPOCH = {"raw": 3, "png": 1.5, "low-dim": 20, "jpeg": 2}
_WITH_OUR_READER = ("torch-ours", "grain-ours")
# Our row, the rows whose best it is set against, and the target: by workload, or for all.
_RATIOS: dict[str, tuple[str, tuple[str, ...], dict[str, float] | float]] = {
    "first run / plain torch": (OURS, ("torch",), _FIRST_EPOCH),
    "index kept / plain torch": (KEPT, ("torch",), _FIRST_EPOCH),
    "later epochs / plain torch": (LATER, ("torch",), {"png": 15, "jpeg": 15}),
    "first run / best peer with our reader": (OURS, _WITH_OUR_READER, 1),
    "first run / limit": (OURS, (LIMIT,), 0.8),
}


def ratios(workload: str, rows: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """Each ratio by both clocks. Above 1, streamtrain is the faster."""
    found = {}
    for title, (ours, others, targets) in _RATIOS.items():
        if ours in rows and (rivals := [rows[name] for name in others if name in rows]):
            own = rows[ours]
            found[title] = {
                "by_rate": own["steps_per_second"] / max(row["steps_per_second"] for row in rivals),
                "by_whole_epoch": min(row["epoch_seconds"] for row in rivals) / own["epoch_seconds"],
                "target": targets.get(workload) if isinstance(targets, dict) else targets,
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

    def against_target(ratio: dict[str, Any]) -> str:
        value, target = ratio["by_rate"], ratio["target"]
        return f"{value:.2f}" + (
            f" ({'meets' if value >= target else 'misses'} {target:g})" if target else ""
        )

    titles = {title: title for title in _RATIOS}
    parts = (
        grid("Steps a second from the first batch on (loaders)", "rows", LABELS, rate),
        grid("Seconds to the first batch", "rows", LABELS, lambda row: row.get("first_batch_seconds")),
        grid("Seconds for the epoch, with opening and start-up (~: extrapolated)", "rows", LABELS, epoch),
        grid("Ratios of steps a second", "ratios", titles, against_target),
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
        axes = figure.add_subplot(lines, columns, place, title=workload, xlabel="thousand steps a second")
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
