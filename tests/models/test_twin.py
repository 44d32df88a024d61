import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import streamtrain as st
from streamtrain.models import FrameHistory
from streamtrain.models.binding import own_signature
from streamtrain.models.saving import save_model
from streamtrain.models.twin import parity
from streamtrain.models.twin.policy import TwinPolicy
from tests.episodes import play


def model_of(body, shape=(3,)):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, *shape), name="x")
    return keras.Model(inputs, {"y": layers.Dense(2)(body(inputs))})


def stacked(x):
    for kind in (layers.LSTM, layers.GRU, layers.SimpleRNN):
        x = kind(5, return_sequences=True)(x)
    return x


def nested(x):
    inner = keras.Sequential([keras.Input((None, 3)), layers.GRU(4, return_sequences=True)])
    middle = keras.Input((None, 3))
    return keras.Model(middle, layers.LSTM(4, return_sequences=True)(inner(middle)))(x)


def shared(x):
    layer = layers.LSTM(3, return_sequences=True)
    return layer(layer(x)) + layer(2 * x)


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gru = layers.GRU(3, return_sequences=True)

    def build(self, shape):
        self.gru.build(shape)

    def call(self, x):
        return x + self.gru(x)


def convolutional(x):
    x = layers.ConvLSTM2D(2, 3, return_sequences=True)(FrameHistory(3)(x))
    return layers.TimeDistributed(layers.Flatten())(x)


def within_a_step(x):
    return layers.TimeDistributed(layers.Bidirectional(layers.GRU(2)))(x)


STEPPABLE = {
    "stacked": (stacked, (3,)),
    "nested": (nested, (3,)),
    "shared": (shared, (3,)),
    "cells": (lambda x: layers.RNN([layers.LSTMCell(4), layers.GRUCell(3)], return_sequences=True)(x), (3,)),
    "masked": (lambda x: layers.LSTM(3, return_sequences=True)(layers.Masking()(x)), (3,)),
    "masked to zero": (
        lambda x: layers.GRU(3, return_sequences=True, zero_output_for_mask=True)(layers.Masking()(x)),
        (3,),
    ),
    "custom layer": (lambda x: Block()(x), (3,)),
    "initial state": (lambda x: layers.GRU(3, return_sequences=True)(x, initial_state=x[:, 0]), (3,)),
    "conv lstm and history": (convolutional, (6, 6, 1)),
    "recurrence within a step": (within_a_step, (4, 3)),
}


@pytest.mark.parametrize("kind", STEPPABLE)
def test_the_twin_matches_the_model_and_repeats_after_a_reset(kind):
    body, shape = STEPPABLE[kind]
    model = model_of(body, shape)
    policy = TwinPolicy(st.stateful_twin(model))
    a, b = np.random.default_rng(1).normal(size=(2, 20, *shape)).astype(np.float32)
    a[[0, 4, 5]] = 0
    played = [play(policy, {"x": episode}, "y") for episode in (a, b, a)]
    np.testing.assert_allclose(played[:2], model(np.stack([a, b]))["y"], atol=1e-5)
    np.testing.assert_array_equal(played[0], played[2])


UNSTEPPABLE = {
    "bidirectional": lambda x: layers.Bidirectional(layers.GRU(2, return_sequences=True), name="culprit")(x),
    "backwards": lambda x: layers.LSTM(2, return_sequences=True, go_backwards=True, name="culprit")(x),
    "convolution": lambda x: layers.Conv1D(2, 3, padding="causal", name="culprit")(x),
    "attention": lambda x: layers.Attention(name="culprit")([x, x], use_causal_mask=True),
    "pooling": lambda x: x + layers.GlobalAveragePooling1D(keepdims=True, name="culprit")(x),
    "group norm": lambda x: layers.GroupNormalization(1, name="culprit")(x),
}


@pytest.mark.parametrize("kind", UNSTEPPABLE)
def test_a_model_that_cannot_be_stepped_is_rejected_by_layer_name(kind):
    model = model_of(lambda x: UNSTEPPABLE[kind](layers.GRU(3, return_sequences=True)(x)))
    with pytest.raises(st.StreamtrainError, match=r"layer 'culprit'.*--twin none"):
        st.stateful_twin(model)


def test_a_saved_twin_is_a_stateful_keras_model_with_its_own_weights(tmp_path):
    model = model_of(stacked)
    steps = np.random.default_rng(0).normal(size=(1, 4, 3)).astype(np.float32)
    expected = model(steps)["y"]
    twin = st.stateful_twin(model)
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    save_model(twin, tmp_path / "twin.keras")
    loaded = keras.saving.load_model(tmp_path / "twin.keras")
    for _ in range(2):
        found = [loaded.predict({"x": steps[:, [t]]}, verbose=0)["y"] for t in range(4)]
        np.testing.assert_allclose(np.concatenate(found, axis=1), expected, atol=1e-5)
        loaded.reset_state()
    for train in (lambda: loaded.fit(steps, steps), lambda: loaded.compile("adam", "mse")):
        with pytest.raises(st.StreamtrainError, match="cannot be trained"):
            train()


def test_time_distributed_is_right_in_a_graph_of_unknown_length():
    model = model_of(lambda x: layers.TimeDistributed(layers.Dense(2))(x))
    steps = np.random.default_rng(0).normal(size=(2, 7, 3)).astype(np.float32)
    kernel, bias, last_kernel, last_bias = model.get_weights()
    st.stateful_twin(model)
    found = tf.function(model, input_signature=[tf.TensorSpec((None, None, 3))])(steps)["y"]
    np.testing.assert_allclose(found, (steps @ kernel + bias) @ last_kernel + last_bias, atol=1e-5)


def test_frame_history_repeats_the_first_frame():
    stacked_steps = FrameHistory(3)(np.array([[[1.0], [2.0], [3.0], [4.0]]]))
    assert stacked_steps[0].numpy().tolist() == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]


@pytest.fixture(scope="module")
def policy():
    return TwinPolicy(st.stateful_twin(model_of(lambda x: layers.GRU(2, return_sequences=True)(x))))


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"z": np.zeros(3)}, "lacks 'x'"),
        ({"x": np.zeros((1, 3))}, r"shape \(1, 3\)"),
        ({"x": [0, np.nan, 0]}, "NaN"),
        (np.zeros(3), "takes a dict"),
    ],
)
def test_a_rejected_observation_leaves_the_state_untouched(policy, observation, message):
    policy.reset()
    good = {"x": [1, 2, 3]}
    expected = [policy(good)["y"] for _ in range(2)]
    policy.reset()
    policy(good)
    with pytest.raises(st.StreamtrainError, match=message):
        policy(observation)
    np.testing.assert_array_equal(policy(good)["y"], expected[1])


def test_the_check_never_asks_for_cudnn_whose_products_may_have_fewer_digits():
    inputs = keras.Input((None, 3), name="observation")
    memory = keras.layers.LSTM(2, return_sequences=True)
    model = keras.Model(inputs, memory(inputs))
    signature = own_signature(model)
    memory.use_cudnn = True  # which raises where there is no cuDNN
    for steps in (4, 100):  # eagerly, and traced
        parity.raw_outputs(model, signature, [{"observation": np.ones((steps, 3), np.float32)}])
    assert memory.use_cudnn is True
