"""What the first release stored. Every later one must open it whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamtrain as st
from streamtrain.runs.files import read_csv
from tests.episodes import play


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures" / "format_1", tmp_path / "stored")


@pytest.mark.parametrize(
    ("name", "checkpoint"), [("run", None), ("run", 2), ("litert", None), ("onnx", None)]
)
def test_a_policy_acts_as_it_did(stored, name, checkpoint):
    policy = st.load_policy(stored / name, checkpoint=checkpoint, seed=0)
    actions = play(policy, st.open_dataset(stored / "episodes")[0], reset=False)
    np.testing.assert_allclose(actions, json.loads((stored / "actions.json").read_text()), atol=1e-4)


@pytest.mark.parametrize("name", ["run", "dqn"])
def test_a_run_trains_on(stored, name):
    before, shared = read_csv(stored / name / "history.csv"), {"run_dir": stored / name, "resume": True}
    if name == "run":
        st.Trainer(stored / "episodes", epochs=3, **shared).fit()
    else:
        st.dqn(steps=int(before[-1]["steps"]) + 1, **shared)
        assert len(st.open_dataset(stored / name / "replay")) > 4
    assert read_csv(stored / name / "history.csv")[:-1] == before
