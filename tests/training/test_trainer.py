import json
import shutil

import keras
import numpy as np
import pytest
from keras import layers

import streamtrain as st
from streamtrain.storage.tables import read_csv
from tests.episodes import InMemory, fit_briefly, play, random_episodes


@pytest.fixture(scope="module")
def stopped_early(tmp_path_factory):
    """A Trainer with Keras callbacks, and its episodes. The validation data lies far from the rest."""
    episodes = random_episodes([4, 30, 9])
    episodes[2]["observation"] = episodes[2]["observation"] + 1000
    dataset = st.Dataset(InMemory(episodes))
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.EarlyStopping("val_action_mae", min_delta=100, patience=2),
    ]
    settings = {"validation": dataset.select([2]), "memory": "none", "epochs": 50, "callbacks": callbacks}
    return fit_briefly(dataset.select([0, 1]), run_dir=tmp_path_factory.mktemp("run"), **settings), episodes


@pytest.fixture(scope="module")
def warned(tmp_path_factory):
    """A run with three causes for a warning: two joints that never move, one-step windows, and no Graphviz.

    Returns its Trainer, its episodes and the texts of its warnings.
    """
    episodes = random_episodes([20] * 4)
    for episode in episodes:
        still = np.stack([np.full(20, 0.5), 1e-9 * episode["observation"][:, 0]], axis=1)
        episode["observation"] = np.concatenate([episode["observation"], still], axis=1)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning) as caught:
        patch.setenv("PATH", str(tmp_path_factory.mktemp("empty")))
        trainer = fit_briefly(episodes, run_dir=tmp_path_factory.mktemp("run"), epochs=3, window=1)
    return trainer, episodes, [str(it.message) for it in caught if issubclass(it.category, UserWarning)]


def test_a_cue_at_step_0_decides_the_answer_at_step_30(fit):
    def episode(cue):
        observation = np.zeros((31, 1), np.float32)
        observation[0] = 2 * cue - 1
        return {"observation": observation, "action": np.where(np.arange(31) == 30, cue + 1, 0)}

    episodes = [episode(index % 2) for index in range(16)]
    trainer = fit(
        episodes,
        memory="gru",
        units=32,
        dense=16,
        memory_span=31,
        updates=1500,  # counting 30 steps takes the longest to learn
        schedule="cosine",
        epoch_updates=100,
        batch_size=16,
        learning_rate=0.01,
        val_fraction=0,
    )
    policy = st.load_policy(trainer.run_dir)
    for cue in (0, 1, 0):
        assert play(policy, episode(cue)).tolist() == episode(cue)["action"].tolist()
    carried_over = [play(policy, episode(cue), reset=False).tolist() for cue in (1, 0, 0, 1)]
    assert carried_over != [episode(cue)["action"].tolist() for cue in (1, 0, 0, 1)]


@pytest.mark.usefixtures("real_plots")
def test_the_run_folder_is_complete_and_survives_a_move(fit, tmp_path):
    episodes = random_episodes([5, 9, 7, 8, 6])
    trainer = fit(episodes, epochs=3, batch_size=3, workers=1)
    expected = trainer.model({"observation": episodes[0]["observation"][None]})["action"][0]
    moved = shutil.move(trainer.run_dir, tmp_path / "elsewhere")
    np.testing.assert_allclose(play(st.load_policy(moved), episodes[0]), expected, atol=1e-5)
    loaded = keras.saving.load_model(moved / "model.keras")
    np.testing.assert_array_equal(
        loaded({"observation": episodes[0]["observation"][None]})["action"][0], expected
    )
    record = json.loads((moved / "run.json").read_text())
    assert (record["format_version"], record["status"]) == (1, "finished")
    assert record["counters"] == {
        "update": 6,
        "epoch": 3,
        "episodes": 12,
        "steps": 3 * record["dataset"]["train"]["steps"],
    }
    history = read_csv(moved / "history.csv")
    assert [row["update"] for row in history] == ["2", "4", "6"]
    assert all(float(row["gradient_norm"]) > 0 for row in history)
    total = read_csv(moved / "evaluation.csv")[-1]
    assert float(total["action_loss"]) == pytest.approx(float(history[-1]["val_action_loss"]))
    for row in read_csv(moved / "episodes.csv"):
        assert int(row["steps_trained"]) == (3 * int(row["steps"]) if row["split"] == "train" else 0)
    assert "data:image/png" in (moved / "report.html").read_text()
    assert (moved / "model.png").exists() == bool(shutil.which("dot"))
    with pytest.raises(st.StreamtrainError, match="already holds a run"):
        fit(episodes, run_dir=moved)


