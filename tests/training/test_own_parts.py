"""Users' own losses, metrics and optimisers."""

import json

import keras
import numpy as np
import pytest
from keras import ops

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.storage.tables import read_csv
from tests.episodes import play, random_episodes, write_npz

EPISODES = random_episodes([2, 9, 30, 5])
PLAIN = {"memory": "none", "val_fraction": 0, "twin": False}
CODE = """
import keras
from keras import ops

def cubed(y_true, y_pred):
    return ops.abs(y_true - y_pred) ** 3

def worst(y_true, y_pred):
    return ops.max(ops.abs(y_true - y_pred), axis=-1)

def lion():
    return keras.optimizers.Lion(keras.optimizers.schedules.PolynomialDecay(0.02, 4, 0.004))
"""


def linear():
    layer = keras.layers.Dense(2, kernel_initializer="ones", name="action")
    return keras.Model(inputs := keras.Input((None, 3), name="observation"), layer(inputs))


def total(trainer):
    return {
        name: float(it)
        for name, it in read_csv(trainer.run_dir / "evaluation.csv")[-1].items()
        if it[0] != "t"
    }


def errors_of(trainer):
    outputs = (trainer.model({"observation": it["observation"][None]})["action"][0] for it in EPISODES)
    return [np.asarray(found) for found in outputs]


