import os

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import streamtrain as st
from streamtrain.storage.tables import read_csv
from tests.episodes import random_episodes, write_npz

EPISODES = random_episodes([6, 9, 7, 8])
PLAIN = {"memory": "none", "twin": False}


def test_the_log_holds_what_a_quiet_run_would_have_printed_and_grows_on_resume(fit, capsys):
    with pytest.warns(UserWarning):
        run = fit(EPISODES[:1], quiet=True, **PLAIN).run_dir
    first = (run / "log.txt").read_text()
    assert "1 to train on" in first and "warning: there are no validation" in first and "epoch 1/1" in first
    assert not capsys.readouterr().out
    with pytest.warns(UserWarning):
        fit(EPISODES[:1], run_dir=run, resume=True, epochs=2, **PLAIN)
    assert "resumed at update 1" in (run / "log.txt").read_text().removeprefix(first)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_trace_lists_each_episode_that_a_loader_reads(fit, tmp_path, workers):
    data = write_npz(tmp_path / "data", EPISODES)
    run = fit(data, trace_loaders=True, workers=workers, cache=0, batch_size=1, epochs=5, **PLAIN).run_dir
    rows = read_csv(run / "loaders.csv")
    assert list(rows[0]) == ["time", "process", "episode", "seconds", "queue_depth"]
    assert all(sum(row["episode"] == key for row in rows) > 5 for key in st.open_dataset(data).episode_keys)
    assert (str(os.getpid()) in {row["process"] for row in rows}) == (not workers)
    assert not workers or max(int(row["queue_depth"]) for row in rows) > 0


def test_tensorboard_has_curves_by_update_and_by_samples(fit):
    trainer = fit(EPISODES, epochs=2, val_fraction=0, **PLAIN)
    events = EventAccumulator(str(trainer.run_dir / "tensorboard")).Reload()
    assert [it.step for it in events.Scalars("train/loss")] == [1, 2]
    assert [it.step for it in events.Scalars("by samples/train/loss")] == [30, 60]
    assert not (trainer.run_dir / "loaders.csv").exists()
