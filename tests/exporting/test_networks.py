"""Whatever `fit` can build acts the same after export. The run's own twin is the reference here."""

import keras
import numpy as np
import pytest
from keras import layers

import streamtrain as st
from streamtrain.cli.main import main
from tests.episodes import InMemory, random_episodes, write_npz

ON_ROBOTS = ("litert", "onnx")


def outputs_of(policy, episodes):
    """Every output of the policy, at every step of the first two episodes."""
    steps = []
    for episode in episodes[:2]:
        policy.reset(3)
        steps += [policy(dict(zip(episode, row, strict=True))) for row in zip(*episode.values(), strict=True)]
    return {port.name: np.stack([step[port.name] for step in steps]) for port in policy.signature.outputs}


def assert_alike(trainer, episodes, folder, formats=ON_ROBOTS, **code):
    expected, described = outputs_of(st.load_policy(trainer.run_dir, **code), episodes), {}
    for kind in formats:
        described[kind] = st.export(trainer.run_dir, kind, folder / kind, dataset=InMemory(episodes), **code)
        found = outputs_of(st.load_policy(folder / kind, **code), episodes)
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-4, strict=True)
    return described


def with_labels(episodes):
    for episode in episodes:
        rows = episode["observation"]
        episode |= {"mode": (rows[:, 0] > 0) + (rows[:, 1] > 1).astype(np.int64), "grip": rows[:, :2] > 0}
    return episodes


@pytest.mark.long
def test_every_head_with_chunks_and_history(fit, tmp_path):
    episodes = with_labels(random_episodes([105, 95]))
    heads = [f"{head}=action:{head}" for head in ("mse", "l1", "mixture", "flow")]
    trainer = fit(
        episodes,
        inputs=["observation"],
        outputs=[*heads, "mode:categorical", "grip:binary"],
        relative_to={"flow": "observation[0:2]"},
        **{"chunk": 4, "execute": 2, "ensemble": 0.1, "history": 3, "layers": 2},
        **{
            "flow_units": 16,
            "flow_blocks": 1,
            "flow_steps": 2,
            "updates": 5,
            "val_fraction": 0,
            "learning_rate": 0.02,
        },
    )
    described = assert_alike(trainer, episodes, tmp_path, (*ON_ROBOTS, "savedmodel", "h5"))["litert"]
    assert [(noise["shape"], noise["distribution"]) for noise in described["noise"]] == [
        ([1], "uniform"),
        ([4, 2], "normal"),
    ]
    assert [described["outputs"][0][key] for key in ("chunk", "execute", "ensemble")] == [4, 2, 0.1]


@pytest.mark.long
def test_cameras_of_every_kind_and_every_dtype(fit, tmp_path):
    rng = np.random.default_rng(0)
    kinds = [
        "bool",
        "float16",
        "float64",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    ]
    episodes = [
        {
            "front_rgb": rng.integers(256, size=(9, 40, 30, 3), dtype=np.uint8),
            "front_depth": rng.integers(4000, size=(9, 40, 30), dtype=np.uint16),
            "front_mask": rng.integers(5, size=(9, 40, 30), dtype=np.uint8),
            "wrist": rng.integers(256, size=(9, 3, 32, 32), dtype=np.uint8),
            "cells": rng.integers(6, size=(9, 2, 2), dtype=np.uint8),
            **{f"Obs/{kind}": rng.integers(0, 3, size=(9, 2)).astype(kind) for kind in kinds},
            "obs.bool": rng.normal(size=9).astype(np.float32),
            "action": rng.normal(size=(9, 2)).astype(np.float32),
        }
        for _ in range(3)
    ]
    inputs = [name for name in episodes[0] if name != "action"]
    shape = {"memory": "gru", "history": 2, "image_size": 20, "crop": 0.9, "shift": 1, "jitter": 0.1}
    assert_alike(fit(episodes, inputs=inputs, ids=["cells"], **shape), episodes, tmp_path)


@pytest.mark.long
def test_fields_that_float32_is_too_coarse_for_keep_their_digits(fit, tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        {
            "time": 1.7e9 + rng.normal(size=(20, 2)),
            "nanoseconds": 1_700_000_000_000 + rng.integers(1000, size=20),
            "w": 1 - np.abs(rng.normal(scale=1e-5, size=(20, 1))),
            "joint": (0.5 + rng.normal(scale=1e-4, size=(20, 1))).astype(np.float32),
            "due": 1.7e9 + rng.normal(size=(20, 2)),
        }
        for _ in range(3)
    ]
    trainer = fit(
        episodes,
        inputs=["time", "nanoseconds", "w", "joint"],
        outputs=["due", "soon=due"],
        relative_to={"soon": "time"},
        **{"chunk": 3, "ensemble": 0.1, "memory": "none"},
    )
    assert_alike(trainer, episodes, tmp_path)


