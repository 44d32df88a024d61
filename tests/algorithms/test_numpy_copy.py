import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.algorithms.numpy_copy import numpy_copy
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.signature import Signature
from tests.episodes import play, random_episodes

EPISODES = [
    it
    | {"time": 1e9 + it["action"][:, 0].astype(float), "gear": (it["action"] > 1) * 2, "on": it["action"] > 1}
    for it in random_episodes([6, 9, 7])
]


def copy_of(trainer):
    return numpy_copy(trainer.model, Signature.from_json(RunFolder.open(trainer.run_dir).record["signature"]))


@pytest.mark.parametrize(
    ("memory", "output"), [("gru", "action"), ("none", "gear:categorical"), ("none", "on")]
)
def test_the_copy_acts_as_the_policy_does(fit, memory, output):
    settings = {"inputs": ["time", "observation"], "outputs": output, "updates": 5, "learning_rate": 0.05}
    trainer, name = fit(EPISODES, memory=memory, **settings), output.partition(":")[0]
    network, episode = copy_of(trainer), EPISODES[1]
    state = network.start()
    found = [
        network({key: it[step : step + 1] for key, it in episode.items()}, state)[name] for step in range(9)
    ]
    np.testing.assert_allclose(found, play(st.load_policy(trainer.run_dir), episode, name), atol=1e-5)


@pytest.mark.parametrize(
    "layer", [keras.layers.Dense(4, "gelu"), keras.layers.GRU(4, "relu", return_sequences=True)]
)
def test_a_network_with_any_other_layer_has_no_copy(fit, layer):
    inputs = keras.Input((None, 3), name="observation")
    assert (
        copy_of(fit(EPISODES, keras.Model(inputs, keras.layers.Dense(2, name="action")(layer(inputs)))))
        is None
    )
