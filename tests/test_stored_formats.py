"""Runs, exports and episodes from the first release, which every later release must open and resume.

Both fixture folders hold format version 1, as written by that release. Never rewrite them.
"""

import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

import streamtrain as st
from streamtrain.storage.tables import read_csv
from tests.algorithms.toy_envs import Aim, aim_expert, masked_echo
from tests.episodes import play

FIXTURES = Path(__file__).parent / "fixtures"
REGISTERED = (
    "Augment Denormalize Flow FrameHistory Ids Legal Mixture Normalize PerStep Picture Pretrained "
    "StepShape Twin"
)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format_1", tmp_path / "stored")


@pytest.fixture
def extra(tmp_path, monkeypatch):
    """A run stores absolute paths. The fixtures hold relative ones, so that they work anywhere."""
    folder = shutil.copytree(FIXTURES / "format_1_extra", tmp_path / "extra")
    record = folder / "images" / "run.json"
    record.write_text(record.read_text().replace("backbone.keras", str(folder / "backbone.keras")))
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "checkpoint"), [("run", None), ("run", 2), ("litert", None), ("onnx", None)]
)
def test_a_policy_acts_as_when_it_was_stored(stored, name, checkpoint):
    policy = st.load_policy(stored / name, checkpoint=checkpoint, seed=0)
    actions = play(policy, st.open_dataset(stored / "episodes")[0], reset=False)
    np.testing.assert_allclose(actions, json.loads((stored / "actions.json").read_text()), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "checkpoint"),
    [
        *(
            (run, checkpoint)
            for run in ("images", "embedded", "ppo", "dagger")
            for checkpoint in (None, "last")
        ),
        ("h5", None),
        ("savedmodel", None),
    ],
)
def test_an_image_or_online_policy_acts_as_when_it_was_stored(extra, name, checkpoint):
    observations = json.loads((extra / "observations.json").read_text())
    episode = observations.get(name) or st.open_dataset(extra / "episodes")[0]
    actions = play(st.load_policy(extra / name, checkpoint=checkpoint, seed=0), episode, reset=False)
    np.testing.assert_allclose(actions, json.loads((extra / "actions.json").read_text())[name], atol=1e-4)


@pytest.mark.parametrize("name", ["run", "dqn"])
def test_a_run_resumes(stored, name):
    before, shared = read_csv(stored / name / "history.csv"), {"run_dir": stored / name, "resume": True}
    if name == "run":
        st.Trainer(stored / "episodes", epochs=3, **shared).fit()
    else:
        st.dqn(steps=int(before[-1]["steps"]) + 1, **shared)
        assert len(st.open_dataset(stored / name / "replay")) > 4
    assert read_csv(stored / name / "history.csv")[:-1] == before


@pytest.mark.parametrize("name", ["images", "embedded", "ppo", "dagger"])
def test_an_image_or_online_run_resumes(extra, name):
    before, shared = read_csv(extra / name / "history.csv"), {"run_dir": extra / name, "resume": True}
    steps = int(before[-1]["steps"]) + 1
    if name == "ppo":
        st.ppo(masked_echo, steps=steps, **shared)
    elif name == "dagger":
        st.dagger(Aim, aim_expert, steps=steps, **shared)
    else:
        st.Trainer(epochs=3, **shared).fit()
    assert read_csv(extra / name / "history.csv")[:-1] == before


def test_keras_alone_loads_every_model_file_once_the_layers_are_imported(python):
    files = sorted(str(path) for pattern in ("*.keras", "*.h5") for path in FIXTURES.rglob(pattern))
    script = f"""
        import streamtrain.models
        import keras

        found = set()
        for file in {files!r}:
            model = keras.saving.load_model(file)
            found |= {{keras.saving.get_registered_name(type(layer)) for layer in model._flatten_layers()}}
        print(*sorted(name.partition(">")[2] for name in found if name.startswith("streamtrain>")))
    """
    result = python.run("-c", textwrap.dedent(script))
    assert result.stdout.strip() == REGISTERED, result.stderr
