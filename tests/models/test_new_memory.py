"""A new memory layer takes one file (toy_memory.py), and the checks run long enough to fill its cache."""

import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.models import FrameHistory
from streamtrain.models.twin import parity
from streamtrain.models.twin.policy import TwinPolicy
from tests.episodes import InMemory, fit_briefly, play, random_episodes
from tests.models.toy_memory import MovingMean

EPISODES = random_episodes([12, 9, 7])  # all far shorter than the cache


class NeverForgets(MovingMean):
    """Its `step` keeps a total of all steps, so it is right until the 65th."""

    def step(self, x, state, started):
        total = state[0] + x
        return total[:, :1] / self.span, [total]


def model_with(layer):
    inputs = keras.Input((None, 3), name="observation")
    return keras.Model(inputs, {"action": keras.layers.Dense(2)(layer(inputs))})


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return fit_briefly(EPISODES, model_with(MovingMean()), run_dir=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("kind", ["litert", "onnx"])
def test_a_new_memory_layer_trains_and_exports(trainer, tmp_path, kind):
    described = st.export(trainer.run_dir, kind, tmp_path, dataset=InMemory(EPISODES))
    assert [part["shape"] for part in described["state"]] == [[64, 3]]
    (episode,) = random_episodes([150], seed=1)
    expected = trainer.model(episode["observation"][None])["action"][0]
    np.testing.assert_allclose(play(st.load_policy(tmp_path), episode), expected, atol=1e-5)


def test_the_twin_check_rejects_a_fault_that_starts_at_step_65(fit, monkeypatch):
    model = model_with(NeverForgets(name="culprit"))
    with pytest.raises(st.StreamtrainError, match=r"layer 'culprit'.*differs"):
        fit(EPISODES, model)
    monkeypatch.setattr(parity, "steps_to_check", lambda model: 64)
    st.stateful_twin(model)  # a check of 64 steps finds nothing


def test_the_export_check_rejects_a_fault_that_starts_at_step_65(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(MovingMean, "step", NeverForgets.step)
    with pytest.raises(st.StreamtrainError, match="does not match the model"):
        st.export(trainer.run_dir, "onnx", tmp_path / "out", dataset=InMemory(EPISODES))


class WithHistory(MovingMean):
    def build(self, input_shape):
        super().build(input_shape)
        self.history = FrameHistory(3)

    def call(self, x):
        return self.history(super().call(x))

    def compute_output_shape(self, input_shape):
        return (*input_shape[:-1], 3 * self.width)

    def step(self, x, state, started):
        mean, state = super().step(x, state, started)
        return self.history(mean), state


def test_a_memory_layer_may_call_another_and_their_spans_add_up():
    model = model_with(WithHistory())
    twin = st.stateful_twin(model)
    assert [tuple(part.shape) for part in TwinPolicy(twin)._state] == [(1, 1), (1, 64, 3), (1, 6)]
    for thorough in (False, True):
        assert max(map(parity.steps_in, parity.probes(model, twin.signature, None, thorough))) > 2 * (64 + 2)
