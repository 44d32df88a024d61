"""Runs of the automatic recipe: what they learn, and what programs that gave no settings can rely on."""

import contextlib
import io
import json
import shutil

import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.data.column_roles import wrapped
from tests.arm import CLOSED, GRIPPER, HEADING, JOINTS, OPEN, ROTATION, arm_episodes, cue_episodes
from tests.episodes import InMemory, play, random_episodes, write_npz

TINY = {"recipe": "auto", "workers": 0, "flow_units": 16, "flow_blocks": 1, "flow_steps": 2, "updates": 4}


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """A run with no settings but a low effort, on data with one glitch in an input and one in a label."""
    folder, episodes = tmp_path_factory.mktemp("arm"), arm_episodes(30)
    episodes[3]["state"][17, 3] = episodes[4]["action"][9, 1] = 65535
    flags = [
        "--episodes-dir",
        str(write_npz(folder / "demos", episodes)),
        "--outputs",
        "action",
        "--workers",
        "0",
    ]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert not main(["fit", *flags, "--effort", "0.2", "--run-dir", str(folder / "run")])
    return folder / "run", flags, printed.getvalue()


def weights_of(run):
    return keras.saving.load_model(run / "model.keras").get_weights()


def test_the_policy_acts_in_the_users_units_and_keeps_every_promise_of_a_run_with_no_settings(arm):
    run, _, printed = arm
    assert "action[3] is an angle that wraps (degrees)" in printed and "on 2 CPU cores" in printed
    policy, episodes = st.load_policy(run), arm_episodes(4, seed=1)
    found, wanted = (
        np.concatenate(it) for it in zip(*((play(policy, e), e["action"]) for e in episodes), strict=True)
    )
    assert found.shape == wanted.shape and found.dtype == np.float32
    assert np.abs(found - wanted)[:, JOINTS].mean() < 0.5  # the joints spread over 60 units
    assert np.abs(wrapped(found - wanted, 360)[:, HEADING]).max() < 10
    assert found[:, HEADING].min() >= 0 and found[:, HEADING].max() <= 360
    assert np.abs((found * wanted)[:, ROTATION].sum(axis=1)).min() > 0.995
    np.testing.assert_allclose(np.linalg.norm(found[:, ROTATION], axis=1), 1, atol=1e-5)
    assert set(found[:, GRIPPER]) == {OPEN, CLOSED} and (found == wanted)[:, GRIPPER].mean() > 0.9

    episode, first = episodes[0], found[:50]
    np.testing.assert_array_equal(play(policy, episode), first)
    opposite = episode["state"] * np.where(np.arange(10) >= 6, -1, 1)
    np.testing.assert_array_equal(play(policy, {"state": opposite}), first)
    far = play(policy, {"state": episode["state"] * 1000})
    assert np.isfinite(far).all() and far[:, JOINTS].max() < 160

    steps = keras.saving.load_model(run / "model.keras")({"state": episode["state"][None]})["action"]
    assert steps.shape == (1, 50, 9)
    planned = slice(None, None, policy.signature.outputs[0].execute)
    np.testing.assert_allclose(steps[0, planned], first[planned], atol=1e-3)


@pytest.mark.parametrize(
    "format", ["litert", *(pytest.param(it, marks=pytest.mark.long) for it in ("onnx", "savedmodel", "h5"))]
)
def test_every_export_matches_and_needs_no_noise(arm, tmp_path, format):
    found = st.export(arm[0], format, tmp_path / "out")
    assert not found.get("noise") and found["check"]["errors"]["action"]["largest"] < 0.01


@pytest.mark.long
def test_the_config_repeats_the_run_and_the_same_command_resumes_it(arm, tmp_path):
    run, flags, _ = arm
    assert not main(["fit", "--config", str(run / "config.yaml"), "--run-dir", str(tmp_path / "again")])
    for one, other in zip(weights_of(run), weights_of(tmp_path / "again"), strict=True):
        np.testing.assert_array_equal(one, other)

    copy = shutil.copytree(run, tmp_path / "copy")
    assert not main(["fit", *flags, "--resume", "--epochs", "21", "--run-dir", str(copy)])
    before, after = (json.loads((it / "run.json").read_text()) for it in (run, copy))
    assert after["counters"]["update"] == before["counters"]["update"] // 20 * 21
    assert after["settings"] == before["settings"] | {"epochs": 21} and after["settings"]["recipe"] == "auto"


