import functools
import hashlib
import json
import runpy
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.errors import StreamtrainWarning
from streamtrain.exporting import graph
from streamtrain.models.layers.core import Normalize
from streamtrain.training import saved_models
from tests.episodes import play, random_episodes, run_command, run_script, write_npz

# Far from zero, so that a lost or rounded mean shows.
EPISODES = [{**it, "observation": it["observation"] + 300.37} for it in random_episodes([150, 40, 30, 20])]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    settings = {"workers": 0, "units": 48, "dense": 48, "window": 20, "updates": 20, "epoch_updates": 20}
    settings |= {"checkpoint_every": 10, "keep_checkpoints": 30}
    return st.Trainer(write_npz(folder / "data", EPISODES), run_dir=folder / "run", **settings).fit()


@pytest.fixture(scope="module")
def command(run):
    """The result of the real command, run inside the empty folder that it exports to."""
    (run.parent / "litert").mkdir()
    return run_command("export", run, "--format", "litert", "--out", ".", cwd=run.parent / "litert")


@pytest.fixture(scope="module")
def litert(run, command):
    assert command.returncode == 0, command.stderr
    return run.parent / "litert"


@functools.cache
def sequence_model(run):
    model, spec = keras.saving.load_model(run / "model.keras"), tf.TensorSpec((None, 3))
    return tf.function(lambda rows: model({"observation": rows[None]})["action"][0], [spec], autograph=False)


def by_the_model(run, episode):
    return sequence_model(run)(episode["observation"]).numpy()


def test_the_command_says_what_it_checked_and_nothing_else(command, litert):
    assert command.returncode == 0 and command.stderr.splitlines() == [
        "converting to litert, and checking the result",
        "warning: these weights have failed their verdict, so do not run them on a robot",
    ]
    assert "210 real steps and 3 reset(s)" in command.stdout
    assert sorted(path.name for path in litert.iterdir()) == ["policy.json", "policy.tflite", "runner.py"]


def test_load_policy_carries_state_and_normalises_without_tensorflow(run, litert, tmp_path):
    long = {"observation": np.tile(EPISODES[0]["observation"], (2, 1))}
    np.save(tmp_path / "given.npy", long["observation"])
    shutil.copytree(litert, tmp_path / "moved")
    source = """
        import sys, numpy as np, streamtrain as st
        policy = st.load_policy("moved")
        np.save("found.npy", [policy({"observation": row})["action"] for row in np.load("given.npy")])
        assert not {"tensorflow", "keras"} & set(sys.modules)
    """
    assert (result := run_script(tmp_path, source)).returncode == 0, result.stderr
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), by_the_model(run, long), atol=1e-5)


def test_the_description_is_enough_to_drive_the_model(run, litert):
    described = json.loads((litert / "policy.json").read_text())
    content = (litert / described["model"]).read_bytes()
    assert all(code.customCode is None for code in schema.ModelT.InitFromPackedBuf(content).operatorCodes)
    step = Interpreter(model_content=content).get_signature_runner()
    (source,), (output,) = described["inputs"], described["outputs"]
    state = {part["tensor"]: np.zeros([1, *part["shape"]], part["dtype"]) for part in described["state"]}
    for row, expected in zip(EPISODES[1]["observation"], by_the_model(run, EPISODES[1]), strict=True):
        results = step(**{source["tensor"]: row[None]}, **state)
        state = {part["tensor"]: results[part["next"]] for part in described["state"]}
        np.testing.assert_allclose(results[output["tensor"]][0], expected, atol=1e-5)
    assert [part["shape"] for part in described["state"]] == [[48], [48]]
    assert described["origin"]["update"] == 20


def test_policies_share_no_state_and_a_rejected_step_changes_none(litert):
    expected = play(st.load_policy(litert), EPISODES[1])
    first, second = st.load_policy(litert), st.load_policy(litert)
    kept = []
    for row in EPISODES[1]["observation"]:
        kept.append(first({"observation": row})["action"])
        second({"observation": -row})
        for bad, message in (
            ({}, "lacks"),
            ({"observation": row[:2]}, "shape"),
            ({"observation": row * np.nan}, "NaN"),
        ):
            with pytest.raises(st.StreamtrainError, match=message):
                first(bad)
    np.testing.assert_array_equal(kept, expected)


def test_any_checkpoint_exports_and_its_model_is_loaded_once(run, tmp_path, monkeypatch):
    loaded, load = [], saved_models.load_model
    monkeypatch.setattr(
        saved_models, "load_model", lambda path, *rest: loaded.append(path) or load(path, *rest)
    )
    assert st.export(run, "onnx", tmp_path / "out", checkpoint=10)["origin"]["update"] == 10
    assert len(loaded) == 1
    found = play(st.load_policy(tmp_path / "out"), EPISODES[2])
    np.testing.assert_allclose(found, play(st.load_policy(run, checkpoint=10), EPISODES[2]), atol=1e-5)
    assert np.abs(found - by_the_model(run, EPISODES[2])).max() > 0.01


@pytest.mark.parametrize(("weights", "size", "error"), [("float16", 0.62, 0.003), ("int8", 0.45, 0.06)])
def test_smaller_weights_come_with_their_true_error(run, litert, tmp_path, weights, size, error, capsys):
    assert (
        main(["export", str(run), "--format", "litert", "--quantize", weights, "--out", str(tmp_path)]) == 0
    )
    assert (tmp_path / "policy.tflite").stat().st_size < size * (litert / "policy.tflite").stat().st_size
    policy = st.load_policy(tmp_path)
    worst = max(np.abs(play(policy, it) - by_the_model(run, it))[:120].max() for it in EPISODES)
    assert 1e-5 < worst < error
    described = json.loads((tmp_path / "policy.json").read_text())
    assert described["check"]["errors"]["action"]["largest"] == pytest.approx(worst, rel=0.01)
    assert f"at most {worst:.2g}" in capsys.readouterr().out


