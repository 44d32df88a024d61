import contextlib
import io
import json
import resource
import shutil
import signal

import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.storage.tables import read_csv
from tests.episodes import InMemory, fit_briefly, play, random_episodes, write_npz

EPISODES = random_episodes(range(4, 16))
PLAIN = {"memory": "none", "twin": False}  # the quickest to train, for tests that do not act
OPTIONS = PLAIN | {"dropout": 0.2, "batch_size": 3, "val_fraction": 0.2}


class Noisy(InMemory):
    def augment(self, episode, rng):
        return episode | {"observation": episode["observation"] + rng.normal(0, 0.1)}


class At(keras.callbacks.Callback):
    """A callback that calls `action` after the given update."""

    def __init__(self, update, action):
        super().__init__()
        self.update, self.action = update, action

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == self.update:
            self.action()


def outcome(run):
    weights = keras.saving.load_model(run / "model.keras").get_weights()
    return [weight.tobytes() for weight in weights], *(
        (run / name).read_text() for name in ("history.csv", "episodes.csv")
    )


def checkpoints(run):
    return Checkpoints(RunFolder.open(run))


def resume(run, data=None, **settings):
    st.Trainer(data, run_dir=run, resume=True, **settings).fit()
    return json.loads((run / "run.json").read_text())


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """The Trainer of a three-epoch run, which the tests only read."""
    run = tmp_path_factory.mktemp("uninterrupted")
    return fit_briefly(EPISODES, run_dir=run, epochs=3, **OPTIONS)


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """A run of selected episodes, resumed as if Keras had been upgraded. With the output of both parts."""
    run = tmp_path_factory.mktemp("upgraded")
    with contextlib.redirect_stdout(io.StringIO()) as first:
        fit_briefly(EPISODES, run_dir=run, memory="none", select=[7, 3, 5, 1, 2])
    folder = RunFolder.open(run)
    folder.update(versions=folder.record["versions"] | {"keras": "3.0.0"})
    with contextlib.redirect_stdout(io.StringIO()) as second:
        resume(run, InMemory(EPISODES), epochs=2)
    return run, first.getvalue(), second.getvalue()


def test_extending_a_run_equals_one_longer_run(fit, capsys):
    options = OPTIONS | {"memory": "gru"}
    expected = outcome(fit(Noisy(EPISODES), updates=40, **options).run_dir)
    run = fit(Noisy(EPISODES), updates=17, resume=True, **options).run_dir  # with no run yet, it starts
    assert resume(run, Noisy(EPISODES), updates=20, workers=2)["counters"]["update"] == 20
    resume(run, Noisy(EPISODES), epochs=10)
    assert outcome(run) == expected
    stamps = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    resume(run, Noisy(EPISODES))
    assert "nothing to do" in capsys.readouterr().out
    assert stamps == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


def test_callbacks_continue_where_they_stopped(fit, tmp_path):
    def callbacks():
        return [
            keras.callbacks.ReduceLROnPlateau(min_delta=100, patience=2, factor=0.5),
            keras.callbacks.EarlyStopping(min_delta=100, patience=5, restore_best_weights=True),
        ]

    whole = fit(EPISODES, epochs=50, callbacks=callbacks(), **OPTIONS)
    assert [row["learning_rate"] for row in whole.history] == pytest.approx(
        [1e-3] * 3 + [5e-4] * 2 + [2.5e-4]
    )
    run = tmp_path / "interrupted"
    interrupt = At(16, lambda: signal.raise_signal(signal.SIGINT))  # just before an epoch is validated
    with pytest.raises(KeyboardInterrupt):
        fit(EPISODES, epochs=50, callbacks=[*callbacks(), interrupt], run_dir=run, **OPTIONS | {"twin": True})
    assert checkpoints(run).updates()[-1] == 16
    with pytest.warns(UserWarning, match="checkpoint at update 16"):
        assert np.isfinite(play(st.load_policy(run), EPISODES[0])).all()
    resume(run, InMemory(EPISODES), callbacks=callbacks())
    assert outcome(run) == outcome(whole.run_dir)