@pytest.mark.long
def test_another_run_can_start_from_it(arm, tmp_path):
    run, flags, _ = arm
    further = ["--init-from", str(run), "--updates", "1", "--learning-rate", "1e-9"]
    assert not main(["fit", *flags, *further, "--run-dir", str(tmp_path / "run")])
    episode = arm_episodes(1, seed=1)[0]
    found, wanted = (play(st.load_policy(it), episode) for it in (tmp_path / "run", run))
    np.testing.assert_allclose(found, wanted, atol=0.01)


@pytest.mark.long
def test_online_training_can_start_from_a_run_with_chunks_and_noise(tmp_path):
    episodes = [{**it, "action": it["action"][:, :1]} for it in random_episodes([30] * 4)]
    st.Trainer(
        InMemory(episodes), run_dir=tmp_path / "bc", chunk=4, execute=1, denoiser_noise=0.0, **TINY
    ).fit()
    online = {"steps": 40, "horizon": 20, "rollout_episodes": 1, "workers": 0, "learning_rate": 1e-12}
    st.ppo("Pendulum-v1", init_from=str(tmp_path / "bc"), run_dir=tmp_path / "ppo", **online)
    found, wanted = (play(st.load_policy(tmp_path / it), episodes[0]) for it in ("ppo", "bc"))
    np.testing.assert_allclose(found, wanted.clip(-2, 2), atol=1e-4)


@pytest.mark.long
def test_a_continuous_action_is_learned_from_a_cue_long_before(tmp_path):
    run = st.Trainer(InMemory(cue_episodes()), run_dir=tmp_path, workers=0, effort=0.4).fit()
    policy = st.load_policy(run)
    assert max(np.abs(play(policy, it) - it["action"]).max() for it in cue_episodes(5, seed=1)) < 0.15


@pytest.mark.long
def test_a_denoiser_with_noise_takes_one_of_two_ways_and_repeats_it_after_a_reset(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        {**it, "action": rng.choice([-1, 1], (40, 1)) + rng.normal(0, 0.05, (40, 1))}
        for it in random_episodes([40] * 100)
    ]
    run = st.Trainer(InMemory(episodes), run_dir=tmp_path / "run", workers=0, effort=0.1).fit()
    policy = st.load_policy(run)
    actions = play(policy, episodes[0])
    assert np.median(np.abs(actions)) > 0.8 and actions.min() < 0 < actions.max()
    np.testing.assert_array_equal(play(policy, episodes[0]), actions)
    assert st.export(run, "litert", tmp_path / "out")["check"]["errors"]["action"]["largest"] < 0.01


@pytest.mark.long
@pytest.mark.parametrize("head", ["l1", "mixture", "flow"])
def test_any_continuous_head_can_be_decoded_and_its_chunks_averaged(tmp_path, head):
    trainer = st.Trainer(
        InMemory(arm_episodes()), run_dir=tmp_path, outputs=[f"action:{head}"], ensemble=0.1, **TINY
    )
    actions = play(st.load_policy(trainer.fit()), arm_episodes(1)[0])
    assert set(actions[:, GRIPPER]) <= {OPEN, CLOSED}
    np.testing.assert_allclose(np.linalg.norm(actions[:, ROTATION], axis=1), 1, atol=1e-5)


@pytest.mark.long
def test_cameras_goals_scalars_and_large_offsets_train_and_export(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        {
            "image": rng.integers(256, size=(12, 24, 32, 3), dtype=np.uint8),
            "clock": 1.7e9 + np.arange(12.0) + 20 * index,
            "due": 1.7e9 + np.arange(12.0) + 20 * index + 1,
            "mode": rng.integers(3, size=12),
        }
        for index in range(4)
    ]
    fields = {"inputs": ["image", "clock"], "goal": ["clock"], "outputs": ["due", "mode"]}
    run = st.Trainer(InMemory(episodes), run_dir=tmp_path / "run", **fields, **TINY).fit()
    episode = episodes[0] | {"goal/clock": np.full(12, episodes[0]["clock"][-1])}
    np.testing.assert_allclose(play(st.load_policy(run), episode, "due"), episode["due"], atol=1.5, rtol=0)
    for format in ("litert", "onnx"):
        found = st.export(run, format, tmp_path / format, dataset=InMemory(episodes))
        assert found["check"]["errors"]["due"]["largest"] < 0.01


def test_a_flow_head_narrower_than_its_chunk_gets_a_warning(fit):
    with pytest.warns(UserWarning, match="predicts 20 numbers at once through a width of 8.*--flow-units 40"):
        flow = {"outputs": ["action:flow"], "flow_units": 8, "flow_blocks": 1, "flow_steps": 1}
        fit(random_episodes([12] * 2), chunk=10, memory="none", twin=False, **flow)
