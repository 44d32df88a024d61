import json

import keras
import numpy as np
import pytest
from keras import layers

import streamtrain as st
from tests.episodes import fit_briefly, play, random_episodes

EPISODES = random_episodes([6, 9, 7])


def around(layer, name="action"):
    """A model of `layer` followed by a dense output layer."""
    inputs = keras.Input((None, 3), name="observation")
    return keras.Model(inputs, layers.Dense(2, name=name, kernel_initializer="zeros")(layer(inputs)))


def test_names_choose_the_fields_and_time_distributed_works(fit):
    episodes = [
        {"obs/a": e["observation"], "obs/b": e["action"][:, 0], "obs/c": e["action"], "act/x": e["action"]}
        for e in EPISODES
    ]
    a, b = keras.Input((None, 3), name="obs_a"), keras.Input((None, 1), name="obs_b")
    features = layers.TimeDistributed(layers.Dense(4))(layers.Concatenate()([b, a]))
    model = keras.Model([b, a], layers.Dense(2, name="act_x")(layers.GRU(4, return_sequences=True)(features)))
    policy = st.load_policy(fit(episodes, model).run_dir)
    assert [port.name for port in policy.signature.inputs] == ["obs/b", "obs/a"]
    expected = model([episodes[0]["obs/b"][None, :, None], episodes[0]["obs/a"][None]])[0]
    np.testing.assert_allclose(play(policy, episodes[0], "act/x"), expected, atol=1e-5)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.encoder = layers.TimeDistributed(layers.Dense(4))
        self.lstm = layers.LSTM(4, return_sequences=True)
        self.head = layers.Dense(2)

    def call(self, inputs):
        return {"action": self.head(self.lstm(self.encoder(inputs["observation"])))}


def test_a_subclassed_model_gets_a_twin(fit, capsys):
    trainer = fit(EPISODES, Subclassed())
    assert ", custom_objects={'Subclassed': Subclassed})\n" in capsys.readouterr().out
    with pytest.raises(st.StreamtrainError, match=r"custom class Subclassed.*custom_objects") as rejection:
        st.load_policy(trainer.run_dir)
    assert rejection.value.__cause__ is None
    policy = st.load_policy(trainer.run_dir, custom_objects={"Subclassed": Subclassed})
    expected = trainer.model({"observation": EPISODES[0]["observation"][None]})["action"][0]
    np.testing.assert_allclose(play(policy, EPISODES[0]), expected, atol=1e-5)


def test_a_softmax_or_sigmoid_at_the_end_is_not_applied_twice(fit):
    episodes = [
        e | {"gear": np.ones(len(e["action"]), int), "grip": np.ones(len(e["action"]), bool)}
        for e in EPISODES
    ]
    inputs = keras.Input((None, 3), name="observation")
    fixed = {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.Constant(-1)}
    gear = layers.TimeDistributed(layers.Dense(4, "softmax", **fixed), name="gear")(inputs)
    model = keras.Model(inputs, [gear, layers.Dense(1, "sigmoid", name="grip", **fixed)(inputs)])
    trainer = fit(episodes, model, learning_rate=1e-9)
    row = trainer.history[0]
    assert (row["gear_loss"], row["grip_loss"]) == pytest.approx((np.log(4), np.log(1 + np.e)))
    assert not play(st.load_policy(trainer.run_dir), episodes[0], "grip").any()


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.Bidirectional(layers.LSTM(2, return_sequences=True), name="culprit"),
        lambda: layers.Conv1D(2, 3, padding="causal", name="culprit"),
    ],
)
def test_a_model_that_cannot_be_stepped_is_rejected_before_training_unless_opted_out(fit, tmp_path, layer):
    with pytest.raises(st.StreamtrainError, match="layer 'culprit'"):
        fit(EPISODES, around(layer()), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    run = fit(EPISODES, around(layer()), twin=False).run_dir
    verdict = json.loads((run / "verdict.json").read_text())
    assert verdict["passed"] is None and "no twin" in verdict["reasons"][0]
    assert (run / "model.keras").exists()
    with pytest.raises(st.StreamtrainError, match="--twin none"):
        st.load_policy(run)


@keras.saving.register_keras_serializable("tests")
class LastThree(keras.Layer):
    def build(self, shape):
        self.frames = self.add_weight(shape=(1, 3, shape[-1]), initializer="zeros", trainable=False)

    def call(self, step):
        frames = keras.ops.concatenate([self.frames[:, 1:], step], axis=1)
        self.frames.assign(frames)
        return frames

    def reset_state(self):
        self.frames.assign(keras.ops.zeros(self.frames.shape))


def test_a_custom_twin_gets_the_weights_and_the_same_check(fit):
    def twin(activation):
        inputs = keras.Input((1, 3), batch_size=1, name="observation")
        features = layers.Conv1D(2, 3, activation=activation)(LastThree()(inputs))
        return keras.Model(inputs, layers.Dense(2, name="action")(features))

    def model():
        return around(layers.Conv1D(2, 3, padding="causal"))

    with pytest.raises(st.StreamtrainError, match="your twin does not match"):
        fit(EPISODES, model, twin=twin("tanh"))
    trainer = fit(EPISODES, model, twin=twin(None), epochs=3)
    assert json.loads((trainer.run_dir / "verdict.json").read_text())["columns"], "the own twin is replayed"
    policy = st.load_policy(trainer.run_dir)
    for episode in EPISODES:
        expected = trainer.model(episode["observation"][None])[0]
        np.testing.assert_allclose(play(policy, episode), expected, atol=1e-6)
    with pytest.raises(st.StreamtrainError, match="cannot be trained"):
        fit(EPISODES, trainer.twin)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: [keras.Input((None, 4)), layers.Dense(2)], r"shape \(4,\), but observation is float32\[3\]"),
        (lambda: [keras.Input((5, 3)), layers.Dense(2)], r"keras.Input\(\(None"),
        (lambda: [keras.Input((None, 3)), layers.Dense(5)], r"shape \(5,\), but action:mse needs \(2,\)"),
        (lambda: [keras.Input((None, 3)), layers.LSTM(2)], "return_sequences=True"),
        (lambda: [keras.Input((1, 3), 1), layers.LSTM(2, stateful=True)], "is stateful"),
    ],
)
def test_a_model_that_does_not_fit_the_data_is_rejected(fit, parts, message):
    with pytest.raises(st.StreamtrainError, match=message):
        fit(EPISODES, keras.Sequential(parts()))


