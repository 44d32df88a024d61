"""Records an episode as H.264 video, which every browser plays."""

import io
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError, require
from streamtrain.storage.atomic import atomic_file
from streamtrain.storage.faults import retried


def require_codec() -> Any:
    return require("av", "video", "recording videos")


class VideoWriter:
    """Encodes frames as they are added, and writes the file at `close`."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path = path
        self._data = io.BytesIO()
        self._container = require_codec().open(self._data, "w", format="mp4")
        self._stream = self._container.add_stream("h264", Fraction(rate).limit_denominator(100))
        self._codec = self._stream.codec_context
        self._codec.pix_fmt = "yuv420p"
        self._codec.thread_count = 1
        self._has_frames = False

    def add(self, frame: Any) -> None:
        if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.dtype != np.uint8:
            raise StreamtrainError("cannot record a video: the environment's render() returns no uint8 image")
        even = np.pad(frame[..., :3], [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if not self._has_frames:
            self._codec.height, self._codec.width = even.shape[:2]
            self._has_frames = True
        self._container.mux(self._stream.encode(require_codec().VideoFrame.from_ndarray(even, "rgb24")))

    def close(self) -> None:
        if self._has_frames:
            self._container.mux(self._stream.encode())
            self._container.close()
            self._write()

    @retried
    def _write(self) -> None:
        with atomic_file(self._path) as temporary:
            temporary.write_bytes(self._data.getbuffer())


def combine_videos(parts: Sequence[Path], path: Path) -> Path:
    """Replace videos with one that shows them in turn."""
    writer = None
    for part in parts:
        with require_codec().open(str(part)) as video:
            writer = writer or VideoWriter(path, float(video.streams.video[0].average_rate))
            for frame in video.decode(video=0):
                writer.add(frame.to_ndarray(format="rgb24"))
    assert writer is not None
    writer.close()
    for part in parts:
        part.unlink()
    return path
