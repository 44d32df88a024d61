import numpy as np
import pytest

from streamtrain.errors import StreamtrainError
from streamtrain.formats.filetypes import video
from streamtrain.formats.filetypes.video import VideoColumn, timeline
from streamtrain.storage.files import File
from tests.formats.video_writers import numbers_in, write_depth, write_video
from tests.formats.writers import LFS_POINTER

UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 4, 60)).tolist()
B_FRAMES = {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}
KINDS = {
    "av1": {"codec": "libsvtav1", "side": 64},
    "h264": {},
    "b-frames": B_FRAMES,
    "open groups": B_FRAMES | {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"},
    "hevc": {"codec": "libx265", "g": "12"},
    "mpeg4": {"codec": "mpeg4", "g": "12", "bf": "2"},
    "uneven": {"ticks": UNEVEN},
    "uneven b-frames": B_FRAMES | {"ticks": UNEVEN},
    "late start": B_FRAMES | {"ticks": range(7, 67)},
    "fragmented": B_FRAMES | {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "matroska": B_FRAMES,
}


def column_of(path, length, levels=None):
    return VideoColumn(File.at(path), length, lambda line: range(len(line)), levels)


@pytest.fixture
def decoded(monkeypatch):
    """One entry for each frame that is decoded."""
    calls, advance = [], video._Decoder._advance
    monkeypatch.setattr(video._Decoder, "_advance", lambda *args: calls.append(advance(*args)))
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_any_window_has_its_own_frames(tmp_path, kind):
    path = write_video(tmp_path / ("é 1.mkv" if kind == "matroska" else "é 1.mp4"), range(60), **KINDS[kind])
    column = column_of(path, 60)
    for start in np.random.default_rng(0).permutation(60).tolist():
        stop = min(start + 3, 60)
        assert numbers_in(column.read(start, stop)) == list(range(start, stop))
    frames = column.read()
    assert numbers_in(frames) == list(range(60))
    np.testing.assert_allclose(frames[0, -2, 2], (255, 0, 0), atol=12)
    ticks = np.array(KINDS[kind].get("ticks", range(60)))
    seconds = timeline(column.file).seconds(np.arange(60))
    np.testing.assert_allclose(seconds - seconds[0], (ticks - ticks[0]) / 10, atol=1e-3)


def test_opening_decodes_nothing_and_a_window_decodes_about_its_length(tmp_path, decoded):
    column = column_of(write_video(tmp_path / "a.mp4", range(250), g="10"), 250)
    assert column.shape == (250, 32, 32, 3) and len(column.numbers) == 250 and not decoded
    for start in (205, 17, 120):
        decoded.clear()
        assert numbers_in(column.read(start, start + 16)) == list(range(start, start + 16))
        assert len(decoded) < 16 + 10
    decoded.clear()
    column.read(136, 152)
    assert len(decoded) == 16  # the decoder was already there


def test_frames_may_repeat_and_be_skipped(tmp_path):
    path = write_video(tmp_path / "a.mp4", range(40), g="8")
    wanted = [0, 0, 3, 30, 30, 31, 39, 2]
    assert numbers_in(VideoColumn(File.at(path), 8, lambda line: np.array(wanted)).read()) == wanted


@pytest.mark.parametrize("pix_fmt", ["gray12le", "yuv420p12le"])
def test_grey_levels_are_not_rescaled(tmp_path, pix_fmt):
    path = write_depth(tmp_path / "a.mp4", [0, 100, 4095], pix_fmt)
    frames = column_of(path, 3, np.arange(4096, dtype=np.float32)).read()
    assert frames.shape == (3, 32, 32, 1) and frames.mean((1, 2, 3)).tolist() == [0, 100, 4095]


@pytest.mark.parametrize("muxing", [{}, {"movflags": "faststart"}])
def test_bad_files_are_named(tmp_path, muxing):
    whole = write_video(tmp_path / "whole.mp4", range(40), muxing=muxing).read_bytes()
    contents = {
        "truncated": whole[: len(whole) * 2 // 3],
        "Git LFS pointer": LFS_POINTER,
        "empty": b"",
        "cannot be read as a video": b"ffconcat version 1.0\nfile whole.mp4\n",
    }
    for number, (message, content) in enumerate(contents.items()):
        (tmp_path / f"{number}.mp4").write_bytes(content)
        with pytest.raises(StreamtrainError, match=f"{number}.mp4 .*{message}"):
            column_of(tmp_path / f"{number}.mp4", 40).read()


def test_damage_gives_frames_or_a_named_error(tmp_path):
    whole = np.fromfile(write_video(tmp_path / "whole.mp4", range(20), **B_FRAMES), np.uint8)
    rng = np.random.default_rng(0)
    for number in range(150):
        damaged, path = whole.copy(), tmp_path / f"{number}.mp4"
        damaged[rng.integers(len(whole), size=3)] = rng.integers(256, size=3)
        damaged.tofile(path)
        try:
            column_of(path, len(timeline(File.at(path)))).read()
        except StreamtrainError as error:
            assert path.name in str(error)


def test_metadata_that_is_not_utf8_does_not_hide_the_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", range(5))
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xff\xfevf"))
    assert list(numbers_in(column_of(path, 5).read())) == list(range(5))