def squash(x):
    return keras.ops.tanh(x)


@pytest.mark.parametrize("declared", [True, False])
def test_a_sequential_model_leaves_a_twin_that_loads(fit, declared):
    parts = [layers.LSTM(4, return_sequences=True), layers.Dense(2, squash)]
    trainer = fit(EPISODES, keras.Sequential([keras.Input((None, 3))] * declared + parts))
    policy = st.load_policy(trainer.run_dir, custom_objects={"squash": squash})
    expected = trainer.model(EPISODES[0]["observation"][None])[0]
    np.testing.assert_allclose(play(policy, EPISODES[0]), expected, atol=1e-5)


@pytest.fixture(scope="module")
def sliced_sigmoid(tmp_path_factory):
    """The run of a model whose two outputs are slices of one sigmoid layer. Its loader is a Python object."""
    episodes = [episode | {"grip": np.zeros(len(episode["action"]), bool)} for episode in EPISODES]
    inputs = keras.Input((None, 3), name="observation")
    both = layers.Dense(
        3, "sigmoid", kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(-1)
    )(inputs)
    model = keras.Model(inputs, {"grip": both[..., 2], "action": both[..., :2]})
    return fit_briefly(episodes, model, run_dir=tmp_path_factory.mktemp("run")).run_dir


def test_a_part_of_a_sigmoid_is_still_a_probability(sliced_sigmoid):
    assert not play(st.load_policy(sliced_sigmoid), EPISODES[0], "grip").any()


@pytest.mark.parametrize(("offset", "spread"), [(1e5, 0.1), (0, 1e-6)])
def test_a_layer_that_looks_ahead_is_found_at_any_scale_of_the_labels(fit, offset, spread):
    def model(blueprint):
        return blueprint.model(
            layers.Conv1D(4, 3, padding="same", name="culprit")(blueprint.vectors["observation"])
        )

    episodes = [
        episode | {"action": offset + spread * episode["action"].astype(float)} for episode in EPISODES
    ]
    with pytest.raises(st.StreamtrainError, match="layer 'culprit'"):
        fit(episodes, model)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            lambda: [keras.Input((None, 3)), layers.Lambda(lambda x: keras.ops.tanh(x), name="mine")],
            r"Lambda layer \(mine\)",
        ),
        (lambda: [keras.Input((None, 3), dtype="int32")], "holds fractions"),
        (lambda: [keras.Input((None, 3)), layers.Conv1D(2, 3)], "the model fails on the episodes e"),
    ],
)
def test_models_that_would_fail_later_get_a_clear_error(fit, parts, message):
    with pytest.raises(st.StreamtrainError, match=message):
        fit(EPISODES, keras.Sequential([*parts(), layers.Dense(2)]), twin=False)


def test_evaluate_asks_for_a_loader_that_was_given_in_python(python, sliced_sigmoid, tmp_path):
    result = python.run_command("evaluate", sliced_sigmoid, "--episodes-dir", tmp_path)
    assert result.returncode == 2 and "--loader FILE.py:InMemory" in result.stderr
