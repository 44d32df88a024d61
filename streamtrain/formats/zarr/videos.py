"""The cameras of a real-robot recording: `videos/<episode>/<camera>.mp4` beside its replay buffer."""

from functools import partial
from pathlib import Path

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.health.kinds import VIDEO_MISMATCH
from streamtrain.errors import DataError
from streamtrain.formats.common.folders import children, in_order, suffix
from streamtrain.formats.filetypes.video import Timeline, VideoColumn, timeline, video_file

_PROBED = 8  # folders of videos, to learn the cameras
_CLOCK_SLACK = 1e-3  # seconds
_STOPPING_SECONDS = 1.0
_MOST_HELD_STEPS = 10  # steps that may repeat a video's last frame, as in Diffusion Policy's reader


def cameras_in(videos: Path) -> dict[str, str]:
    """Each camera's field and file name. `0.mp4` is `camera_0`, as in Diffusion Policy."""
    episodes = [name for name in children(videos)[0] if name.isdecimal()][:_PROBED]
    files = (name for episode in episodes for name in children(videos / episode)[1])
    stems = in_order({name[:-4] for name in files if suffix(name) == ".mp4"})
    numbered = {f"camera_{stem}": f"{stem}.mp4" for stem in stems if stem.isdecimal()}
    return numbered or {stem: f"{stem}.mp4" for stem in stems}


def camera_column(length: int, timestamps: Column | None, path: str) -> Column:
    file = video_file(path)
    return VideoColumn(file, length, partial(_frames_of_steps, file.path, length, timestamps))


def surplus_frames(path: str, timestamps: Column) -> str | None:
    """A message, if a video lasts much longer than the episode. Stopping a camera takes a moment."""
    line, length = timeline(video_file(path)), timestamps.shape[0]
    seconds = float(timestamps.read(length - 1, length).item() - timestamps.read(0, 1).item())
    if len(line) == length or len(line) * line.interval <= 1.1 * seconds + _STOPPING_SECONDS:
        return None
    return f"{path} lasts {len(line) * line.interval:.3g} s, but the episode's {length} steps {seconds:.3g} s"


def _frames_of_steps(path: str, length: int, timestamps: Column | None, line: Timeline) -> np.ndarray | range:
    """Give each step the first frame at or after its time. The cameras run faster than the control loop."""
    if len(line) == length:
        return range(length)
    mismatch = f"{path} has {len(line)} frames for {length} steps"
    times = np.zeros(0) if timestamps is None else timestamps.read().astype(np.float64).ravel()
    if len(times) != length or not np.all(np.diff(times) > 0):
        raise DataError(
            VIDEO_MISMATCH, f"{mismatch}, and there is no increasing `timestamp` field to match them by"
        )
    numbers = line.first_from(times - times[0] + line.seconds(0) - _CLOCK_SLACK)
    if (late := np.count_nonzero(numbers == len(line))) > _MOST_HELD_STEPS:
        raise DataError(VIDEO_MISMATCH, f"{mismatch}, and ends {late} steps before the episode does")
    return np.minimum(numbers, len(line) - 1)