def test_changes_are_reported_and_need_a_flag(fit, tmp_path):
    data = write_npz(tmp_path / "data", EPISODES)
    run = fit(data, **OPTIONS).run_dir
    splits = {row["episode"]: row["split"] for row in read_csv(run / "episodes.csv")}
    data = shutil.move(data, tmp_path / "moved")  # moving the data does not count as a change
    resume(run, data, epochs=2)
    with pytest.raises(
        st.StreamtrainError, match=r"(?s)--learning-rate was 0\.001, now 0\.01.*--allow-changes"
    ):
        resume(run, epochs=3, learning_rate=0.01)
    with pytest.raises(st.StreamtrainError, match="cannot change on resume: --units was 8, now 9"):
        resume(run, epochs=3, units=9, allow_changes=True)
    (data / "episode_3.npz").rename(data / "episode_50.npz")
    np.savez(data / "episode_5.npz", **EPISODES[5] | {"action": EPISODES[5]["action"] + 1})
    with pytest.raises(
        st.StreamtrainError, match=r"(?s)added: episode_50.*removed.*episode_3.*rewritten: episode_5"
    ):
        resume(run, epochs=3)
    with pytest.warns(UserWarning, match="resuming with changes"):
        record = resume(run, epochs=4, learning_rate=0.01, batch_size=5, allow_changes=True)
    assert (
        record["counters"]["epoch"] == 4
        and "as asked" in record["account"]
        and "NOT" not in record["account"]
    )
    assert [float(row["learning_rate"]) for row in read_csv(run / "history.csv")] == pytest.approx(
        [1e-3] * 2 + [1e-2] * 2
    )
    assert all(
        splits.get(row["episode"], row["split"]) == row["split"] for row in read_csv(run / "episodes.csv")
    )


def test_retention_fallback_and_loading_any_checkpoint(fit):
    # The validation labels contradict the others, so the first epoch is the best.
    episodes = [*EPISODES[:4], EPISODES[4] | {"action": -10 * EPISODES[4]["action"]}]
    data = st.Dataset(InMemory(episodes))
    train, validation = data.select(range(4)), data.select([4])
    options = {"validation": validation, "memory": "none", "learning_rate": 0.01, "batch_size": 2}
    run = fit(train, epochs=6, checkpoint_every=1, keep_checkpoints=2, **options).run_dir
    best = min(read_csv(run / "history.csv"), key=lambda row: float(row["val_loss"]))
    assert checkpoints(run).updates() == [2, 11, 12] and best["update"] == "2"
    actions = {
        which: play(st.load_policy(run, checkpoint=which), episodes[4])
        for which in (None, "last", "best", 11)
    }
    np.testing.assert_array_equal(actions[None], actions["last"])
    assert not np.array_equal(actions[11], actions["last"])
    assert np.abs(actions["best"] - episodes[4]["action"]).mean() == pytest.approx(
        float(best["val_action_mae"]), 1e-5
    )
    with pytest.raises(st.StreamtrainError, match="one of 2, 11, 12"):
        st.load_policy(run, checkpoint=5)

    expected = outcome(run)
    newest = run / "checkpoints" / "00000012.npz"
    damaged = bytearray(newest.read_bytes())
    damaged[len(damaged) // 3] ^= 1
    newest.write_bytes(damaged)
    with pytest.warns(UserWarning, match=r"00000012\.npz is damaged.*previous checkpoint"):
        resume(run, train, validation=validation)
    assert outcome(run) == expected


def test_a_new_run_starts_from_the_weights_of_another(fit, tmp_path, uninterrupted):
    first = uninterrupted  # its last epoch is its best
    second = st.Trainer(
        InMemory(random_episodes([9] * 4, 1)),
        run_dir=tmp_path / "b",
        init_from=f"{first.run_dir}:best",
        epochs=1,
        learning_rate=1e-30,
    )
    second.fit()
    assert second.history[0]["update"] == 1
    for ours, theirs in zip(second.model.get_weights(), first.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-20)
    with pytest.raises(st.StreamtrainError, match="do not fit this model"):
        fit(EPISODES, init_from=first.run_dir, units=6, run_dir=tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_the_mirror_is_a_run_that_replaces_a_lost_one(fit, tmp_path, uninterrupted):
    expected = outcome(uninterrupted.run_dir)
    run, mirror = tmp_path / "local", tmp_path / "mirror"
    options = {"epochs": 3, "checkpoint_every": 1, "mirror": mirror, "resume": True, **OPTIONS}
    with pytest.raises(ZeroDivisionError):
        fit(EPISODES, callbacks=[At(7, lambda: 1 / 0)], run_dir=run, **options)
    assert checkpoints(mirror).updates() == checkpoints(run).updates() == [4, 5, 6]
    shutil.rmtree(run)
    fit(EPISODES, callbacks=[At(1, lambda: 1 / 0)], run_dir=run, **options)
    assert outcome(run) == outcome(mirror) == expected
    with pytest.raises(st.StreamtrainError, match="holds another run"):
        fit(EPISODES, mirror=mirror)


def test_a_failed_write_is_clear_and_harms_nothing(fit, tmp_path, uninterrupted):
    expected = outcome(uninterrupted.run_dir)
    run, limits = tmp_path / "full", resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = At(6, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1])))
    try:
        with pytest.raises(st.StreamtrainError, match=r"cannot write .*00000006\.npz: File too large"):
            fit(EPISODES, epochs=3, checkpoint_every=1, callbacks=[fill], run_dir=run, quiet=True, **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(run).load().update == 5 and not list(run.rglob(".draft*"))
    resume(run, InMemory(EPISODES))
    assert outcome(run) == expected


def test_a_late_bad_episode_saves_the_run_and_can_then_be_skipped(fit, tmp_path):
    class Late(InMemory):
        def augment(self, episode, rng):
            assert len(episode["action"]) != 9, "a frame is damaged"
            return episode

    run = tmp_path / "run"
    with pytest.raises(st.StreamtrainError, match="a frame is damaged"):
        fit(Late(EPISODES), epochs=2, batch_size=1, val_fraction=0, run_dir=run, **PLAIN)
    assert checkpoints(run).updates()
    with pytest.warns(UserWarning, match="skipping episode 'e5'"):
        assert resume(run, Late(EPISODES), on_error="skip")["counters"]["update"] == 22
    assert [row["episode"] for row in read_csv(run / "episodes.csv") if "damaged" in row["skipped"]] == ["e5"]


def test_a_run_is_limited_by_steps_and_by_time(tmp_path, capsys):
    run = tmp_path / "run"
    trainer = st.Trainer(
        InMemory(EPISODES), run_dir=run, steps=200, max_time=1e-3, window=4, batch_size=2, **PLAIN
    )
    trainer.fit()
    assert json.loads((run / "run.json").read_text())["status"] == "out of time"
    # The dataset is a Python object, so no command could resume the run.
    assert f"run your program again with\n  run_dir={str(run)!r}, resume=True" in capsys.readouterr().out
    record = resume(run, InMemory(EPISODES), max_time="1h", checkpoint_interval=1e-9, keep_checkpoints=5)
    assert record["status"] == "finished" and 200 <= record["counters"]["steps"] < 208
    last = record["counters"]["update"]
    assert checkpoints(run).updates()[-5:] == list(range(last - 4, last + 1))


def test_a_folder_that_is_behind_its_mirror_or_half_restored_catches_up(fit, tmp_path):
    options = {"mirror": tmp_path / "mirror", "resume": True, **PLAIN}
    fit(EPISODES, run_dir=tmp_path / "a", epochs=1, **options)
    (tmp_path / "b").mkdir()
    for name in (".restoring", "config.yaml"):
        (tmp_path / "b" / name).touch()
    fit(EPISODES, run_dir=tmp_path / "b", epochs=3, **options)
    assert resume(tmp_path / "a", InMemory(EPISODES))["counters"]["epoch"] == 3
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def test_a_run_of_selected_episodes_resumes_in_the_order_selected(upgraded):
    run, _, _ = upgraded
    assert json.loads((run / "run.json").read_text())["counters"]["epoch"] == 2


def test_a_run_without_its_checkpoints_is_not_started_again(upgraded, tmp_path):
    run = shutil.copytree(upgraded[0], tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(st.StreamtrainError, match="finished, at update 2, but its checkpoints are gone"):
        resume(run, InMemory(EPISODES))


def test_a_custom_model_resumes_only_as_the_same_network(fit):
    def model(activation):
        return keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2, activation)])

    run = fit(EPISODES, model("relu"), twin=False).run_dir
    with pytest.raises(st.StreamtrainError, match="activation was relu, now tanh"):
        resume(run, InMemory(EPISODES), model=model("tanh"), epochs=2)
    assert resume(run, InMemory(EPISODES), model=model("relu"), epochs=2)["counters"]["update"] == 2


