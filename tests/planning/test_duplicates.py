"""Copies of episodes: how they are reported, and that they stay on one side of the split."""

import json

import h5py
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.errors import StreamtrainWarning
from streamtrain.planning.fields import choose_fields
from streamtrain.planning.plan import make_plan
from streamtrain.planning.splits import choose_episodes
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.storage.tables import read_csv
from streamtrain.stream.pool import Pool
from tests.episodes import InMemory, problems_of, write_npz
from tests.teleoperation import teleoperated


def planned(dataset, validation=None, **settings):
    settings = Settings(**settings)
    fields, split = choose_fields(dataset, settings), choose_episodes(dataset, validation, settings)
    with Pool(0, None) as pool:
        return make_plan(pool, dataset.spec, split, fields, settings, Display(True), {}, dataset)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("count", "copies"), [(2, 2), (5, 2), (3, 5)])
def test_copies_stay_on_one_side_of_a_random_split(seed, count, copies):
    plan = planned(st.Dataset(InMemory(teleoperated(count, 20) * copies)), seed=seed, val_fraction=0.3)
    train, validation = (split.scan for split in plan.splits)
    assert train.keys and validation.keys and not set(train.digests) & set(validation.digests)
    assert len(train.keys) + len(validation.keys) == count * copies
    assert train.statistics["state"].count == 20 * len(train.keys)


def test_a_run_of_copies_resumes_on_the_same_sides(tmp_path, fit):
    folder = write_npz(tmp_path / "data", teleoperated(4, 20) * 2)
    with pytest.warns(StreamtrainWarning, match="duplicate, in 4 episodes"):
        run = fit(folder, memory="none", twin=False, val_fraction=0.3).run_dir
    rows = read_csv(run / "episodes.csv")
    assert len({(row["digest"], row["split"]) for row in rows}) == 4
    st.Trainer(run_dir=run, resume=True, quiet=True).fit()
    assert read_csv(run / "episodes.csv") == rows


def test_a_backup_is_named_even_if_its_frames_were_encoded_again(tmp_path):
    episodes = teleoperated(6, 30, camera=True)
    write_npz(tmp_path / "pick_old", episodes)
    write_npz(tmp_path / "pick", [it | {"image": it["image"] + 1} for it in episodes[2:]])
    overall, *each = problems_of(st.open_dataset(tmp_path), "duplicate")
    assert "pick and pick_old overlap in 4 episodes" in overall["message"]
    assert overall["message"].endswith("such as pick") and overall["severity"] == "warning"
    assert [it["episode"] for it in each] == [f"pick_old/episode_{number}.npz" for number in range(2, 6)]


def test_the_same_demos_with_other_actions_stop_unless_skipped(tmp_path):
    for name in ("demo.hdf5", "demo_abs.hdf5"):
        with h5py.File(tmp_path / name, "w") as file:
            for number, it in enumerate(teleoperated(4, 20)):
                file[f"data/demo_{number}/obs/state"] = it["state"]
                file[f"data/demo_{number}/actions"] = it["action"] - it["state"] * (name == "demo.hdf5")
    dataset = st.open_dataset(tmp_path)
    assert len(dataset.statistics()["unusable"]) == 4
    with pytest.raises(st.StreamtrainError, match=r"same 4 demos with different actions.*Name only one"):
        planned(dataset)
    with pytest.warns(StreamtrainWarning, match="skipping episode 'demo_abs"):
        plan = planned(dataset, on_error="skip", val_fraction=0)
    assert plan.train.scan.keys == [f"demo.hdf5/demo_{number}" for number in range(4)]


def test_splits_of_the_data_that_overlap_are_reported_and_kept(tmp_path, capsys):
    episodes = teleoperated(5, 20)
    write_npz(tmp_path / "train", episodes[:4])
    write_npz(tmp_path / "val", episodes[3:])
    dataset, expected = st.open_dataset(tmp_path), "the splits overlap: 1 validation episode(s)"
    plan = planned(dataset)
    assert len(plan.validation.scan.keys) == 2 and expected in plan.problems[-1].message
    given = planned(st.open_dataset(tmp_path / "train"), st.open_dataset(tmp_path / "val"))
    assert expected in given.problems[-1].message
    assert main(["inspect", "--json", "--strict", "--workers", "0", "--episodes-dir", str(tmp_path)]) == 2
    shown = json.loads(capsys.readouterr().out)["problems"]
    assert expected in str(shown) and expected in str(problems_of(dataset, "duplicate"))


def test_a_task_with_few_possible_episodes_has_no_copies():
    mazes = [{"cell": np.arange(6) + number % 2, "action": np.arange(6) % 2} for number in range(12)]
    assert {it["severity"] for it in problems_of(st.Dataset(InMemory(mazes)), "duplicate")} == {"remark"}
    assert len(planned(st.Dataset(InMemory(mazes)), val_fraction=0.25).validation.scan.keys) == 3


@pytest.mark.parametrize("steering", [0, 0.2])
def test_the_same_states_seen_by_another_camera_are_no_copies(tmp_path, steering):
    episodes = teleoperated(4, 30, camera=True)
    write_npz(tmp_path / "centre", episodes)
    seen = [it | {"image": np.roll(it["image"], 8, 2), "action": it["action"] + steering} for it in episodes]
    write_npz(tmp_path / "left", seen)
    assert problems_of(st.open_dataset(tmp_path), "duplicate") == []


def test_a_measure_of_progress_does_not_make_episodes_the_same_demos(tmp_path):
    for seed, name in enumerate(("monday", "tuesday")):
        actions = [teleoperated(1, length, seed)[0]["action"] for length in (30, 31, 32)]
        write_npz(tmp_path / name, [{"obs": np.linspace(0, 1, len(it)), "action": it} for it in actions])
    assert problems_of(st.open_dataset(tmp_path), "duplicate") == []


def test_other_actions_in_files_side_by_side_are_a_warning(tmp_path):
    for number, it in enumerate(teleoperated(3, 20)):
        np.savez(tmp_path / f"ep{number}.npz", **it)
        np.savez(tmp_path / f"ep{number}_delta.npz", **it | {"action": it["action"] - it["state"]})
    found = problems_of(st.open_dataset(tmp_path), "duplicate")
    assert [(it["episode"], it["severity"]) for it in found] == [
        (f"ep{number}_delta.npz", "warning") for number in range(3)
    ]


def test_four_conventions_of_the_actions_leave_one_usable(tmp_path):
    for scale, name in enumerate("abcd", 1):
        write_npz(tmp_path / name, [it | {"action": scale * it["action"]} for it in teleoperated(3, 20)])
    assert len(st.open_dataset(tmp_path).statistics()["unusable"]) == 9


def test_the_backup_of_a_training_folder_is_named(tmp_path):
    for name in ("train", "train_old"):
        write_npz(tmp_path / name, teleoperated(3, 20))
    assert "train and train_old overlap" in problems_of(st.open_dataset(tmp_path), "duplicate")[0]["message"]


def test_equal_clocks_make_no_copies():
    clocks = [{"timestamp": np.arange(20) / 30, "frame_index": np.arange(20)}] * 3
    assert problems_of(st.Dataset(InMemory(clocks)), "duplicate") == []
