"""Finds episodes of LeRobot v3.0 that point at the frames of another episode, as after a faulty merge."""

from collections.abc import Iterator

import numpy as np

from streamtrain.data.metadata import as_rate
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.common.folders import find_files, in_order
from streamtrain.formats.lerobot.catalog import Catalog
from streamtrain.storage.files import is_folder

_SHARED_FRAMES = 1.5  # less than this is rounding
_USUAL_RATE = 30.0
_COMPARED_FIELDS = ("observation.state", "action")


def misplaced(catalog: Catalog, camera: str) -> dict[int, str]:
    """For each episode whose frames are those of another, a message that says so."""
    rate = as_rate(catalog.info.get("fps")) or _USUAL_RATE
    if not _may_overlap(catalog, camera, _SHARED_FRAMES / rate):
        return {}
    videos: dict[str, list[tuple[float, float, int]]] = {}
    for number in catalog.listed:
        start, stop = (catalog.place(number, f"videos/{camera}/{end}_timestamp") for end in ("from", "to"))
        if start is not None:
            stop = start + (catalog.place(number, "length") or 0) / rate if stop is None else stop
            try:
                videos.setdefault(catalog.video_name(number, camera), []).append((start, stop, number))
            except StreamtrainError:  # reported when that episode is read
                continue
    overlaps = {name: list(_overlaps(spans, _SHARED_FRAMES / rate)) for name, spans in videos.items()}
    if not any(overlaps.values()):
        return {}
    unused = _unused(catalog, camera, set(videos))
    places = {name: place for place, name in enumerate(in_order([*videos, *unused]))}
    found = {}
    for name, pairs in overlaps.items():
        nearest = min(unused, key=lambda other: abs(places[other] - places[name]), default=None)
        # Videos are written in the order of their episodes, so the unused one tells which has lost its own.
        earlier_is_wrong = nearest is not None and places[nearest] < places[name]
        for first, second, seconds in pairs:
            if not unused and _share_steps(catalog, first, second, round(seconds * rate)):
                continue
            wrong, right = sorted((first, second), reverse=not earlier_is_wrong)
            lost = f", and no episode refers to {listing(unused, 3)}" if unused else ""
            found[wrong] = (
                f"episodes {wrong} and {right} point at the same frames of {catalog.root / name}{lost}. "
                "Correct meta/episodes, or leave the episode out with --on-error skip."
            )
    return found


def _may_overlap(catalog: Catalog, camera: str, slack: float) -> bool:
    """A quick test, so that opening a healthy dataset of many episodes takes no longer."""
    names = "from_timestamp", "file_index", "chunk_index", "to_timestamp"
    places = np.array([catalog.places(f"videos/{camera}/{name}") for name in names])
    starts, files, chunks, stops = places[:, np.lexsort(places[:3])]
    apart = (np.diff(files) > 0) | (np.diff(chunks) > 0) | (stops[:-1] - starts[1:] <= slack)
    return not apart.all()


def _overlaps(spans: list[tuple[float, float, int]], slack: float) -> Iterator[tuple[int, int, float]]:
    """Pairs of episodes that share frames, with the seconds by which the second starts later."""
    running: list[tuple[float, float, int]] = []
    for start, stop, number in sorted(spans):
        running = [span for span in running if span[1] - start > slack]
        yield from ((other, number, start - begin) for begin, _, other in running[:1] + running[1:][-1:])
        running = [*running[:1], *running[1:][-1:], (start, stop, number)]


def _unused(catalog: Catalog, camera: str, used: set[str]) -> list[str]:
    folder = catalog.root / "videos" / camera
    names = find_files(folder, (".mp4",))[1] if is_folder(folder) else []
    lowered = {name.lower() for name in used}
    return [path for name in names if (path := f"videos/{camera}/{name}").lower() not in lowered]


def _share_steps(catalog: Catalog, first: int, second: int, later: int) -> bool:
    """Whether two episodes were cut from one recording, so that they rightly share frames."""
    try:
        (table, rows), (other_table, other_rows) = catalog.steps(first), catalog.steps(second)
        count = min(len(rows) - later, len(other_rows))
        names = [name for name in _COMPARED_FIELDS if name in table.types and name in other_table.types]
        return count > 0 and all(
            np.array_equal(
                table.numpy(name, rows.start + later, rows.start + later + count),
                other_table.numpy(name, other_rows.start, other_rows.start + count),
            )
            for name in names
        )
    except (StreamtrainError, KeyError):  # one has no data file, so nothing speaks for the frames
        return False
