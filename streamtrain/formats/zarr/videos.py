"""The cameras of a real-robot recording: `videos/<episode>/<camera>.mp4` beside its replay buffer."""

from functools import partial
from pathlib import Path

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.folders import in_order, suffix, walk
from streamtrain.formats.filetypes.video import Timeline, VideoColumn, video_file

_PROBED = 8  # folders of videos, to learn the cameras
_CLOCK_SLACK = 1e-3  # seconds
_MOST_HELD_STEPS = 10  # steps that may repeat a video's last frame, as in Diffusion Policy's reader


def cameras_in(videos: Path) -> dict[str, str]:
    """Each camera's field and file name. `0.mp4` is `camera_0`, as in Diffusion Policy."""
    episodes = [name for name in next(walk(videos))[1] if name.isdecimal()][:_PROBED]
    files = (name for episode in episodes for name in next(walk(videos / episode))[2])
    stems = in_order({name[:-4] for name in files if suffix(name) == ".mp4"})
    numbered = {f"camera_{stem}": f"{stem}.mp4" for stem in stems if stem.isdecimal()}
    return numbered or {stem: f"{stem}.mp4" for stem in stems}


def camera_column(length: int, timestamps: Column | None, path: str) -> Column:
    file = video_file(path)
    return VideoColumn(file, length, partial(_frames_of_steps, file.path, length, timestamps))


def _frames_of_steps(path: str, length: int, timestamps: Column | None, line: Timeline) -> np.ndarray | range:
    """Give each step the first frame at or after its time. The cameras run faster than the control loop."""
    if len(line) == length:
        return range(length)
    mismatch = f"{path} has {len(line)} frames for {length} steps"
    times = np.zeros(0) if timestamps is None else timestamps.read().astype(np.float64).ravel()
    if len(times) != length or not np.all(np.diff(times) > 0):
        raise StreamtrainError(f"{mismatch}, and there is no increasing `timestamp` field to match them by")
    numbers = line.first_from(times - times[0] + line.seconds(0) - _CLOCK_SLACK)
    if (late := np.count_nonzero(numbers == len(line))) > _MOST_HELD_STEPS:
        raise StreamtrainError(f"{mismatch}, and ends {late} steps before the episode does")
    return np.minimum(numbers, len(line) - 1)
