"""Exports with limits, plans and raw fields, of an arm with every kind of column."""

import copy
import json
import os
import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.errors import StreamtrainWarning
from streamtrain.models.twin import actions
from streamtrain.runtime.policy import draw_noise, noise_generator
from tests.arm import HEADING, JOINTS, ROTATION, arm_episodes
from tests.episodes import InMemory, play, random_episodes, write_npz
from tests.processes import serving

EPISODES = arm_episodes()
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Barely trained, so that its commands jump."""
    folder = tmp_path_factory.mktemp("arm")
    settings = {"recipe": "auto", "updates": 30, "chunk": 6, "execute": 3, "rate": 25, "workers": 0}
    settings |= {"outputs": ["action:flow"], "flow_units": 16, "flow_blocks": 1, "flow_steps": 2}
    return st.Trainer(write_npz(folder / "data", EPISODES), run_dir=folder / "run", **settings).fit()


@pytest.fixture(scope="module")
def exported(run):
    def exported(kind):
        if not (run.parent / kind).exists():
            st.export(run, kind, run.parent / kind)
        return run.parent / kind

    return exported


def commands(policy, rows):
    policy.reset(3)
    steps = [
        (policy({"state": row})["action"], policy.limited.get("action", np.zeros(9, bool))) for row in rows
    ]
    return map(np.array, zip(*steps, strict=True))


@pytest.mark.parametrize(
    "kind", ["onnx", *(pytest.param(it, marks=pytest.mark.long) for it in ("litert", "savedmodel", "h5"))]
)
def test_commands_keep_the_demonstrated_pace_from_the_state_on(run, exported, kind):
    rows, policy = EPISODES[0]["state"], st.load_policy(exported(kind))
    found, limited = commands(policy, rows)
    free, _ = commands(st.load_policy(run), rows)
    largest = 1.25 * np.max(
        [np.abs(np.diff(it["action"][:, JOINTS], axis=0)) for it in EPISODES], axis=(0, 1)
    )
    moves, free_moves = (
        np.abs(np.diff([rows[0, [3, 4, 1]], *it[:, JOINTS]], axis=0)) for it in (found, free)
    )
    assert (moves <= largest + 1e-4).all() and not (free_moves <= largest).all()
    assert np.abs((np.diff(found[:, HEADING]) + 180) % 360 - 180).max() <= 1.25 * 2.4 + 1e-3
    np.testing.assert_allclose(np.linalg.norm(found[:, ROTATION], axis=1), 1, atol=1e-5)
    assert limited[np.abs(found - free) > 1e-2].all() and (np.abs(found - free)[~limited] < 1e-2).all()
    for own, theirs in zip((found, limited), commands(st.load_policy(run, limits="data"), rows), strict=True):
        np.testing.assert_allclose(own, theirs, atol=2e-3)
    policy.reset(3)
    np.testing.assert_allclose(policy.plan({"state": rows[0]})["action"][:3], found[:3], atol=2e-3)


def test_steps_that_are_only_observed_leave_the_first_command_at_the_state(run, exported):
    step = {"state": EPISODES[0]["state"][0]}
    for policy in (st.load_policy(exported("onnx")), st.load_policy(run, limits="data")):
        for act in (lambda: policy(step)["action"], lambda: policy.plan(step)["action"][0]):  # noqa: B023
            policy.reset(0)
            for _ in range(20):
                policy.observe(step)
            moves = np.abs(act()[JOINTS] - step["state"][[3, 4, 1]])
            assert (moves <= np.array(policy.signature.outputs[0].limits.step[JOINTS]) + 1e-4).all()


def test_an_export_of_the_first_release_is_taken_to_remember_and_has_no_plans():
    policy = st.load_policy(FIXTURES / "format_1" / "onnx")
    assert policy.signature.remembers
    with pytest.raises(st.StreamtrainError, match="Export its run again"):
        policy.plan({it.name: np.ones(it.shape, it.dtype) for it in policy.signature.inputs})


def test_a_state_in_the_wrong_unit_is_named_and_commands_stay_in_range(exported):
    policy = st.load_policy(exported("onnx"))
    with pytest.warns(StreamtrainWarning, match=r"state\[\d\] is .*millimetres") as caught:
        found, _ = commands(policy, EPISODES[0]["state"] * 1000)
    assert len(caught) == 1 and 35 < found[:, JOINTS].min() < found[:, JOINTS].max() < 165
    with pytest.raises(st.StreamtrainError, match="far outside"):
        st.load_policy(exported("onnx"), strict=True)({"state": EPISODES[0]["state"][0] * 1000})


def test_the_description_holds_the_rate_and_the_ranges(exported):
    described = json.loads((exported("onnx") / "policy.json").read_text(), parse_constant=pytest.fail)
    signature = st.load_policy(exported("onnx")).signature
    assert (described["format_version"], described["rate"], signature.rate, signature.remembers) == (
        1,
        25,
        25,
        True,
    )
    assert (
        described["inputs"][0]["high"] == list(signature.inputs[0].high) and signature.inputs[0].low[0] == 0
    )
    assert described["outputs"][0]["high"][8] == signature.outputs[0].high[8] == pytest.approx(0.04)


@pytest.mark.filterwarnings("ignore:these weights have failed their verdict")
@pytest.mark.filterwarnings("error::streamtrain.errors.StreamtrainWarning")
def test_only_steps_that_take_a_chunk_run_the_whole_model(run, exported):
    rows = EPISODES[1]["state"][:12]
    for policy in (st.load_policy(run), st.load_policy(exported("onnx"))):
        policy._warned.add("state")
        expected, _ = commands(policy, rows)
        runs, whole = [], policy._whole
        policy._whole = lambda *given, runs=runs, whole=whole: runs.append(1) or whole(*given)
        np.testing.assert_array_equal(next(commands(policy, rows)), expected)
        assert len(runs) == 4
    policy = st.load_policy(run, seed=3)
    planned = [
        policy.observe({"state": it}) if step % 3 else policy.plan({"state": it})["action"]
        for step, it in enumerate(rows)
    ]
    assert planned[0].shape == (6, 9)
    np.testing.assert_allclose(
        np.concatenate([it[:3] for it in planned[::3]]), next(commands(policy, rows)), atol=1e-4
    )
    sizes = [(exported("onnx") / name).stat().st_size for name in ("between.onnx", "policy.onnx")]
    assert sizes[0] < sizes[1] / 2


@pytest.mark.long
def test_a_fault_in_the_model_between_chunks_fails_the_check(run, tmp_path, monkeypatch):
    execute = actions._execute

    def faulty(port, chunk, state):
        return execute(port, chunk, state if chunk is not None else [state[0] * 0.9, *state[1:]])

    monkeypatch.setattr(actions, "_execute", faulty)
    with pytest.raises(st.StreamtrainError, match="does not match the model"):
        st.export(run, "onnx", tmp_path / "out", limits="none")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["litert", "onnx", "h5"])
def test_a_file_of_limits_for_float64_commands_and_raw_fields(fit, tmp_path, capsys, kind):
    episodes = [it | {"action": it["action"].astype(np.float64) + 1e9} for it in random_episodes([40] * 3)]
    define = {"observation": "observation[2],observation[0:2]"}
    run = fit(
        write_npz(tmp_path / "data", episodes), define=define, chunk=2, updates=40, learning_rate=0.05
    ).run_dir
    (tmp_path / "limits.yaml").write_text("high: 1000000000.5\nstep: 0.25")
    flags = [
        "--format",
        kind,
        "--out",
        tmp_path / "out",
        "--raw-fields",
        "--limits",
        tmp_path / "limits.yaml",
    ]
    assert main(["export", str(run), *map(str, flags)]) == 0
    assert "(the policy does this)" in capsys.readouterr().out
    found = play(st.load_policy(tmp_path / "out"), episodes[0]) - 1e9
    defined = {"observation": episodes[0]["observation"][:, [2, 0, 1]]}
    expected = play(st.load_policy(run, limits=tmp_path / "limits.yaml"), defined) - 1e9
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert found.max() == 0.5 and np.abs(np.diff(found, axis=0)).max() == pytest.approx(0.25, abs=1e-4)
    if kind == "h5":
        twin = keras.saving.load_model(tmp_path / "out" / "twin.h5")
        assert set(twin({"observation": defined["observation"][None, :1]})) == {"action", "action (limited)"}


@pytest.mark.long
def test_frames_are_needed_only_for_a_new_chunk_and_may_have_another_size(fit, tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        it | {"camera": rng.integers(256, size=(9, 24, 32, 3), dtype=np.uint8)}
        for it in random_episodes([9] * 3)
    ]
    run = fit(episodes, inputs=["observation", "camera"], memory="none", chunk=4, image_size=16).run_dir
    assert st.export(run, "litert", tmp_path / "out", dataset=InMemory(episodes))["between"]["tensors"] == [
        "state_0",
        "state_1",
    ]
    larger = episodes[0] | {"camera": episodes[0]["camera"].repeat(2, 1).repeat(2, 2)[..., ::-1]}
    found = play(st.load_policy(tmp_path / "out", bgr=True), larger)
    np.testing.assert_allclose(found, play(st.load_policy(run), episodes[0]), atol=1e-4)


def test_a_run_of_the_first_release_has_no_demonstrated_limits():
    with pytest.raises(st.StreamtrainError, match="does not store how its demonstrations moved"):
        st.load_policy(FIXTURES / "format_1" / "run", limits="data")
    with pytest.raises(st.StreamtrainError, match="only for a run folder"):
        st.load_policy(FIXTURES / "format_1" / "onnx", limits="data")


def damaged_forms(value):
    """Every form of a JSON value in which one entry is missing or is of another type."""
    for key in value if isinstance(value, dict) else range(len(value))[:2] if isinstance(value, list) else ():
        for other in (..., None, "x", *damaged_forms(value[key])):
            changed = copy.copy(value)
            changed.pop(key) if other is ... else changed.__setitem__(key, other)
            yield changed


@pytest.mark.parametrize("kind", ["new", "onnx", "litert"])
def test_a_damaged_description_is_a_clear_error_or_changes_nothing(exported, tmp_path, kind):
    folder = shutil.copytree(
        exported("onnx") if kind == "new" else FIXTURES / "format_1" / kind, tmp_path / "copy"
    )

    def outputs():
        policy = st.load_policy(folder, seed=0)
        policy._warned.add("state")
        step = {it.name: np.ones(it.shape, it.dtype) for it in policy.signature.inputs}
        return [[np.asarray(it).tolist() for it in policy(step).values()] for _ in range(3)]

    expected, rejected = outputs(), 0
    for form in list(damaged_forms(json.loads((folder / "policy.json").read_text()))):
        (folder / "policy.json").write_text(json.dumps(form))
        try:
            found = outputs()
        except st.StreamtrainError as error:
            assert str(folder) in str(error)
            rejected += 1
        else:
            assert found == expected or len(form["outputs"]) < len(expected[0]), form
    assert rejected > 50


@pytest.mark.long
def test_the_cpp_example_gives_what_python_does(exported, tmp_path):
    if not (prefix := os.environ.get("STREAMTRAIN_ONNXRUNTIME")):
        pytest.skip("STREAMTRAIN_ONNXRUNTIME is not set")
    source = Path(__file__).parents[2] / "examples" / "step_policy.cpp"
    headers = [f"-isystem{prefix}/include{it}" for it in ("", "/onnxruntime", "/onnxruntime/core/session")]
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime"]
    subprocess.run(
        ["g++", "-std=c++17", "-Wall", "-Werror", source, *headers, *libraries, "-o", tmp_path / "step"],
        check=True,
    )
    policy, lines, expected = st.load_policy(exported("onnx")), [], []
    for episode in EPISODES[:2]:
        expected.append(np.hstack(list(commands(policy, episode["state"]))))
        rng = noise_generator(3)
        for row in episode["state"]:
            given = {"state": row, **draw_noise(policy.signature, rng)}
            lines.append(json.dumps({name: it.ravel().tolist() for name, it in given.items()}))
        lines.append("")
    done = subprocess.run(
        [tmp_path / "step", exported("onnx")], input="\n".join(lines), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = [it["action"] + it["action (limited)"] for it in map(json.loads, done.stdout.splitlines())]
    np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-3)


def test_the_export_of_a_policy_that_failed_its_verdict_says_so(fit, tmp_path):
    episodes = [
        {"observation": it, "action": np.roll(it, 3, 0)}
        for it in np.random.default_rng(0).random((10, 30, 2), "f4")
    ]
    run = fit(episodes, memory="none", val_fraction=0.5).run_dir
    with pytest.warns(UserWarning, match="have failed their verdict"):
        assert st.export(run, "onnx", tmp_path / "policy")["origin"]["verdict"] == "failed"
    with pytest.warns(UserWarning, match="have failed their verdict"):
        st.load_policy(tmp_path / "policy")
    for served in (tmp_path / "policy", run):
        with serving(served, program=("-m", "streamtrain")) as server:
            server.terminate()
            assert "have failed their verdict" in server.stderr.read()
