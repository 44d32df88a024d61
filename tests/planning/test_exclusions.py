"""Failed episodes are found however they are marked, and the settings leave them out."""

import json

import h5py
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.planning.exclusions import left_out_episodes, without
from streamtrain.planning.sources import open_source
from streamtrain.settings.definitions import Settings
from streamtrain.storage.tables import read_csv
from tests.episodes import InMemory, problems_of, random_episodes, write_npz
from tests.formats import minari_writers, rlds_writers, writers
from tests.formats.lerobot_writers import edit_table, write_lerobot
from tests.formats.zarr_writers import add, write_buffer

OUTCOMES = [True, False, True, False]


def plain(**fields):
    """Four episodes. Each keyword gives a field's value from the episode's outcome."""
    pairs = zip(random_episodes([6] * 4), OUTCOMES, strict=True)
    return [episode | {name: make(good) for name, make in fields.items()} for episode, good in pairs]


def at_the_end(good, length=6):
    return (np.arange(length) == length - 1) & good


def kept(dataset, **settings):
    left_out = left_out_episodes(dataset, Settings.from_values({"workers": 0, **settings}))
    return without(dataset, left_out).episode_keys


def assert_finds_the_failures(dataset):
    keys, found = dataset.episode_keys, problems_of(dataset, "failed")
    assert [problem["episode"] for problem in found] == keys[1::2] and "2 of the 4" in found[0]["message"]
    assert kept(dataset, successes_only=True) == keys[::2]


@pytest.mark.parametrize(
    "fields",
    [
        {"success": bool},
        {"next.success": at_the_end},
        {"info/is_success": lambda good: at_the_end(good).astype(np.float32)[:, None]},
        {"failed": lambda good: not good},
        {"outcome": lambda good: "success" if good else "failure"},
    ],
)
def test_a_field_marks_them(tmp_path, fields):
    assert_finds_the_failures(st.Dataset(InMemory(plain(**fields))))
    assert_finds_the_failures(st.open_dataset(write_npz(tmp_path, plain(**fields))))


def test_attributes_mark_them(tmp_path):
    writers.write_robomimic(tmp_path / "many/demo.hdf5", dict.fromkeys(range(4), 5))
    for number, (episode, good) in enumerate(zip(plain(), OUTCOMES, strict=True)):
        writers.write_hdf5(path := tmp_path / f"single/episode_{number}.hdf5", episode)
        with h5py.File(path, "a") as single, h5py.File(tmp_path / "many/demo.hdf5", "a") as many:
            single.attrs["success"], many[f"data/demo_{number}"].attrs["is_success"] = good, int(good)
    for name in ("single", "many"):
        assert_finds_the_failures(st.open_dataset(tmp_path / name))


@pytest.mark.parametrize(
    "files",
    [
        {f"episode_{n}.json": json.dumps({"success": good}) for n, good in enumerate(OUTCOMES)},
        {"episode_1.yaml": "result: failed", "episode_3.yaml": "success: no"},
        {"labels.csv": "file;success\n" + "".join(f"episode_{n}.npz;{n % 2 == 0}\n" for n in range(4))},
        {"log.jsonl": "".join(f'{{"episode": {n}, "success": {1 - n % 2}}}\n' for n in range(4))},
        {"meta.json": json.dumps({"episodes": [{"episode_id": n, "success": False} for n in (1, 3)]})},
        {"success.json": json.dumps({f"episode_{n}": good for n, good in enumerate(OUTCOMES)})},
        {
            "review.json": '{"failed": ["episode_1", 3]}',
            "broken.json": '{"success',
            "a.json": '{"success": 0}',
        },
    ],
)
def test_sidecar_files_mark_them(tmp_path, files):
    for name, text in files.items():
        (write_npz(tmp_path, plain()) / name).write_text(text)
    assert_finds_the_failures(st.open_dataset(tmp_path))


def test_a_sidecar_in_the_folder_of_each_episode(tmp_path):
    for number, (episode, good) in enumerate(zip(plain(), OUTCOMES, strict=True)):
        writers.write_npz(tmp_path / f"episode_{number}/trajectory.npz", episode)
        (tmp_path / f"episode_{number}/meta.json").write_text(json.dumps({"success": good}))
    assert_finds_the_failures(st.open_dataset(tmp_path))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_metadata_marks_them(tmp_path, version):
    write_lerobot(tmp_path, version)
    for path in tmp_path.glob("meta/episodes/*/*.parquet"):
        edit_table(path, success=OUTCOMES[:2])
    for path in tmp_path.glob("meta/episodes.jsonl"):
        rows = zip(map(json.loads, path.read_text().splitlines()), OUTCOMES, strict=True)
        path.write_text("\n".join(json.dumps(row | {"success": good}) for row, good in rows))
    assert_finds_the_failures(st.open_dataset(tmp_path))


@pytest.mark.parametrize("storage", ["hdf5", "parquet"])
def test_minari_reports_success_with_the_final_observation(tmp_path, storage):
    seen = np.zeros((4, 2), np.float32)
    episodes = [minari_writers.episode(seen, infos={"success": at_the_end(good, 4)}) for good in OUTCOMES]
    minari_writers.write_minari(tmp_path, storage, episodes, minari_writers.box(2))
    assert_finds_the_failures(st.open_dataset(tmp_path))