def test_statistics_come_from_the_training_split_alone(stopped_early):
    trainer, episodes = stopped_early
    rows = np.concatenate([episode["observation"] for episode in episodes[:2]]).astype(np.float64)
    mean, gain, _ = trainer.model.get_layer("observation_normalize").get_weights()
    np.testing.assert_allclose([mean, 1 / gain], [rows.mean(axis=0), rows.std(axis=0)], rtol=1e-6)


@pytest.mark.usefixtures("real_plots")
def test_any_magnitude_is_learned(fit):
    """Each magnitude has an input and an output of its own, with values unrelated to the others."""
    magnitudes = {"offset": (1.7e9, 1e-2), "huge": (0, 1e100), "tiny": (0, 1e-9)}
    episodes = [{} for _ in range(8)]
    for seed, (kind, (offset, spread)) in enumerate(magnitudes.items()):
        for episode, part in zip(episodes, random_episodes([40] * 8, seed), strict=True):
            episode |= {f"{kind}_{name}": offset + spread * rows.astype(float) for name, rows in part.items()}
    inputs, outputs = ([f"{kind}_{name}" for kind in magnitudes] for name in ("observation", "action"))
    settings = {"memory": "none", "dense": 64, "units": 64, "learning_rate": 0.01, "val_fraction": 0}
    trainer = fit(episodes, inputs=inputs, outputs=outputs, updates=150, **settings)
    policy = st.load_policy(trainer.run_dir)
    for kind, (_, spread) in magnitudes.items():
        error = play(policy, episodes[0], f"{kind}_action") - episodes[0][f"{kind}_action"]
        assert np.abs(error).mean() < 0.15 * spread, kind


def test_joints_that_never_move_are_named_and_harmless(warned):
    trainer, episodes, warnings = warned
    assert any("observation[3], observation[4]" in text for text in warnings)
    assert np.isfinite(trainer.history[-1]["loss"])
    policy = st.load_policy(trainer.run_dir)
    nudged = {"observation": episodes[0]["observation"] + [0, 0, 0, 1e-3, 1e-3]}
    np.testing.assert_array_equal(play(policy, nudged), play(policy, episodes[0]))
    assert np.abs(play(policy, {"observation": np.full((3, 5), 1e30)})).max() < 100


@pytest.mark.usefixtures("real_plots")
def test_every_head_gives_actions_in_the_units_of_the_data(fit):
    episodes = random_episodes([30] * 8)
    for episode in episodes:
        x = episode["observation"]
        episode |= {
            "gear": (x[:, 0] > 0).astype(np.uint8) * 2,
            "grip": x[:, 1] > 0,
            "reach": 500 + 50 * x[:, 2],
        }
    outputs = ["gear", "grip", "far=reach:l1"]
    options = {
        "memory": "none",
        "dense": 32,
        "units": 32,
        "updates": 200,
        "learning_rate": 0.01,
        "schedule": "cosine",
        "val_fraction": 0,
    }
    trainer = fit(episodes, outputs=outputs, loss_weights={"far": 2}, warmup=10, **options)
    policy, episode = st.load_policy(trainer.run_dir), episodes[0]
    assert play(policy, episode, "gear").dtype == np.int64
    assert (play(policy, episode, "gear") == episode["gear"]).mean() > 0.9
    assert (play(policy, episode, "grip") == episode["grip"]).mean() > 0.9
    assert np.abs(play(policy, episode, "far") - episode["reach"]).mean() < 5
    first, last = trainer.history[0], trainer.history[-1]
    assert last["loss"] == pytest.approx(last["gear_loss"] + last["grip_loss"] + 2 * last["far_loss"])
    assert first["learning_rate"] == pytest.approx(0.001) and last["learning_rate"] < 1e-5