def test_h5_files_open_in_keras(run, tmp_path):
    st.export(run, "h5", tmp_path / "out")
    model, twin = (keras.saving.load_model(tmp_path / "out" / name) for name in ("model.h5", "twin.h5"))
    rows, expected = EPISODES[3]["observation"], by_the_model(run, EPISODES[3])
    np.testing.assert_allclose(model({"observation": rows[None]})["action"][0], expected, atol=1e-6)
    steps = [twin({"observation": row[None, None]})["action"][0, 0] for row in rows]
    np.testing.assert_allclose(steps, expected, atol=1e-5)
    (tmp_path / "out" / "twin.h5").write_bytes(b"cut short")
    with pytest.raises(st.StreamtrainError, match="not the file that was exported"):
        st.load_policy(tmp_path / "out")


@pytest.mark.parametrize("lost", ["state", "normalisation"])
def test_a_faulty_conversion_is_an_error_and_leaves_no_folder(run, tmp_path, monkeypatch, lost):
    correct = graph._step

    def faulty(twin, given, state, *rest):
        with monkeypatch.context() as patch:
            if lost == "normalisation":
                patch.setattr(Normalize, "call", lambda layer, inputs: inputs)
            return correct(twin, given, [part * float(lost != "state") for part in state], *rest)

    monkeypatch.setattr(graph, "_step", faulty)
    with pytest.raises(st.StreamtrainError, match=r"does not match the model.*'action' differs"):
        st.export(run, "onnx", tmp_path / "deep" / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_run_without_its_episodes_is_checked_on_random_inputs(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "run")
    (moved / "run.json").write_text((run / "run.json").read_text().replace("/data", "/gone"))
    with pytest.warns(StreamtrainWarning, match="random inputs.*gone"):
        check = st.export(moved, "onnx", tmp_path / "out")["check"]
    assert (check["steps"], check["episodes"], check["real"]) == (200, 2, False)
    other = write_npz(tmp_path / "other", [{"observation": np.zeros((5, 4)), "action": np.zeros(5)}])
    with pytest.raises(st.StreamtrainError, match=r"episode_0.*has shape \(4,\)"):
        st.export(moved, "onnx", tmp_path / "rejected", dataset=other)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format", "tflite"], "unknown format 'tflite'"),
        (["--format", "onnx", "--quantize", "int8"], "needs --format litert"),
        (["--format", "onnx", "--checkpoint", "70"], "no checkpoint '70'"),
        (["--format", "onnx", "--out", "."], "is not empty"),
    ],
)
def test_bad_flags_are_rejected(run, tmp_path, monkeypatch, flags, message, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").touch()
    assert main(["export", str(run), "--out", "out", *flags]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("policy.tflite", lambda content: content[:-100], "not the file that was exported"),
        ("policy.tflite", None, "cannot read .*policy.tflite"),
        ("policy.json", lambda content: content[:-100], "damaged"),
        ("policy.json", lambda content: content.replace(b'"state"', b'"stats"'), "damaged"),
        ("policy.json", lambda content: content.replace(b'"litert"', b'"rknn"'), "format 'rknn'"),
        ("policy.json", None, "nor the folder of an export"),
        (
            "policy.json",
            lambda content: content.replace(b'"format_version": 1', b'"format_version": 99'),
            "version 99",
        ),
    ],
)
def test_a_damaged_copy_is_rejected(litert, tmp_path, name, change, message):
    copy = shutil.copytree(litert, tmp_path / "copy")
    (copy / name).write_bytes(change((copy / name).read_bytes())) if change else (copy / name).unlink()
    with pytest.raises(st.StreamtrainError, match=message):
        st.load_policy(copy)


def test_the_model_is_hashed_once_on_loading(litert, monkeypatch):
    hashed, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda content: hashed.append(content) or sha256(content))
    st.load_policy(litert)
    assert hashed == [(litert / "policy.tflite").read_bytes()]


def test_the_runner_rejects_a_bad_seed_or_count_of_threads(litert):
    runner = runpy.run_path(str(litert / "runner.py"))
    with pytest.raises(runner["StreamtrainError"], match=r"`threads` .* at least 1, not 0"):
        runner["load_policy"](litert, threads=0)
    policy, step = runner["load_policy"](litert), {"observation": EPISODES[1]["observation"][0]}
    expected = [policy(step)["action"] for _ in range(2)][1]
    policy.reset()
    policy(step)
    for seed in (-1, 0.5):
        with pytest.raises(runner["StreamtrainError"], match=f"`seed` .* at least 0, not {seed}"):
            policy.reset(seed)
    np.testing.assert_array_equal(policy(step)["action"], expected)


def test_the_runner_is_valid_python_3_10(litert):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--target-version", "py310"]
    result = subprocess.run([*command, "--select", "F", litert / "runner.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_an_export_is_rolled_out_with_the_definitions_of_its_run(fit, tmp_path):
    episodes = [
        {"observation": np.tile(it["observation"], 2)[:, :4], "action": np.int64(it["action"][:, 0] > 1)}
        for it in random_episodes([50] * 3)
    ]
    swapped = {"state": "observation[2:4],observation[0:2]"}
    data = write_npz(tmp_path / "data", episodes)
    run = fit(
        data,
        define=swapped,
        inputs=["state"],
        memory="none",
        updates=30,
        epoch_updates=30,
        learning_rate=0.05,
    ).run_dir
    st.export(run, "onnx", tmp_path / "out")
    results = [st.rollout(path, "CartPole-v1", episodes=5, workers=0) for path in (run, tmp_path / "out")]
    assert results[0] == results[1]
