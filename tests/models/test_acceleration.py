from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import streamtrain as st
from streamtrain.models import PerStep, acceleration
from streamtrain.models.acceleration import accelerated
from tests.episodes import random_episodes


def gradients(model, context, *batches):
    """The outputs and every gradient, for each batch, from one trace."""

    @tf.function(input_signature=[tf.TensorSpec(model.input.shape)], autograph=False)
    def run(inputs):
        with tf.GradientTape() as tape, context:
            tape.watch(inputs)
            outputs = tf.cast(model(inputs, training=True), tf.float32)
            loss = tf.reduce_sum(tf.square(outputs - 1))
        return [outputs, *tape.gradient(loss, [inputs, *model.trainable_variables])]

    return [part.numpy() for batch in batches for part in run(batch)]


def network(shape, *middle):
    keras.utils.set_random_seed(0)
    features = inputs = keras.Input((None, *shape))
    for layer in middle:
        features = layer(features)
    model = keras.Model(inputs, layers.Dense(2)(features))
    rng = np.random.default_rng(0)
    model.set_weights([weight + rng.normal(0, 0.05, weight.shape) for weight in model.get_weights()])
    return model


def worst_difference(found, expected):
    return max(np.abs(a - b).max() / max(np.abs(b).max(), 1e-9) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_fused_kernels_match_the_outputs_and_gradients_of_keras_with_and_without_xla(kind, monkeypatch):
    used, recur = [], acceleration.recur
    monkeypatch.setattr(acceleration, "recur", lambda *arguments: used.append(1) or recur(*arguments))
    model = network((3,), kind(5, return_sequences=True), kind(4, return_sequences=True))
    batches = [
        np.random.default_rng(1).normal(size=(b, t, 3)).astype("f") for b, t in ((3, 21), (3, 8), (1, 1))
    ]
    expected = gradients(model, nullcontext(), *batches)
    for chunk in (0, 8):
        used.clear()
        found = gradients(model, accelerated(model, "float32", chunk), *batches)
        assert len(used) == 2
        assert worst_difference(found, expected) < 2e-5


def test_unusual_layers_and_gpus_keep_the_built_in_kernel(monkeypatch):
    monkeypatch.setattr(acceleration, "recur", None)
    batch = np.zeros((1, 3, 3), "f")
    for middle in (
        [layers.GRU(2, return_sequences=True, reset_after=False)],
        [layers.LSTM(2, return_sequences=True, activation="relu")],
        [layers.Masking(), layers.LSTM(2, return_sequences=True)],
    ):
        model = network((3,), *middle)
        np.testing.assert_allclose(
            gradients(model, accelerated(model, "float32", 0), batch)[0], model(batch), 1e-5
        )
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    model = network((3,), layers.LSTM(2, return_sequences=True))
    np.testing.assert_allclose(
        gradients(model, accelerated(model, "float32", 0), batch)[0], model(batch), 1e-5
    )


def test_bfloat16_gradients_stay_close_over_many_steps():
    """Summing a bias's gradient in bfloat16 would stall at 256 terms."""
    encoder = keras.Sequential([layers.Conv2D(4, 3, activation="tanh"), layers.Flatten(), layers.Dense(8)])
    model = network(
        (8, 8, 3), PerStep(encoder), layers.Dense(8, "tanh"), layers.LSTM(4, return_sequences=True)
    )
    batch = np.random.default_rng(1).random((16, 100, 8, 8, 3), np.float32)
    found = gradients(model, accelerated(model, "bfloat16", 0), batch)
    assert 1e-5 < worst_difference(found, gradients(model, nullcontext(), batch)) < 0.05


def test_a_run_in_bfloat16_learns_and_leaves_a_float32_twin(fit):
    trainer = fit(
        random_episodes([20] * 6), precision="bfloat16", updates=60, learning_rate=0.03, by_length=True
    )
    assert trainer.history[-1]["val_loss"] < trainer.history[0]["val_loss"] / 4
    assert {layer.compute_dtype for layer in trainer.twin.model.layers} == {"float32"}


def test_a_twin_never_convolves_a_batch_of_one(monkeypatch):
    frames = keras.Input((None, 8, 8, 3))
    encoder = keras.Sequential([keras.layers.Conv2D(2, 3), keras.layers.Flatten()])
    twin = st.stateful_twin(keras.Model(frames, keras.layers.TimeDistributed(encoder)(frames)))
    batches, convolve = [], keras.layers.Conv2D.convolution_op
    monkeypatch.setattr(
        keras.layers.Conv2D,
        "convolution_op",
        lambda self, x, kernel: (batches.append(len(x)), convolve(self, x, kernel))[1],
    )
    (port,) = twin.signature.inputs
    for count in (1, 3):
        (actions,) = twin._step({port.name: tf.zeros((count, 8, 8, 3))}, None).actions.values()
        assert actions.shape == (count, 72)
    assert batches == [2, 3]