def test_an_episode_that_was_skipped_in_mid_run_does_not_block_the_resume(fit, tmp_path):
    data = write_npz(tmp_path / "data", EPISODES)
    corrupt = At(4, lambda: (data / "episode_2.npz").write_bytes(b""))
    with pytest.warns(UserWarning, match="skipping episode 'episode_2"):
        run = fit(
            data, epochs=2, batch_size=3, val_fraction=0, on_error="skip", callbacks=[corrupt], **PLAIN
        ).run_dir
    assert "1 skipped" in resume(run, epochs=3)["account"]


def test_an_episode_that_a_loader_cannot_hold_is_rejected_by_name(fit):
    episodes = [EPISODES[0] | {"unused": np.empty((4, 1 << 31), np.uint8)}, *EPISODES[1:]]
    with pytest.raises(st.StreamtrainError, match=r"episode 'e0' takes 8\.0 GiB in each loader"):
        fit(episodes, inputs=["observation"], window=2, memory_limit="8GiB")


def test_a_run_with_validation_data_given_in_python_is_not_told_to_resume_by_command(fit, tmp_path, capsys):
    data = write_npz(tmp_path / "data", EPISODES)
    validation = write_npz(tmp_path / "validation", random_episodes([5], 9))
    run = fit(data, validation=validation, epochs=10**6, max_time=1e-3, **PLAIN).run_dir
    assert f"run your program again with\n  run_dir={str(run)!r}, resume=True" in capsys.readouterr().out


def test_a_resume_with_other_library_versions_names_them(upgraded):
    _, first_output, resumed_output = upgraded
    assert "custom_objects" not in first_output
    assert f"it had keras 3.0.0, now {keras.__version__}\n" in resumed_output
