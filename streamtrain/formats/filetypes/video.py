"""Columns of video frames. A read starts at the key frame before its first row, on one thread."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.limits import MAX_PIXELS
from streamtrain.errors import StreamtrainError, require
from streamtrain.storage.files import COLUMN_BYTES, File, exists, known, unreadable
from streamtrain.storage.lru import Lru

_OPENING = {
    # FFmpeg goes by content, and would follow a playlist called `x.mp4` to any other file or host.
    "format_whitelist": "mov,matroska,avi",
    "protocol_whitelist": "file",
    "probesize": "32",
}
# By default FFmpeg decodes some frames on opening, to find details that are not needed here.
_HEADER_ONLY = {"codec_whitelist": "none"}
_PROBED_PACKETS = 32

_decoders = Lru(8)  # each holds its reference frames: a few MiB at 640x480


@dataclass(frozen=True)
class Timeline:
    """The presentation time of each frame of a video, in presentation order."""

    ticks: np.ndarray
    tick_seconds: float
    key_frames: np.ndarray  # frame numbers

    def __len__(self) -> int:
        return len(self.ticks)

    @property
    def interval(self) -> float:
        """The mean time between frames, in seconds."""
        return float(self.ticks[-1] - self.ticks[0]) * self.tick_seconds / max(len(self) - 1, 1)

    def seconds(self, numbers: Any) -> np.ndarray:
        return self.ticks[numbers] * self.tick_seconds

    def first_from(self, seconds: Any) -> np.ndarray:
        """The first frame at or after each time, or `len(self)` if there is none."""
        ticks = np.ceil(np.asarray(seconds, np.float64) / self.tick_seconds)
        return np.searchsorted(self.ticks, np.nan_to_num(ticks).clip(-(2**62), 2**62).astype(np.int64))

    def nearest(self, seconds: Any) -> np.ndarray:
        after = np.minimum(self.first_from(seconds), len(self) - 1)
        before = np.maximum(after - 1, 0)
        return np.where(seconds - self.seconds(before) <= self.seconds(after) - seconds, before, after)


class VideoColumn(Column):
    """`length` RGB frames of a video. Only its header is read until a row is asked for.

    Args:
        choose: returns the frame number of every row, given the video's timeline.
        levels: for a video of measurements, the value of each grey level. Rows are then H x W x 1.
    """

    def __init__(
        self,
        file: File,
        length: int,
        choose: Callable[[Timeline], np.ndarray | range],
        levels: np.ndarray | None = None,
    ) -> None:
        self.file = file
        self.choose = choose
        self.levels = levels
        self.shape = (length, *_frame_size(file), 3 if levels is None else 1)
        self.dtype = np.dtype(np.uint8) if levels is None else levels.dtype

    @cached_property
    def numbers(self) -> np.ndarray | range:
        return self.choose(timeline(self.file))

    def read_into(self, out: np.ndarray, start: int) -> None:
        numbers, line = self.numbers[start : start + len(out)], timeline(self.file)
        with _opened(self.file) as decoder:
            for row, number in zip(out, numbers, strict=True):
                frame = decoder.frame(line, int(number))
                if (frame.height, frame.width) != row.shape[:2]:
                    raise ValueError(f"frame {number} has {frame.width}x{frame.height} pixels")
                if self.levels is None:
                    row[...] = decoder.converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                else:
                    np.take(self.levels, self._grey(frame, len(self.levels)), out=row[..., 0], mode="clip")

    def _grey(self, frame: Any, levels: int) -> np.ndarray:
        """Return a frame's first plane as stored. Converting it to a grey format would stretch its range."""
        bits, plane = frame.format.components[0].bits, frame.planes[0]
        if 2**bits != levels or frame.format.is_rgb:
            raise StreamtrainError(
                f"{self.file.path} should hold {levels} grey levels, but its pixels are {frame.format.name}"
            )
        stored = np.dtype("u1" if bits <= 8 else ">u2" if frame.format.is_big_endian else "<u2")
        return np.ndarray((frame.height, frame.width), stored, plane, 0, (plane.line_size, stored.itemsize))


def timeline(file: File) -> Timeline:
    found = known.get((file, "timeline"))
    if found is None:
        with _opened(file) as decoder:
            found = decoder.timeline()
        known.put((file, "timeline"), found, found.ticks.nbytes + found.key_frames.nbytes + COLUMN_BYTES)
    return found


def video_file(path: str) -> File:
    """The file at `path`, whose extension may be in upper case."""
    stem, extension = os.path.splitext(path)
    upper = stem + extension.upper()
    return File.at(next((name for name in (path, upper) if exists(name, follow_links=False)), path))


def _frame_size(file: File) -> tuple[int, int]:
    size = known.get((file, "frame size"))
    if size is None:
        with _opened(file) as decoder:
            size = known.put((file, "frame size"), decoder.size, COLUMN_BYTES)
    return size


@contextmanager
def _opened(file: File) -> Iterator["_Decoder"]:
    av = require("av", "video", "Reading video")
    key = file, os.getpid(), threading.get_ident()  # a decoder has a position, so nobody may share it
    decoder = None
    try:
        decoder = _decoders.get(key) or _decoders.put(key, _Decoder(av, file))
        yield decoder
    except (av.FFmpegError, ValueError) as error:
        if decoder:
            decoder.forget_position()
        raise unreadable(file.path, "a video", getattr(error, "strerror", error)) from None


