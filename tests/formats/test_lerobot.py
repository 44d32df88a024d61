import json
import pickle
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from streamtrain.errors import StreamtrainError, StreamtrainWarning
from streamtrain.formats import open_dataset
from streamtrain.formats.common import spill
from streamtrain.formats.lerobot import table
from tests.episodes import defaults_of
from tests.formats.lerobot_writers import (
    CAMERA,
    TASKS,
    edit_info,
    edit_table,
    write_lerobot,
    write_table,
)
from tests.formats.reading import read_every_field
from tests.formats.video_writers import frame_of, numbers_in, write_depth, write_video
from tests.formats.writers import LFS_POINTER, encoded

STEPS = [[0, 1, 2, 3, 4], [5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15, 16, 17]]
FIRST_DATA = "data/chunk-000/episode_000000.parquet"
FIRST_VIDEO = f"videos/chunk-000/{CAMERA}/episode_000000.mp4"
both_layouts = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def steps_of(dataset):
    return [episode["action"][:, 0].tolist() for episode in dataset]


def frames_of(dataset):
    return [numbers_in(episode[CAMERA]) for episode in dataset]


@pytest.mark.parametrize("name", ["v20_pusht_image", "v21_pusht_image", "v21_pusht_video", "v30_pusht_image",
                                  "v30_pusht_video"])  # fmt: skip
def test_sample(samples, name):
    dataset = open_dataset(samples / f"lerobot_{name}")
    defaults = defaults_of(dataset)
    assert (defaults.inputs, defaults.outputs) == (("observation.state", "observation.image"), ("action",))
    assert open_dataset(dataset.loader.path, instructions=True)[0]["task"][0] == "push the T"


