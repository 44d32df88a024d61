"""The verdict's figures, each against a calculation of its own."""

import json

import numpy as np
import pytest

from streamtrain.data.metadata import Metadata
from streamtrain.runs.verdict import Verdict
from streamtrain.verdict import judge, replay
from streamtrain.verdict.demos import Limits
from tests.episodes import InMemory, random_episodes
from tests.verdict.toy_policies import GAIN, VALIDATION, expert, judged, reaching


def figure(verdict, name):
    return np.array([getattr(column, name) for column in verdict.columns])


def stacked(episodes, name):
    return np.stack([episode[name] for episode in episodes])


def test_errors_jumps_and_baselines_of_a_chunked_policy():
    episodes = reaching()
    shares = 1 - (1 - GAIN) ** np.arange(1, 9)
    offsets = np.array([0.01, 0.02, 0.03, 0.04, 9, 9, 9, 9])  # the last four steps are never executed

    def plan(now, before):
        way = (now["target"] - now["position"])[:, None]
        return now["position"][:, None] + shares[:, None] * way + offsets[:, None]

    verdict, _ = judged(episodes, plan, chunk=8, execute=4)
    actions, positions = (stacked(episodes[:VALIDATION], name) for name in ("action", "position"))
    commands = actions + np.tile(offsets[:4], 10)[:, None]
    held = np.repeat(positions[:, ::4], 4, axis=1)
    average = stacked(episodes[VALIDATION:], "action").mean(axis=(0, 1))
    expected = {
        "error": np.abs(commands - actions),
        "hold": np.abs(held - actions),
        "mean": np.abs(average - actions),
        "first_jump": np.abs(commands - positions)[:, :1],
        "demo_first_jump": np.abs(actions - positions)[:, :1],
        "border_jump": np.abs(np.diff(commands, axis=1))[:, 3::4],
        "demo_border_jump": np.abs(np.diff(actions, axis=1))[:, 3::4],
    }
    for name, distances in expected.items():
        np.testing.assert_allclose(figure(verdict, name), distances.mean(axis=(0, 1)), 1e-3, err_msg=name)
    assert (figure(verdict, "linear") < figure(verdict, "hold") / 10).all(), "these demos are linear"
    assert verdict.outputs["action"]["error"] == pytest.approx(0.025, 1e-3)
    assert verdict.episodes["e3"]["action"] == pytest.approx(0.025, 1e-3)


def test_baselines_are_fitted_on_the_training_episodes_alone():
    episodes = random_episodes([30] * 12)
    for episode in episodes[:VALIDATION]:
        episode["action"] = episode["action"] + 100
    verdict, _ = judged(episodes, lambda now, _: now["observation"][:, :2])
    np.testing.assert_allclose([figure(verdict, "linear"), figure(verdict, "mean")], 100, 0.01)
    actions = stacked(episodes[:VALIDATION], "action")
    first = actions[:, :1] - stacked(episodes[VALIDATION:], "action").mean(axis=(0, 1))
    repeated = np.abs(np.concatenate([first, np.diff(actions, axis=1)], axis=1)).mean(axis=(0, 1))
    np.testing.assert_allclose(figure(verdict, "hold"), repeated, 1e-4)


def test_without_training_episodes_there_is_still_a_verdict():
    verdict, _ = judged(reaching(), expert, has_training=False)
    assert verdict.passed and "not found" in verdict.notes[0]
    assert np.isnan([*figure(verdict, "mean"), *figure(verdict, "linear"), verdict.outside_range]).all()


def test_the_share_of_commands_outside_the_range():
    episodes = random_episodes([50] * 12)
    verdict, _ = judged(
        episodes, lambda now, _: 2 * now["observation"][:, :2] + 1 + 99 * (now["observation"][:, 1:] > 1)
    )
    beyond = stacked(episodes[:VALIDATION], "observation")[..., 1:] > 1
    np.testing.assert_allclose(figure(verdict, "outside_range"), beyond.mean(axis=(0, 1)))
    assert verdict.outside_range == pytest.approx(beyond.any(axis=2).mean())
    assert any("outside the demonstrated range" in warning for warning in verdict.warnings)


def test_angles_wrap_and_quaternions_have_no_sign():
    rng = np.random.default_rng(0)
    episodes = []
    for _ in range(12):
        turn = rng.normal(size=4) + np.cumsum(rng.normal(scale=0.1, size=(40, 4)), axis=0)
        angle = (np.cumsum(rng.normal(scale=20, size=(40, 1)), axis=0)) % 360 - 180
        action = np.concatenate([angle, turn / np.linalg.norm(turn, axis=1, keepdims=True)], axis=1)
        episodes.append({"code": action * 3 + 1000, "action": action})
    verdict, _ = judged(
        episodes, lambda now, _: (now["code"] - 1000) / 3 * [1, -1, -1, -1, -1] + [362, 0, 0, 0, 0]
    )
    np.testing.assert_allclose(figure(verdict, "error"), [2, 0, 0, 0, 0], atol=1e-6)
    assert verdict.passed and verdict.outside_range == 0


