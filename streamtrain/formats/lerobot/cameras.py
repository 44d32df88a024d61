"""LeRobot's cameras: images inside the Parquet file, or videos whose frames must be matched to rows."""

import os
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.health.kinds import VIDEO_MISMATCH
from streamtrain.data.limits import check_size
from streamtrain.errors import DataError, StreamtrainError
from streamtrain.formats.filetypes.images import as_frames
from streamtrain.formats.filetypes.video import Timeline, VideoColumn, timeline, video_file
from streamtrain.formats.lerobot.catalog import Catalog, inside
from streamtrain.formats.lerobot.table import StepTable
from streamtrain.storage.files import COLUMN_BYTES, File, known, read_bytes

_DEPTH_LEVELS = 4096
_DEFAULT_DEPTH = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5}  # metres
_CLOCK_SLACK = 1e-4  # seconds

Span = tuple[float, float | None] | None  # an episode's part of a shared video, in seconds


def images(catalog: Catalog, number: int, table: StepTable, rows: range, name: str) -> Column:
    encoded = table.column(name if name in table.types else f"{name}/bytes", rows.start, rows.stop)
    frames = as_frames(encoded, table.label(name), False)
    if frames is None and f"{name}/path" in table.types and not encoded.read(0, 1)[0]:
        paths = table.numpy(f"{name}/path", rows.start, rows.stop)
        frames = as_frames(_Files(catalog, number, name, paths), table.label(name), False)
    if frames is None:
        raise StreamtrainError(f"{table.label(name)} holds neither PNG nor JPEG images")
    return frames


class _Files(Column):
    """The bytes of images that the writer named but did not embed."""

    def __init__(self, catalog: Catalog, number: int, name: str, paths: np.ndarray) -> None:
        self.root = catalog.root
        self.folder = f"images/{name}/episode_{number:06d}"
        self.source = f"field {name!r}"
        self.paths = paths
        self.shape = paths.shape
        self.dtype = np.dtype(object)

    def read_into(self, out: np.ndarray, start: int) -> None:
        for row, stated in enumerate(self.paths[start : start + len(out)].tolist()):
            # An absolute path is one on the recording machine.
            if os.path.isabs(stated) or "/" not in stated:
                stated = f"{self.folder}/{os.path.basename(stated)}"
            file = File.at(self.root / inside(stated, self.source))
            check_size(file.path, file.size)
            out[row] = read_bytes(file.path)


def video(
    catalog: Catalog, number: int, table: StepTable, rows: range, match: str, name: str, fault: str | None
) -> Column:
    """A camera's frames. With a `fault` they keep their shape, and reading them raises it."""
    file = video_file(catalog.video_path(number, name))
    choose = partial(_frames_of_rows, file, _span(catalog, number, name), table, rows, match, fault)
    return VideoColumn(file, len(rows), choose, _depth_levels(catalog, name))


def surplus_frames(catalog: Catalog, number: int, name: str) -> str | None:
    """A message, if an episode has frames for more time than it has steps for."""
    file, (table, rows) = video_file(catalog.video_path(number, name)), catalog.steps(number)
    line = timeline(file)
    start, own = _own_frames(_span(catalog, number, name), len(rows), line)
    if len(own) <= len(rows) or len(rows) < 2:
        return None
    times = table.numpy("timestamp", rows.start, rows.stop).ravel()
    if (
        line.seconds(own[-1]) - start - times[-1]
        < (times[-1] - times[0]) / (len(rows) - 1) - line.interval / 2
    ):
        return None  # the camera is faster than the steps
    return (
        f"{_mismatch(file, own, rows)}. They are matched by time, which is wrong if earlier steps were lost"
    )


def _span(catalog: Catalog, number: int, name: str) -> Span:
    if not catalog.shares_videos:
        return None
    start, stop = (catalog.place(number, f"videos/{name}/{end}_timestamp") for end in ("from", "to"))
    if start is None:
        path = catalog.video_path(number, name)
        raise StreamtrainError(f"the metadata does not say where in {path} episode {number} starts")
    return start, stop


