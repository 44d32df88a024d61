"""Train a Keras model of your own.

    streamtrain fit --episodes-dir EPISODES --model examples/own_model.py:residual_gru

or from Python: `st.Trainer("EPISODES", model=residual_gru).fit()`.
"""

import keras
from keras import layers

from streamtrain.models import Blueprint


def residual_gru(blueprint: Blueprint) -> keras.Model:
    """A model for any dataset. The blueprint supplies normalised inputs, and heads in the data's units."""
    parts = list(blueprint.vectors.values())
    for frames in blueprint.pictures.values():
        encoder = keras.Sequential([layers.Conv2D(16, 4, 4, activation="relu"), layers.GlobalMaxPooling2D()])
        parts.append(layers.TimeDistributed(encoder)(frames))
    features = layers.Dense(64, activation="relu")(layers.Concatenate()(parts))
    for _ in range(2):
        features = layers.LayerNormalization()(features + layers.GRU(64, return_sequences=True)(features))
    return blueprint.model(features)


def plain_lstm() -> keras.Model:
    """A plain Keras model, for episodes with `observation` [T, 2] and `action` [T, 2].

    Its inputs and outputs are named after the fields, so no flag has to name them again.
    """
    observation = keras.Input((None, 2), name="observation")
    features = layers.LSTM(32, return_sequences=True)(observation)
    return keras.Model(observation, layers.Dense(2, name="action")(features))