class _Decoder:
    """An open video that remembers its position, so that consecutive windows need no seek."""

    def __init__(self, av: Any, file: File) -> None:
        self.file = file
        codec = self._open(av, _OPENING | _HEADER_ONLY)
        if not codec.width:  # MPEG-4 part 2 states the size in a header that only its decoder reads
            self.container.close()
            codec = self._open(av, _OPENING)
        if not 0 < codec.height * codec.width <= MAX_PIXELS:
            raise ValueError(
                f"its header claims {codec.width}x{codec.height} pixels; the limit is {MAX_PIXELS:,}"
            )
        codec.thread_count = 1  # the loader processes are the parallelism
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        self.size = codec.height, codec.width
        self.converter = av.video.reformatter.VideoReformatter()
        self.forget_position()

    def _open(self, av: Any, options: dict[str, str]) -> Any:
        # Before PyAV 19, a title that is not UTF-8 makes the whole file an error.
        lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
        self.container = av.open(self.file.local_path(), container_options=options, **lenient)
        if not self.container.streams.video:
            raise ValueError("it has no video stream")
        self.stream = self.container.streams.video[0]
        if self.stream.codec_context is None or not self.stream.time_base:
            raise ValueError("its codec is unknown")
        return self.stream.codec_context

    def __del__(self) -> None:
        # PyAV's objects refer to each other, and would keep the file open until the next collection.
        if hasattr(self, "container"):
            self.forget_position()
            self.container.close()

    def forget_position(self) -> None:
        self._frames: Iterator[Any] | None = None
        self._number = -1
        self._frame: Any = None

    def timeline(self) -> Timeline:
        self.forget_position()
        ticks, is_key = self._from_index() or self._from_packets()
        if not len(ticks):
            raise ValueError("it has no frames")
        return Timeline(ticks, float(self.stream.time_base), np.flatnonzero(is_key))

    def frame(self, line: Timeline, number: int) -> Any:
        keys_passed = np.searchsorted(line.key_frames, (self._number + 1, number), side="right")
        if self._frames is None or number < self._number or keys_passed[1] > keys_passed[0]:
            self._seek(line, number)
        while self._number < number:
            self._advance(line)
        if self._number != number:
            raise ValueError(f"frame {number} cannot be decoded")
        if self._frame.is_corrupt:
            raise ValueError(f"frame {number} is corrupt")
        return self._frame

    def _seek(self, line: Timeline, number: int) -> None:
        """Seek to frame `number` or before it. With B-frames a seek can land late, so retry further back."""
        back = 0
        while True:
            self.container.seek(int(line.ticks[max(number - back, 0)]), stream=self.stream)
            self._frames = self.container.decode(self.stream)
            self._advance(line)
            if self._number <= number or back >= number:
                return
            back = 2 * back + 1

    def _advance(self, line: Timeline) -> None:
        self._frame = next(self._frames or iter(()), None)
        if self._frame is None or self._frame.pts is None:
            self._number = len(line)
            return
        tick = self._frame.pts
        after = min(int(line.ticks.searchsorted(tick)), len(line) - 1)
        earlier = after > 0 and tick - line.ticks[after - 1] < line.ticks[after] - tick
        self._number = after - int(earlier)

    def _packets(self) -> Iterator[Any]:
        self.container.seek(self.stream.start_time or 0, stream=self.stream)
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def _from_index(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Take frame times and key frames from an MP4's index, to avoid reading hours of video."""
        entries = self.stream.index_entries
        if not 0 < len(entries) == self.stream.frames or "mp4" not in self.container.format.name:
            return None
        rows = ((entry.timestamp, entry.is_keyframe, entry.is_discard) for entry in entries)
        ticks, is_key, is_cut = np.fromiter(rows, np.dtype((np.int64, 3)), len(entries)).T
        last = entries[len(entries) - 1]
        if last.pos + last.size > self.file.size:
            raise ValueError(f"its frames end at byte {last.pos + last.size:,}, past the end of the file")
        first = [(packet.pts, packet.dts) for packet in islice(self._packets(), _PROBED_PACKETS)]
        if is_cut.any() or not first or any(None in times for times in first):
            return None
        # The index holds decoding times. They equal presentation times, apart from a constant delay,
        # if the frames are stored in order or evenly spaced.
        in_order = len({shown - decoded for shown, decoded in first}) == 1
        if not in_order and np.ptp(np.diff(ticks)) > 1:
            return None
        return ticks - ticks[0] + min(shown for shown, _ in first), np.asarray(is_key)

    def _from_packets(self) -> tuple[np.ndarray, np.ndarray]:
        rows = (
            (packet.pts, packet.is_keyframe)
            for packet in self._packets()
            if packet.pts is not None and not packet.is_discard
        )
        ticks, is_key = np.fromiter(rows, np.dtype((np.int64, 2))).T
        order = np.argsort(ticks)
        return ticks[order], is_key[order]