@pytest.mark.parametrize("camera", ["image", "video"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_every_version(tmp_path, version, camera):
    root = write_lerobot(tmp_path / "mes données" / "push", version, camera)
    (root / "data/chunk-000/._episode_000009.parquet").write_bytes(b"stray")
    dataset = pickle.loads(pickle.dumps(open_dataset(tmp_path, instructions="true")))
    assert dataset.episode_keys == ["0", "1", "2", "3"]
    assert steps_of(dataset) == frames_of(dataset) == STEPS
    assert [set(episode["task"]) for episode in dataset] == [{task} for task in TASKS] * 2
    assert numbers_in(dataset.loader.load("2").entries[CAMERA].read(1, 3)) == [9, 10]
    defaults = defaults_of(dataset)
    assert (defaults.inputs, defaults.outputs) == (("observation.state", CAMERA), ("action",))


def test_a_data_file_opens_its_own_episodes_and_any_other_part_opens_all(tmp_path):
    write_lerobot(tmp_path, "v3.0")
    assert open_dataset(tmp_path / "data/chunk-000/file-001.parquet").episode_keys == ["2", "3"]
    for part in ("meta/info.json", "meta/tasks.parquet", "data"):
        assert len(open_dataset(tmp_path / part)) == 4


def test_several_datasets_and_their_splits(tmp_path):
    write_lerobot(tmp_path / "a10", lengths=(2, 2))
    edit_info(write_lerobot(tmp_path / "a2", "v3.0"), splits={"train": "0:3", "val": "75%:"})
    dataset = open_dataset(tmp_path)
    assert dataset.episode_keys == ["a2/0", "a2/1", "a2/2", "a2/3", "a10/0", "a10/1"]
    assert dataset.loader.list_splits() == {
        "train": ["a2/0", "a2/1", "a2/2", "a10/0", "a10/1"],
        "val": ["a2/3"],
    }
    edit_info(tmp_path / "a2", splits={"train": "0:1"})
    assert len(open_dataset(tmp_path / "a2").splits["train"]) == 4
    (tmp_path / "a10/meta/info.json").write_text("{")
    with pytest.raises(StreamtrainError, match=r"info\.json is truncated"):
        open_dataset(tmp_path)["a10"]


@both_layouts
def test_a_partial_download_warns_once(tmp_path, version):
    edit_info(write_lerobot(tmp_path, version), splits={"train": "0:3", "val": "3:4"})
    for path in [
        *tmp_path.glob("data/*/episode_00000[01].parquet"),
        *tmp_path.glob("data/*/file-000.parquet"),
    ]:
        path.unlink()
    with pytest.warns(StreamtrainWarning, match="2 episode") as caught:
        dataset = open_dataset(tmp_path)
        assert dataset.splits["train"].episode_keys == ["2"]
    assert len(caught) == 1 and steps_of(dataset) == STEPS[2:]
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(StreamtrainError, match=r"4 episode.*no data file"):
        open_dataset(tmp_path)


@both_layouts
def test_a_missing_video_matters_only_if_asked_for(tmp_path, version):
    shutil.rmtree(write_lerobot(tmp_path, version, "video") / "videos")
    assert steps_of(open_dataset(tmp_path, ["action"])) == STEPS
    with pytest.raises(StreamtrainError, match=r"000\.mp4 is missing"):
        open_dataset(tmp_path, [CAMERA])


@both_layouts
def test_without_the_list_of_episodes_and_in_upper_case(tmp_path, version):
    write_lerobot(tmp_path, version, "video")
    for path in [*tmp_path.glob("data/**/*.parquet"), *tmp_path.glob("**/*.mp4")]:
        path.rename(path.with_suffix(path.suffix.upper()))
    assert frames_of(open_dataset(tmp_path)) == STEPS
    shutil.rmtree(tmp_path / "meta/episodes", ignore_errors=True)
    (tmp_path / "meta/episodes.jsonl").unlink(missing_ok=True)
    assert steps_of(open_dataset(tmp_path, ["action"])) == STEPS


def test_v3_with_a_wrong_file_index_or_no_episode_index(tmp_path):
    write_lerobot(tmp_path / "merged", "v3.0")
    edit_table(tmp_path / "merged/meta/episodes/chunk-000/file-001.parquet", **{"data/file_index": [0, 7]})
    assert steps_of(open_dataset(tmp_path / "merged")) == STEPS
    for path in write_lerobot(tmp_path / "bare", "v3.0").glob("data/*/*"):
        edit_table(path, drop=["episode_index"])
    edit_table(tmp_path / "bare/meta/tasks.parquet", drop=["__index_level_0__"], task=["a", "b"])
    dataset = open_dataset(tmp_path / "bare", instructions=True)
    assert steps_of(dataset) == STEPS and dataset[1]["task"][0] == "b"


def test_a_hand_made_dataset_with_a_drifting_clock(tmp_path):
    write_lerobot(tmp_path, camera="video")
    edit_info(
        tmp_path, video_path="videos/chunk-{chunk_index:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    )
    edit_table(tmp_path / FIRST_DATA, drop=["index", "task_index"], timestamp=np.arange(5) * 0.45)
    write_video(tmp_path / FIRST_VIDEO, range(5), codec="mpeg4")
    dataset = open_dataset(tmp_path, instructions=True)
    assert frames_of(dataset) == STEPS and dataset[0]["task"][4] == TASKS[0]
    write_video(tmp_path / FIRST_VIDEO, range(6))
    with pytest.raises(StreamtrainError, match=r"6 frames .* 5 steps.*match=frame"):
        open_dataset(tmp_path)[0]
    assert frames_of(open_dataset(tmp_path, match="frame")) == STEPS


def test_timestamps_choose_among_more_frames_and_never_from_the_next_episode(tmp_path):
    write_lerobot(tmp_path / "fast", camera="video")
    write_video(tmp_path / "fast" / FIRST_VIDEO, range(15), fps=30)
    assert frames_of(open_dataset(tmp_path / "fast"))[0] == [0, 3, 6, 9, 12]
    root = write_lerobot(tmp_path / "short", "v3.0", "video")
    assert frames_of(open_dataset(root, match="timestamp")) == STEPS
    edit_table(
        root / "meta/episodes/chunk-000/file-000.parquet", **{f"videos/{CAMERA}/to_timestamp": [0.3, 0.8]}
    )
    with pytest.raises(StreamtrainError, match="3 frames for the episode's 5 steps"):
        open_dataset(root)[0]


@pytest.mark.parametrize(
    ("info", "metres"),
    [
        ({"is_depth_map": True}, [0.01, (3.51**2 * 13.5) ** (1 / 3) - 3.5, 10]),
        (
            {"video.is_depth_map": True, "video.depth_min": 0, "video.depth_max": 3, "video.use_log": False},
            [0, 1, 3],
        ),
    ],
)
def test_depth_is_in_metres(tmp_path, info, metres):
    write_depth(write_lerobot(tmp_path, lengths=(3,)) / FIRST_VIDEO, [0, 1365, 4095])
    edit_info(tmp_path, features={CAMERA: {"dtype": "video", "shape": [32, 32, 1], "info": info}})
    np.testing.assert_allclose(open_dataset(tmp_path)[0][CAMERA][:, 0, 0, 0], metres, atol=1e-5)


def test_nested_text_and_language_columns(tmp_path):
    messages = [[], [{"role": "user", "content": "plus à gauche"}]]
    grid = np.arange(12.0).reshape(2, 2, 3).tolist()
    columns = {
        "observation.grid": grid,
        "language_events": messages,
        "tags": [["a"], ["b", "c"]],
        "note": ["x", "yz"],
    }
    edit_table(write_lerobot(tmp_path, lengths=(2,)) / FIRST_DATA, drop=["action"], **columns)
    dataset = open_dataset(tmp_path)
    assert dataset[0]["observation.grid"].tolist() == grid and dataset[0]["note"].tolist() == ["x", "yz"]
    assert [json.loads(text) for text in dataset[0]["language_events"]] == messages
    defaults = defaults_of(dataset)
    assert not defaults.outputs and "--outputs observation.state@1" in defaults.notes[0]


def test_images_that_are_named_but_not_embedded(tmp_path):
    folder = write_lerobot(tmp_path, camera="image", lengths=(1,)) / f"images/{CAMERA}/episode_000000"
    folder.mkdir(parents=True)
    (folder / "f.png").write_bytes(encoded(frame_of(9)))
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    edit_table(tmp_path / FIRST_DATA, **{CAMERA: pa.array([{"path": "/recorder/f.png"}], kind)})
    assert frames_of(open_dataset(tmp_path)) == [[9]]
    edit_table(tmp_path / FIRST_DATA, **{CAMERA: pa.array([{"path": "../f.png"}], kind)})
    with pytest.raises(StreamtrainError, match="outside the dataset"):
        open_dataset(tmp_path, [CAMERA])[0]


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_a_large_shared_row_group_is_decoded_once(tmp_path, monkeypatch, disk_is_full):
    write_lerobot(tmp_path, "v3.0", lengths=(1,))
    shutil.rmtree(tmp_path / "meta/episodes")
    steps = np.arange(200)
    columns = {
        "episode_index": steps // 10,
        "action": pa.array([[n, n] for n in steps.tolist()]),
        "note": pa.array(map(str, steps)).dictionary_encode(),
        CAMERA: [{"bytes": encoded(frame_of(n)), "path": ""} for n in steps],
    }
    write_table(tmp_path / "data/chunk-000/file-000.parquet", pa.table(columns))
    edit_info(tmp_path, features={CAMERA: {"dtype": "image"}})
    monkeypatch.setattr(table, "_LARGEST_SHARED", 100)
    monkeypatch.setattr(table, "BATCH_BYTES", 700)
    if disk_is_full:
        monkeypatch.setattr(spill.tempfile, "tempdir", str(tmp_path / "absent"))
    passes, batches = [], table.StepTable.batches
    monkeypatch.setattr(table.StepTable, "batches", lambda *args: passes.append(args[1]) or batches(*args))
    dataset = open_dataset(tmp_path)
    for number in np.random.default_rng(0).permutation(20).tolist():
        episode, own = dataset[number], list(range(10 * number, 10 * number + 10))
        assert numbers_in(episode[CAMERA]) == episode["action"][:, 1].tolist() == own
        assert episode["note"].tolist() == list(map(str, own))
    assert disk_is_full or passes.count(f"{CAMERA}/bytes") == 2  # a look at the first frame, then the spill


@pytest.mark.parametrize(
    ("content", "message"), [(LFS_POINTER, "Git LFS pointer"), (b"PAR1\0\0", "truncated")]
)
def test_a_bad_file_affects_only_its_episodes(tmp_path, content, message):
    (write_lerobot(tmp_path) / FIRST_DATA).write_bytes(content)
    dataset = open_dataset(tmp_path)
    assert len(dataset[1]["action"]) == 3
    with pytest.raises(StreamtrainError, match=f"episode_000000.parquet is .*{message}"):
        dataset[0]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"data_path": "../episode_{episode_index}.parquet"}, "outside the dataset"),
        ({"data_path": "/data/episode_{episode_index}.parquet"}, "outside the dataset"),
        ({"features": {"../../../x": {"dtype": "video"}}}, "outside the dataset"),
        ({"data_path": "data/{robot}/{episode_index}.parquet"}, "needs 'robot'"),
        ({"codebase_version": "v1.6"}, "LeRobot v1.6"),
    ],
)
def test_metadata_is_not_trusted(tmp_path, entries, message):
    edit_info(write_lerobot(tmp_path), **entries)
    with pytest.raises(StreamtrainError, match=message):
        read_every_field(tmp_path)