def test_outputs_of_every_kind_with_goals_and_unlabelled_steps():
    episodes = reaching()
    for episode in episodes:
        episode["side"] = (episode["target"][:, 0] > episode["position"][:, 0]).astype(np.int64) * 2
        episode["near"] = np.abs(episode["target"] - episode["position"]) < 0.5
        episode["skip"] = np.arange(40) % 10 == 9
        episode["action"][episode["skip"]] = 1e6

    def plan(now, before):
        assert now["goal/position"].shape == now["position"].shape
        way = now["target"] - now["position"]
        return {
            "x": expert(now, before)[:, :1],
            "next": expert(now, before),
            "side": np.zeros(len(way), int),
            "near": np.abs(way) < 0.5,
        }

    outputs = ["x=action[0]", "next=position@1", "side", "near"]
    verdict, _ = judged(episodes, plan, outputs, ["position", "target"], no_loss="skip", goals=["position"])
    wrong = (stacked(episodes[:VALIDATION], "side") == 2)[:, ~episodes[0]["skip"]].mean()
    np.testing.assert_allclose(figure(verdict, "error"), [0, 0, 0, wrong, 0, 0], atol=1e-6)
    assert figure(verdict, "judged").tolist() == [True] + [False] * 5, "only the action decides"
    assert figure(verdict, "follows_state").tolist() == [True] * 3 + [False] * 3
    assert verdict.passed and not verdict.inputs["goal/position"].matters and verdict.inputs["target"].matters


def test_columns_have_their_own_names_and_units():
    class Named(InMemory):
        def declared_metadata(self):
            return Metadata(
                names={"action": ["pan", "lift", "elbow"]}, units={"action": ["deg", "mm", "rad"]}
            )

    verdict, _ = judged(Named(reaching(joints=3)), lambda *seen: expert(*seen)[:, 1:], ["action[1:]"])
    assert [(column.name, column.unit) for column in verdict.columns] == [("lift", "mm"), ("elbow", "rad")]


def test_neither_the_batch_nor_the_blocks_change_a_figure(monkeypatch):
    episodes = [
        {name: rows[: 20 + place] for name, rows in it.items()} for place, it in enumerate(reaching())
    ]

    def plan(now, before):
        return 2 * expert(now, before) - expert(before, now) + 0.01 * now["action (noise)"]

    together, policy = judged(episodes, plan, ["action:flow"])
    assert len(policy.batches) == 20 + VALIDATION - 1, "the episodes and their variants share each step"
    monkeypatch.setattr(replay, "_BLOCK_BYTES", 100)
    alone, policy = judged(episodes, plan, ["action:flow"], most_episodes=1)
    assert {len(batch["position"]) for batch in policy.batches} == {1}
    assert alone.to_json() == together.to_json()


def test_one_long_episode_does_not_crowd_out_the_others():
    lengths = {"stuck": 900, **{f"e{number}": 10 for number in range(20)}}
    assert Limits(episodes=50, length=1000, steps=1000).choose(lengths) == lengths | {"stuck": 40}
    assert Limits(episodes=50, length=1000, steps=20_000).choose(lengths) == lengths


def test_large_data_is_cut_and_the_verdict_says_so(monkeypatch):
    monkeypatch.setattr(judge, "_REPLAYED", Limits(episodes=9, length=25, steps=100))
    verdict, _ = judged(reaching(joints=200), expert)
    assert (len(verdict.episodes), verdict.steps, len(verdict.columns)) == (4, 100, 128)
    assert verdict.notes == [
        "Replayed 100 of 240 steps, from 4 of 6 episodes.",
        "Judged 128 of the 200 columns of action.",
    ]
    assert verdict.passed and figure(verdict, "error").max() < 1e-6


@pytest.mark.parametrize("length", [1, 2, 40])
def test_the_file_is_strict_json_and_reads_back(tmp_path, length):
    verdict, _ = judged(reaching(length=length), expert, validation=1)
    verdict.write(tmp_path)
    stored = json.loads((tmp_path / "verdict.json").read_text(), parse_constant=pytest.fail)
    assert stored == Verdict.read(tmp_path).to_json() == verdict.to_json()
    assert stored["passed"] is (None if length == 1 else True)


def test_large_images_are_read_in_blocks_without_loading_an_episode_for_each(monkeypatch):
    class Counted(InMemory):
        loads = 0

        def load(self, key):
            self.loads += 1
            return super().load(key)

    camera = np.zeros((40, 16, 16, 3), np.uint8)
    loaders = [Counted([episode | {"camera": camera} for episode in reaching()]) for _ in range(2)]
    whole, _ = judged(loaders[0], expert)
    monkeypatch.setattr(replay, "_BLOCK_BYTES", 10 * camera[0].nbytes)
    in_blocks, _ = judged(loaders[1], expert)
    assert in_blocks.to_json() == whole.to_json() and loaders[1].loads <= loaders[0].loads + 2 * VALIDATION