def test_losses_and_metrics_see_real_steps_only(fit):
    def mean_cubed(y_true, y_pred):
        return ops.mean(ops.abs(y_true - y_pred) ** 3)

    metrics = [
        keras.metrics.RootMeanSquaredError(),
        "mse",
        lambda y_true, y_pred: ops.ones_like(y_true[:, 0]),
    ]
    trainer = fit(EPISODES, loss=mean_cubed, metrics={"action": metrics}, **PLAIN)
    errors = np.concatenate(errors_of(trainer)) - np.concatenate([it["action"] for it in EPISODES])
    found = total(trainer)
    assert found["loss"] == pytest.approx(np.mean(np.abs(errors) ** 3), rel=1e-4)
    assert found["action_root_mean_squared_error"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert found["action_mse"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert (
        trainer.history[0]["action_lambda"] == 1 and trainer.history[0]["action_root_mean_squared_error"] > 0
    )


def test_the_end_of_a_chunk_that_lies_past_the_episode_has_no_loss(fit):
    trainer = fit(EPISODES, loss="mae", chunk=4, **PLAIN)
    steps = [
        np.abs(chunk[: len(episode["action"]) - step] - episode["action"][step : step + 4]).mean()
        for episode, chunks in zip(EPISODES, errors_of(trainer), strict=True)
        for step, chunk in enumerate(chunks)
    ]
    assert total(trainer)["loss"] == pytest.approx(np.mean(steps), rel=1e-4)


def test_keras_losses_get_probabilities_or_logits_as_they_expect(fit):
    episodes = [
        it | {"gear": (it["action"][:, 0] > 1) * 2, "grip": it["action"][:, 1] > 1} for it in EPISODES
    ]
    settings = PLAIN | {"outputs": ["gear", "grip"]}
    loss = {
        "gear": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "grip": "binary_crossentropy",
    }
    own = total(fit(episodes, loss=loss, metrics={"grip": keras.metrics.BinaryAccuracy()}, **settings))
    usual = total(fit(episodes, **settings))
    assert {name: own[name] for name in usual} == pytest.approx(usual, rel=1e-4)
    assert own["grip_binary_accuracy"] == pytest.approx(own["grip_accuracy"])


def test_the_flags_train_resume_exactly_and_are_used_by_evaluate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_code.py").write_text(CODE)
    flags = [
        "--episodes-dir",
        str(write_npz(tmp_path / "data", EPISODES)),
        "--memory",
        "none",
        "--workers",
        "0",
    ]
    flags += ["--loss", "action=own_code.py:cubed", "--metrics", "largest=own_code.py:worst"]
    flags += ["--optimizer", "own_code.py:lion", "--optimizer-options", "betas=0.8,0.9"]
    assert main(["fit", *flags, "--run-dir", "whole", "--updates", "4"]) == 0
    assert main(["fit", *flags, "--run-dir", "parts", "--updates", "2"]) == 0
    assert main(["fit", "--resume", "--run-dir", "parts", "--updates", "4"]) == 0
    history = read_csv(tmp_path / "whole" / "history.csv")
    assert history == read_csv(tmp_path / "parts" / "history.csv")
    assert [float(row["learning_rate"]) for row in history] == pytest.approx([0.02, 0.016, 0.012, 0.008])
    capsys.readouterr()
    assert main(["evaluate", "whole", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["total"]
    assert found["loss"] == pytest.approx(float(history[-1]["val_loss"]), rel=1e-4)
    assert found["action_largest"] == pytest.approx(float(history[-1]["val_action_largest"]), rel=1e-4)


def test_a_compiled_model_trains_as_keras_would_if_asked_and_warns_if_not(fit):
    def compiled():
        optimizer = keras.optimizers.AdamW(0.05, weight_decay=0.5, amsgrad=True, clipvalue=0.1)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        (model := linear()).compile(optimizer, keras.losses.Huber(0.5), metrics=["mae", "mse"])
        return model

    episode, ours, theirs = EPISODES[2], compiled(), compiled()
    with pytest.warns(UserWarning, match=r"compile\(\) are not used.*--use-compiled"):
        fit([episode], compiled(), **PLAIN)
    optimizer = ours.optimizer
    trainer = fit([episode], ours, use_compiled=True, clip_norm=0, updates=5, **PLAIN)
    for _ in range(5):
        theirs.train_on_batch(episode["observation"][None], episode["action"][None])
    for found, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert ours.optimizer is optimizer and "action_mse" in trainer.history[0]
    assert keras.saving.load_model(trainer.run_dir / "model.keras", compile=False).count_params() == 8


def test_a_resumed_run_asks_for_its_objects_again(fit):
    own = {"loss": keras.losses.Huber(), "optimizer": keras.optimizers.Nadam(0.01)}
    run = fit(EPISODES, **own, **PLAIN).run_dir
    with pytest.raises(st.StreamtrainError, match=r"was given <Nadam> in Python"):
        fit(EPISODES, run_dir=run, resume=True, epochs=2, **PLAIN)
    assert fit(EPISODES, run_dir=run, resume=True, epochs=2, **own, **PLAIN).history[1][
        "learning_rate"
    ] == pytest.approx(0.01)


def test_the_automatic_recipe_keeps_a_plain_head_for_an_own_loss(fit):
    trainer = fit(EPISODES, recipe="auto", loss="huber", updates=2)
    assert RunFolder.open(trainer.run_dir).settings.outputs == ("action:mse",)


def test_optimizer_options_reach_the_optimiser(fit):
    def moved(**settings):
        trainer = fit(
            EPISODES[:1], linear(), optimizer="sgd", updates=2, learning_rate=1e-3, **settings, **PLAIN
        )
        return np.abs(trainer.model.get_weights()[0] - 1).sum()

    assert moved() / moved(optimizer_options={"momentum": 0}) == pytest.approx(2.9 / 2, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"acton": "mse"}}, "Did you mean action"),
        ({"loss": "msee"}, "Keras has nothing called 'msee'"),
        ({"loss": "absent.py:f"}, "there is no file absent.py"),
        ({"loss": ["mse", "mae"]}, "two losses"),
        ({"loss": "mse", "outputs": "action:flow"}, "action:flow samples"),
        ({"loss": lambda y_true, y_pred: np.abs(y_true - y_pred)}, "--loss <lambda> failed"),
        ({"loss": lambda y_true, y_pred: ops.mean(y_pred, axis=0)}, "a value for each row"),
        ({"loss": lambda y_true, y_pred: ops.argmax(y_pred, -1)}, "has no gradient"),
        ({"optimizer": lambda: "adam"}, "must give a Keras optimizer"),
        ({"optimizer_options": {"momentun": 0.5}, "optimizer": "sgd"}, "Did you mean momentum"),
        ({"optimizer_options": {"betas": (0.9, 1.5)}}, "beta_2 must be a number from 0 to below 1"),
        ({"optimizer_options": {"lr": 0.1}}, "give --learning-rate"),
        ({"use_compiled": True}, r"compile\(\) has been called"),
    ],
)
def test_bad_parts_are_rejected_before_there_is_a_run(fit, tmp_path, settings, message):
    with pytest.raises(st.StreamtrainError, match=message):
        fit(EPISODES, run_dir=tmp_path / "run", **PLAIN | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("pooling", ["flatten", "keypoints"])
def test_batch_normalisation_ignores_padding_and_is_deployed(fit, pooling):
    frames = np.full((9, 16, 16, 3), 200, np.uint8)
    episodes = [{"image": frames[:count], "action": EPISODES[1]["action"][:count]} for count in (2, 9)]
    settings = {
        "batch_norm": True,
        "pooling": pooling,
        "memory": "none",
        "val_fraction": 0,
        "learning_rate": 1e-9,
    }
    padded, whole = (fit(it, **settings) for it in (episodes, episodes[1:]))
    means = [
        Checkpoints(RunFolder.open(it.run_dir)).load().arrays["weights"][place]
        for it in (padded, whole)
        for place in [next(at for at, w in enumerate(it.model.weights) if w.name == "moving_mean")]
    ]
    assert np.abs(means[0]).max() > 1e-3
    np.testing.assert_allclose(*means, atol=1e-6)
    expected = padded.model({"image": frames[None]})["action"][0]
    np.testing.assert_allclose(play(st.load_policy(padded.run_dir), episodes[1]), expected, atol=1e-5)