WORDS = [
    "{episode_index}",
    "{episode_index.real}",
    "{video_key:09d}",
    "{file_index:99}",
    "..",
    "/",
    ":",
    "%",
    "2",
]
VALUES = some.recursive(
    some.none() | some.integers() | some.floats() | some.lists(some.sampled_from(WORDS)).map("".join),
    lambda inner: (
        some.lists(inner, max_size=2) | some.dictionaries(some.sampled_from(["dtype", "val"]), inner)
    ),
    max_leaves=4,
)
KEYS = ["codebase_version", "chunks_size", "total_episodes", "data_path", "video_path", "features", "splits"]


@both_layouts
def test_any_metadata_gives_episodes_or_a_message(tmp_path, version):
    sound = json.loads((write_lerobot(tmp_path, version, "video") / "meta/info.json").read_text())
    assert steps_of(open_dataset(tmp_path)) == STEPS

    @settings(derandomize=True, deadline=None, database=None, max_examples=120)
    @given(some.sampled_from(KEYS), VALUES)
    def check(key, value):
        (tmp_path / "meta/info.json").write_text(json.dumps(sound | {key: value}))
        with warnings.catch_warnings(action="ignore"), suppress(StreamtrainError):
            loader = open_dataset(tmp_path).loader
            assert dict(loader.load("1"))["action"][:, 0].tolist() == STEPS[1]
            loader.list_splits()

    check()


def test_numbers_are_read_without_the_video_library(tmp_path):
    code = f"""if True:
        import sys, streamtrain as st
        from streamtrain.formats.detection import open_loader
        loader = open_loader({str(write_lerobot(tmp_path, camera="video"))!r})
        assert not {{"pyarrow", "av", "zarr", "imagecodecs"}} & set(sys.modules)
        st.Dataset(loader, ["action"])[0]
        assert "av" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
