"""Runs, exports and episodes as each release stored them, which every later release must open and resume.

`format_1` and `format_1_extra` are from the first release. `format_3` is a run of the automatic recipe on ROS
bags, with text and a transformer, and its export. `format_3_camera` is one with a camera, rotations and
a tiny sentence encoder of random weights. Never rewrite them.
"""

import importlib
import json
import shutil
import textwrap
from pathlib import Path

import keras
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
LATER_REGISTERED = (
    "ActionDecoder Denoiser Denormalize FrameHistory Normalize TransformerBlock Twin Whiten Words"
)
CAMERA_REGISTERED = (
    "ActionDecoder Augment ColourContrast Denoiser Denormalize Film HideText Keypoints Normalize "
    "OptionalTextModel PerStep Picture Rotations SentenceNoise StateDropout Twin Whiten"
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


@pytest.fixture
def third(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES / "format_3", tmp_path / "third"))
    return folder


@pytest.mark.parametrize(("name", "checkpoint"), [("run", None), ("run", 4), ("onnx", None)])
def test_a_policy_from_bags_acts_as_when_it_was_stored(third, name, checkpoint):
    policy, episode = st.load_policy(name, checkpoint=checkpoint, seed=0), st.open_dataset("bags")[0]
    actions = play(
        policy, episode | {"arm": episode["joint_states/position"][:, :2]}, "cmd_vel/linear", False
    )
    np.testing.assert_allclose(actions, json.loads((third / "actions.json").read_text())[name], atol=1e-4)
    inputs = st.RosInputs(policy)
    assert sorted(inputs.topics) == ["/instruction", "/joint_states"] and inputs.clock == "/cmd_vel"


def test_a_run_from_bags_resumes(third):
    before = read_csv(third / "run" / "history.csv")
    st.Trainer(run_dir="run", resume=True, updates=5).fit()
    assert read_csv(third / "run" / "history.csv")[:-1] == before


@pytest.fixture
def camera(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES / "format_3_camera", tmp_path / "camera"))
    return folder


@pytest.mark.parametrize(("name", "checkpoint"), [("run", None), ("run", 4), ("litert", None)])
def test_a_policy_with_a_camera_and_a_sentence_encoder_acts_as_when_it_was_stored(camera, name, checkpoint):
    policy, episode = st.load_policy(name, checkpoint=checkpoint, seed=0), st.open_dataset("episodes")[1]
    defined = {"pose": episode["state"][:, :6]} if name == "run" else {}  # the export takes raw fields
    expected = json.loads((camera / "actions.json").read_text())[name]
    np.testing.assert_allclose(play(policy, episode | defined, reset=False), expected, atol=1e-4)


def test_a_run_with_a_camera_and_a_sentence_encoder_resumes(camera):
    before = read_csv(camera / "run" / "history.csv")
    st.Trainer(run_dir="run", resume=True, updates=5).fit()
    assert read_csv(camera / "run" / "history.csv")[:-1] == before


def test_every_registered_layer_is_in_a_fixture():
    importlib.import_module("streamtrain.models")
    ours = {
        it.__name__
        for it in keras.saving.get_custom_objects().values()
        if it.__module__.startswith("streamtrain.")
    }
    assert ours == {*REGISTERED.split(), *LATER_REGISTERED.split(), *CAMERA_REGISTERED.split()}


@pytest.mark.parametrize(
    ("folders", "layers"),
    [("format_1*", REGISTERED), ("format_3", LATER_REGISTERED), ("format_3_camera", CAMERA_REGISTERED)],
)
def test_keras_alone_loads_every_model_file_once_the_layers_are_imported(python, folders, layers):
    files = sorted(str(path) for kind in ("keras", "h5") for path in FIXTURES.glob(f"{folders}/**/*.{kind}"))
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
    assert result.stdout.strip() == layers, result.stderr