@pytest.mark.parametrize(
    ("shape", "memory"), [((24, 40, 3), "lstm"), ((3, 24, 40), "none"), ((24, 40), "none")]
)
def test_cameras_with_depth_resizing_and_history(fit, shape, memory):
    rng = np.random.default_rng(0)
    episodes = [
        {
            "wrist_rgb": rng.integers(256, size=(n, *shape), dtype=np.uint8),
            "wrist_depth": rng.random((n, 24, 40), np.float32),
            "action": rng.normal(size=(n, 2)),
        }
        for n in (9, 5)
    ]
    trainer = fit(episodes, history=3, image_size=20, window=4, memory=memory)
    channels = 3 * (4 if len(shape) == 3 else 2)
    assert trainer.model.get_layer("wrist_rgb_history").output.shape == (None, None, 12, 20, channels)
    assert trainer.model.input["wrist_rgb"].dtype == "uint8"
    record = json.loads((trainer.run_dir / "run.json").read_text())
    assert (record["counters"]["steps"], record["counters"]["episodes"]) == (
        record["dataset"]["train"]["steps"],
        1,
    )
    with pytest.raises(st.StreamtrainError, match="0 to 255"):
        play(st.load_policy(trainer.run_dir), episodes[0] | {"wrist_rgb": episodes[0]["wrist_rgb"] / 255})


def test_a_window_sees_the_real_history_of_its_first_step(fit):
    options = {"memory": "none", "history": 3, "learning_rate": 1e-30, "twin": False}
    whole, windowed = (
        fit(random_episodes([11, 7]), window=window, **options).history[0] for window in (0, 2)
    )
    assert (windowed["loss"], windowed["val_loss"]) == pytest.approx(
        (whole["loss"], whole["val_loss"]), rel=1e-5
    )


def test_a_non_finite_loss_names_the_episodes(fit, tmp_path):
    class Poisoned(InMemory):
        def augment(self, episode, rng):
            episode["action"][len(episode["action"]) == 7] = np.nan
            return episode

    loader = Poisoned(random_episodes([5, 6, 7, 8]))
    with pytest.raises(st.StreamtrainError, match=r"not finite.*episodes: e2\."):
        fit(loader, memory="none", batch_size=1, val_fraction=0, run_dir=tmp_path / "run")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["status"] == "failed"
    assert not (tmp_path / "run" / "twin.keras").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": ["observation", "action"]}, "also a label"),
        ({"inputs": ["next_obs/x"]}, "only after the action"),
        ({"inputs": ["reward"]}, "only after the action"),
    ],
)
def test_inputs_that_leak_the_label_get_a_warning(tmp_path, settings, message):
    episodes = [
        episode | {"next_obs/x": np.ones(4), "reward": np.ones(4)} for episode in random_episodes([4, 4])
    ]
    with pytest.warns(UserWarning, match=message):
        st.Trainer(InMemory(episodes), run_dir=tmp_path, **settings)


def test_a_memory_on_windows_of_one_step_gets_a_warning(warned):
    _, _, warnings = warned
    assert any("memory would never be trained" in text for text in warnings)


def test_missing_graphviz_is_one_warning(warned):
    trainer, _, warnings = warned
    assert len([text for text in warnings if "Graphviz" in text]) == 1
    assert (trainer.run_dir / "report.html").exists()


def test_keras_callbacks_control_the_run(stopped_early):
    trainer, _ = stopped_early
    assert [row["learning_rate"] for row in trainer.history] == pytest.approx([5e-4, 2.5e-4, 1.25e-4])


def test_the_gradient_is_clipped_and_its_norm_logged(fit):
    model = keras.Sequential([keras.Input((None, 3)), layers.Dense(2, kernel_initializer="zeros")])
    trainer = fit(
        random_episodes([9, 9]), model, optimizer="sgd", learning_rate=1, clip_norm=0.01, twin=False
    )
    assert trainer.history[0]["gradient_norm"] > 1
    assert np.sqrt(sum((weight**2).sum() for weight in model.get_weights())) == pytest.approx(0.01, rel=1e-4)


def test_fit_rejects_settings_and_a_second_call_before_it_does_anything(stopped_early, capsys):
    trainer, _ = stopped_early
    model, _ = trainer.model, capsys.readouterr()
    with pytest.raises(st.StreamtrainError, match=r"Give epochs to Trainer\("):
        trainer.fit(epochs=3)
    with pytest.raises(st.StreamtrainError, match="already holds a run"):
        trainer.fit()
    assert trainer.model is model and not capsys.readouterr().out