@pytest.mark.long
def test_an_encoder_is_attached_to_a_policy_trained_on_embeddings(fit, tmp_path):
    stack = [
        layers.Rescaling(1 / 255),
        layers.Conv2D(4, 3, 2, activation="gelu"),
        layers.BatchNormalization(),
    ]
    keras.Sequential([keras.Input((None, None, 3)), *stack]).save(tmp_path / "backbone.keras")
    rng = np.random.default_rng(0)
    episodes = [
        {"image": rng.integers(256, size=(9, 30, 30, 3), dtype=np.uint8), "action": rng.normal(size=(9, 2))}
        for _ in range(3)
    ]
    flags = [
        "--episodes-dir",
        write_npz(tmp_path / "data", episodes),
        "--encoder",
        tmp_path / "backbone.keras",
    ]
    assert main(["embed", *map(str, flags), "--out", str(tmp_path / "embedded"), "--workers", "0"]) == 0
    described = assert_alike(
        fit(tmp_path / "embedded", memory="none"), episodes, tmp_path, (*ON_ROBOTS, "h5")
    )
    assert described["onnx"]["inputs"][0]["dtype"] == "uint8"
    assert described["onnx"]["state"] == []


def tangled():
    x = keras.Input((None, 3), name="observation")
    twice = layers.LSTM(3, return_sequences=True)
    cells = layers.RNN([layers.LSTMCell(4), layers.GRUCell(3)], return_sequences=True)
    within = layers.TimeDistributed(layers.Bidirectional(layers.GRU(2)))(keras.ops.expand_dims(x, -1))
    parts = [
        twice(twice(x)),
        cells(x),
        within,
        layers.SimpleRNN(2, return_sequences=True)(x, initial_state=x[:, 0, :2]),
    ]
    return keras.Model(x, {"action": layers.Dense(2)(layers.Concatenate()(parts))})


@pytest.mark.long
def test_a_model_of_your_own(fit, tmp_path):
    episodes = random_episodes([12, 9, 7])
    assert_alike(fit(episodes, tangled), episodes, tmp_path, (*ON_ROBOTS, "h5"))


class Delayed(keras.Layer):
    """Each step beside the one before, or beside ones at the start."""

    def call(self, x):
        return keras.ops.concatenate([x, keras.ops.concatenate([x[:, :1] * 0 + 1, x[:, :-1]], 1)], -1)


class Delaying(keras.Layer):
    def build(self, shape):
        self.before = self.add_weight(shape=(1, 1, shape[-1]), initializer="ones", trainable=False)

    def call(self, x):
        both = keras.ops.concatenate([x, self.before], -1)
        self.before.assign(x)
        return both

    def reset_state(self):
        self.before.assign(np.ones(self.before.shape))


def test_a_twin_of_your_own_has_its_state_made_explicit(fit, tmp_path):
    def network(x, delay, stateful):
        memory = layers.GRU(4, return_sequences=True, stateful=stateful, name="memory")
        return keras.Model(x, {"action": layers.Dense(2, name="head")(memory(delay(x)))})

    model = network(keras.Input((None, 3), name="observation"), Delayed(), False)
    twin = network(keras.Input(batch_shape=(1, 1, 3), name="observation"), Delaying(), True)
    episodes = random_episodes([12, 9, 7])
    own = {"Delayed": Delayed, "Delaying": Delaying}
    formats = (*ON_ROBOTS, "savedmodel", "h5")
    assert_alike(fit(episodes, model, twin=twin), episodes, tmp_path, formats, custom_objects=own)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.memory = layers.GRU(2, return_sequences=True)

    def call(self, fields):
        return {"action": self.memory(fields["observation"])}


def test_a_subclassed_model(fit, tmp_path):
    episodes = random_episodes([12, 9, 7])
    assert_alike(
        fit(episodes, Subclassed()), episodes, tmp_path, ["h5"], custom_objects={"Subclassed": Subclassed}
    )


class Gamma(keras.Layer):
    def call(self, x):
        import tensorflow as tf

        return tf.math.digamma(x * x + 1)


def test_an_operation_that_a_runtime_lacks_is_named(fit, tmp_path):
    x = keras.Input((None, 3), name="observation")
    episodes = random_episodes([5, 5])
    run = fit(episodes, keras.Model(x, layers.Dense(2)(Gamma()(x)))).run_dir
    for kind in ON_ROBOTS:
        with pytest.raises(st.StreamtrainError, match="no built-in operator for TensorFlow's Digamma"):
            st.export(
                run, kind, tmp_path / "out", dataset=InMemory(episodes), custom_objects={"Gamma": Gamma}
            )
        assert not (tmp_path / "out").exists()