def _own_frames(span: Span, steps: int, line: Timeline) -> tuple[float, range]:
    """The time at which an episode starts in its video, and its frames."""
    if span is None:
        return 0.0, range(len(line))
    half = line.interval / 2 + _CLOCK_SLACK
    first = int(line.first_from(span[0] - half))
    stop = min(first + steps, len(line)) if span[1] is None else int(line.first_from(span[1] - half))
    return span[0], range(first, max(first, stop))


def _mismatch(file: File, frames: range, rows: range) -> str:
    return f"{file.path} has {len(frames)} frames for the episode's {len(rows)} steps"


def _frames_of_rows(
    file: File, span: Span, table: StepTable, rows: range, match: str, fault: str | None, line: Timeline
) -> np.ndarray | range:
    """Choose each row's frame, always within the episode's span."""
    if fault:
        raise DataError(VIDEO_MISMATCH, fault)
    half = line.interval / 2 + _CLOCK_SLACK
    start, own = _own_frames(span, len(rows), line)
    # Where the counts agree, the n-th frame is the n-th row's even if the recorder's clock drifted.
    if len(own) >= len(rows) if match == "frame" else len(own) == len(rows) and match == "auto":
        return own[: len(rows)]
    mismatch = _mismatch(file, own, rows)
    if match == "frame" or not own or "timestamp" not in table.types:
        raise DataError(VIDEO_MISMATCH, mismatch)
    key = file, span, table.file, rows
    if (numbers := known.get(key)) is not None:
        return numbers
    # In float32, a time an hour into a file is off by more than LeRobot's own tolerance.
    times = table.numpy("timestamp", rows.start, rows.stop).astype(np.float64).reshape(len(rows))
    numbers = line.nearest(start + times).clip(own[0], own[-1])
    errors = np.abs(line.seconds(numbers) - (start + times))
    if not np.all(errors <= half):
        row = int(np.argmin(errors <= half))
        remedy = " To pair them in order, use --format-options match=frame." if len(own) >= len(rows) else ""
        raise DataError(
            VIDEO_MISMATCH, f"{mismatch}, and none at step {row}'s timestamp, {times[row]:.3f} s.{remedy}"
        )
    return known.put(key, numbers, numbers.nbytes + COLUMN_BYTES)


def depth_unit(catalog: Catalog, name: str) -> str:
    """The unit of a camera's values as they are read. A depth video gives metres, whatever was recorded."""
    info = _camera_info(catalog, name)
    if catalog.features[name].get("dtype") == "video":
        return "m" if _is_quantized_depth(info) else ""
    return str(info.get("depth_unit", "")) if info.get("is_depth_map") else ""


def _camera_info(catalog: Catalog, name: str) -> dict[str, Any]:
    feature = catalog.features[name]
    blocks = (block for key in ("video_info", "info") if isinstance(block := feature.get(key), dict))
    return {
        key.removeprefix("video."): value
        for block in blocks
        for key, value in block.items()
        if value is not None
    }


def _is_quantized_depth(info: dict[str, Any]) -> bool:
    # Older writers set the flag on any grey video, which holds no metres.
    return bool(info.get("is_depth_map")) and ("depth_max" in info or "12" in str(info.get("pix_fmt", "12")))


def _depth_levels(catalog: Catalog, name: str) -> np.ndarray | None:
    """The metres that each 12-bit grey level stands for, or None for an ordinary camera."""
    info = _camera_info(catalog, name)
    if not _is_quantized_depth(info):
        return None
    try:
        near, far, shift = (float(info.get(key, default)) for key, default in _DEFAULT_DEPTH.items())
        logarithmic = info.get("use_log", True)
        if not near < far < np.inf or (logarithmic and not near + shift > 0):
            raise ValueError(f"from {near} to {far} m with a shift of {shift}")
    except (TypeError, ValueError) as error:
        raise StreamtrainError(
            f"{catalog.info_path}: the depth scale of {name!r} is unusable ({error})"
        ) from None
    if logarithmic:
        return (np.geomspace(near + shift, far + shift, _DEPTH_LEVELS) - shift).astype(np.float32)
    return np.linspace(near, far, _DEPTH_LEVELS, dtype=np.float32)