@pytest.mark.parametrize(
    "masks", [{"success": ["demo_0", "demo_2"]}, {"failed": ["demo_1", "demo_3"], "better": ["demo_1"]}]
)
def test_a_robomimic_mask_marks_them(tmp_path, masks):
    writers.write_robomimic(tmp_path / "demo.hdf5", dict.fromkeys(range(4), 5), masks)
    assert_finds_the_failures(st.open_dataset(tmp_path))


def test_the_path_of_the_recording_marks_them_in_rlds(tmp_path):
    steps = rlds_writers.flags(3) | {"steps/action": np.zeros(3)}
    paths = (f"/lab/{'success' if good else 'failure'}/2024-01-05/trajectory.h5" for good in OUTCOMES)
    records = [steps | {"episode_metadata/file_path": [path.encode()]} for path in paths]
    whole = {"episode_metadata": rlds_writers.group({"file_path": rlds_writers.tensor("string")})}
    rlds_writers.write_rlds(tmp_path, {"action": rlds_writers.tensor("float32")}, {"train": [records]}, whole)
    assert_finds_the_failures(st.open_dataset(tmp_path))


def test_values_for_each_episode_mark_them(tmp_path):
    root = write_buffer(tmp_path / "push.zarr", ends=[3, 6, 9, 12])
    add(root, "meta/success", np.array(OUTCOMES))
    flat = random_episodes([12])[0] | {"timeouts": np.arange(12) % 3 == 2, "success": np.array(OUTCOMES)}
    writers.write_npz(tmp_path / "flat.npz", flat)
    steps = rlds_writers.flags(3) | {"steps/action": np.zeros(3)}
    records = [steps | {"episode_metadata/success": np.array([good])} for good in OUTCOMES]
    whole = {"episode_metadata": rlds_writers.group({"success": rlds_writers.tensor("bool")})}
    features = {"action": rlds_writers.tensor("float32")}
    rlds_writers.write_rlds(tmp_path / "rlds", features, {"train": [records]}, whole)
    for path in (root, tmp_path / "flat.npz", tmp_path / "rlds"):
        assert_finds_the_failures(st.open_dataset(path))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("name", "count"), [("pick_failed", 4), ("failures", 4), ("not_failed", 0), ("failure_recovery", 0)]
)
def test_a_name_marks_them(tmp_path, name, count, apart):
    paths = [write_npz(tmp_path / it, random_episodes([6] * 4, len(it))) for it in ("pick", name)]
    dataset = open_source(Settings.from_values({"episodes_dir": paths if apart else tmp_path}))
    assert [it["episode"].split("/")[0] for it in problems_of(dataset, "failed")] == [name] * count


def test_a_field_that_the_recorder_does_not_fill_marks_nothing(tmp_path):
    unfilled = st.open_dataset(write_npz(tmp_path / "a", plain(success=lambda good: np.zeros(6, bool))))
    assert not problems_of(unfilled, "failed")
    with pytest.raises(st.StreamtrainError, match=r"'success' is never true.*--exclude"):
        kept(unfilled, successes_only=True)
    write_npz(tmp_path / "b", plain(success=at_the_end))
    assert kept(st.open_dataset(tmp_path), successes_only=True) == ["b/episode_0.npz", "b/episode_2.npz"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": "e7"}, "--exclude: unknown episode 'e7'"),
        ({"exclude": [0, 1], "select": [1]}, "no episode remains"),
        ({"successes_only": True}, "cannot tell which episodes have failed"),
    ],
)
def test_a_request_that_cannot_be_met_is_an_error(settings, message):
    with pytest.raises(st.StreamtrainError, match=message):
        kept(st.Dataset(InMemory(plain())), **settings)


def test_the_splits_of_the_data_lose_those_episodes(tmp_path, capsys):
    masks = {"train": ["demo_0", "demo_1", "demo_2", "demo_3"], "valid": ["demo_4", "demo_5"]}
    writers.write_robomimic(path := tmp_path / "demo.hdf5", dict.fromkeys(range(6), 5), masks)
    with h5py.File(path, "a") as file:
        file["data/demo_5"].attrs["success"] = False
    flags = ["--episodes-dir", str(path), "--exclude", "0", "demo_2", "--successes-only", "--workers", "0"]
    assert main(["inspect", "--json", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["episodes"], found["fit"]["train"], found["fit"]["held_out"]) == (3, 2, 1)


def test_a_run_stores_what_it_leaves_out(tmp_path, capsys):
    data, run = write_npz(tmp_path / "data", plain(success=bool) + random_episodes([6], 1)), tmp_path / "run"
    settings = "successes-only: true\nexclude: [4]\nepochs: 1\nmemory: none\nworkers: 0\n"
    (tmp_path / "fit.yaml").write_text(settings)
    flags = ["--episodes-dir", str(data), "--config", str(tmp_path / "fit.yaml")]
    assert main(["fit", "--run-dir", str(run), *flags]) == 0
    assert "excluded  1 by --exclude and 2 marked as failed" in capsys.readouterr().out
    assert main(["fit", "--run-dir", str(run), "--resume"]) == 0
    used = {"episode_0.npz", "episode_2.npz"}
    assert {row["episode"] for row in read_csv(run / "episodes.csv")} == used
    capsys.readouterr()
    assert main(["evaluate", str(run), "--split", "all", "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["episodes"]) == used
