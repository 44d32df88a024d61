"""A new head takes one file (toy_head.py) and one row in the table of heads."""

import json

import numpy as np
import pytest

import streamtrain as st
from streamtrain.data.head_kinds import HEAD_KINDS, HeadKind
from streamtrain.runtime.signature import NoisePort, Signature
from tests.episodes import InMemory, play

ROW = HeadKind("gaussian", "tests.models.toy_head:GaussianHead", noise="normal")


def test_a_new_sampling_head_trains_passes_the_twin_check_and_exports(fit, tmp_path, monkeypatch):
    monkeypatch.setitem(HEAD_KINDS, ROW.name, ROW)
    observations, noise = np.random.default_rng(0).normal(size=(2, 4, 200, 2)).astype(np.float32)
    episodes = [{"observation": x, "action": 5 + x + y / 4} for x, y in zip(observations, noise, strict=True)]
    settings = {"updates": 150, "epoch_updates": 150, "learning_rate": 0.03, "schedule": "cosine"}
    run = fit(episodes, outputs="action:gaussian", memory="none", units=32, dense=0, **settings).run_dir
    assert json.loads((run / "run.json").read_text())["twin"] == "checked"
    still = {"observation": np.full((200, 2), 0.5)}
    actions = play(st.load_policy(run, seed=0), still)
    np.testing.assert_allclose(actions.mean(axis=0), 5.5, atol=0.15)
    np.testing.assert_allclose(actions.std(axis=0), 0.25, atol=0.08)

    st.export(run, "onnx", tmp_path / "out", dataset=InMemory(episodes))
    monkeypatch.delitem(HEAD_KINDS, ROW.name)  # a robot does not have the table
    np.testing.assert_allclose(play(st.load_policy(tmp_path / "out", seed=0), still), actions, atol=1e-4)


@pytest.mark.parametrize(
    ("head", "noise"), [("flow", [((4, 2), "normal")]), ("mixture", [((1,), "uniform")]), ("mse", [])]
)
def test_a_signature_from_the_first_release_takes_its_noise_from_the_name_of_the_head(head, noise):
    port = {"name": "a", "shape": [2], "dtype": "float32", "head": head, "key": "a", "chunk": 4}
    signature = Signature.from_json({"inputs": [], "outputs": [port]})
    assert signature.noise == tuple(NoisePort("a (noise)", *parts) for parts in noise)
    assert "noise_shape" not in signature.to_json()["outputs"][0]
