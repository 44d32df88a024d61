import numpy as np
import pyarrow.parquet as pq
import pytest

from streamtrain import EpisodeStream, open_dataset
from streamtrain.errors import StreamtrainWarning
from tests.episodes import problems_of
from tests.formats.lerobot_writers import CAMERA, edit_table, write_lerobot
from tests.formats.video_writers import write_video
from tests.formats.zarr_writers import write_buffer


def mismatches(path, **options):
    found = problems_of(open_dataset(path, **options), "video mismatch")
    return {it["episode"]: it["unusable"] for it in found}, " ".join(it["message"] for it in found)


def edit_videos(root, **columns):
    """Set columns of the episodes' metadata, which has two episodes in each file."""
    for number, path in enumerate(sorted(root.glob("meta/episodes/*/*.parquet"))):
        edit_table(path, **{f"videos/{CAMERA}/{n}": it[2 * number :][:2] for n, it in columns.items()})


@pytest.mark.parametrize(("file", "wrong"), [(1, "012"), (0, "345")])
def test_episodes_that_point_at_the_frames_of_others(tmp_path, file, wrong):
    write_lerobot(tmp_path, "v3.0", "video", lengths=(4,) * 6)
    assert not mismatches(tmp_path)[0]
    edit_videos(tmp_path, file_index=[file] * 6)
    found, text = mismatches(tmp_path)
    assert found == dict.fromkeys(wrong, True)
    assert f"episodes {wrong[0]} and {3 * file} point" in text
    assert f"no episode refers to videos/{CAMERA}/chunk-000/file-00{1 - file}.mp4" in text
    stream = EpisodeStream(open_dataset(tmp_path), 1, workers=0, on_error="skip")
    with pytest.warns(StreamtrainWarning, match="skipping"), stream:
        list(stream)
    assert set(stream.skipped) == set(wrong)


def test_episodes_may_share_frames_only_if_they_share_steps(tmp_path):
    write_lerobot(tmp_path, "v3.0", "video", lengths=(6, 3))
    edit_videos(tmp_path, from_timestamp=[0.0, 0.2], to_timestamp=[0.6, 0.5])
    assert mismatches(tmp_path)[0] == {"1": True}
    table = pq.read_table(path := tmp_path / "data/chunk-000/file-000.parquet")
    edit_table(path, **{it: table[it].take([*range(6), 2, 3, 4]) for it in ("action", "observation.state")})
    assert not mismatches(tmp_path)[0]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("frames", "fps", "found"),
    [(7, 10, {"0": True}), (12, 10, {"0": False}), (9, 10, {"0": False}), (8, 10, {}), (24, 30, {})],
)
def test_more_or_fewer_frames_than_rows(tmp_path, version, frames, fps, found):
    write_lerobot(tmp_path, version, "video", lengths=(8,))
    write_video(next(tmp_path.rglob("*.mp4")), range(frames), fps=fps)
    edit_videos(tmp_path, to_timestamp=[frames / fps])
    assert mismatches(tmp_path)[0] == found
    assert frames < 8 or not mismatches(tmp_path, match="timestamp")[0]


def test_videos_beside_a_zarr_store(tmp_path):
    write_buffer(tmp_path / "replay_buffer.zarr", ends=[20, 40, 60], timestamp=1.7e9 + np.arange(60) / 10)
    for number, frames in enumerate([62, 120, 15]):
        write_video(tmp_path / f"videos/{number}/0.mp4", range(frames), fps=30)
    assert mismatches(tmp_path)[0] == {"1": False, "2": True}
