"""Videos whose frames show their own number."""

from fractions import Fraction

import av
import numpy as np

QUIET = {"libx265": {"x265-params": "log-level=none:pools=1"}, "libsvtav1": {"preset": "12"}}


def frame_of(number, side=32):
    """Eight bits as black or white stripes, which survive lossy coding, above a red band."""
    frame = np.zeros((side, side, 3), np.uint8)
    frame[: side // 2] = np.repeat([255 * (number >> bit & 1) for bit in range(8)], side // 8)[:, None]
    frame[side // 2 :, :, 0] = 255
    return frame


def numbers_in(frames):
    side = frames.shape[1]
    bits = frames[:, side // 4, side // 16 :: side // 8, 1] > 127
    return (bits << np.arange(8)).sum(1).tolist()


def write_video(path, numbers, fps=10, codec="libx264", ticks=None, side=32, muxing=None, **options):
    frames = (av.VideoFrame.from_ndarray(frame_of(number, side), format="rgb24") for number in numbers)
    return _encode(path, frames, fps, codec, "yuv420p", side, ticks, muxing, {"g": "2"} | options)


def write_depth(path, levels, pix_fmt="gray12le"):
    frames = [av.VideoFrame(32, 32, pix_fmt) for _ in levels]
    for frame, level in zip(frames, levels, strict=True):
        for plane in frame.planes:
            plane.update(np.full(plane.buffer_size // 2, level, "<u2"))
    options = {"x265-params": "lossless=1:log-level=none:pools=1"}
    return _encode(path, frames, 10, "libx265", pix_fmt, 32, None, None, options)


def _encode(path, frames, fps, codec, pix_fmt, side, ticks, muxing, options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=fps, options=QUIET.get(codec, {}) | options)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = side, side, pix_fmt
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = number if ticks is None else ticks[number], Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
