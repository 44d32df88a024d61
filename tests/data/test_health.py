"""Each check finds its fault, and stays silent on what only resembles it."""

import tracemalloc

import numpy as np
import pytest

import streamtrain as st
from streamtrain.data.columns import Column
from streamtrain.data.health.grouping import grouped
from streamtrain.data.health.kinds import as_records
from streamtrain.data.health.problems import Problem
from streamtrain.formats.blend import blended
from tests.arm import arm_episodes, cue_episodes
from tests.episodes import InMemory, random_episodes
from tests.teleoperation import teleoperated


def found(episodes, *keys):
    dataset = episodes if isinstance(episodes, st.Dataset) else st.Dataset(InMemory(episodes))
    problems = (it for it in dataset.statistics()["problems"] if it["severity"] != "remark")
    return [tuple(it[key] for key in keys or ("episode", "kind", "field", "step")) for it in problems]


@pytest.mark.parametrize("seed", range(3))
def test_healthy_data_has_no_warning(seed):
    assert found(teleoperated(30, seed=seed)) == []
    assert found(teleoperated(1, seed=seed, camera=True)) == []
    assert found(random_episodes(range(10, 60), seed)) == []
    assert {kind for (kind,) in found(cue_episodes(seed=seed), "kind")} <= {"idle start"}


@pytest.mark.parametrize(
    ("steps", "value"),
    [
        (slice(17, 18), 65535),
        (slice(17, 21), 9),
        (slice(0, 1), -7),
        (slice(99, 100), 7),
        (slice(40, 100), -999),
    ],
)
def test_an_outlier_is_named_with_its_column_and_step(steps, value):
    episodes = teleoperated()
    episodes[3]["state"][steps, 1] = value
    assert found(episodes, "episode", "kind", "column", "step") == [
        ("e3", "outlier", "state[1]", steps.start)
    ]


def test_an_error_code_is_an_outlier_even_in_every_episode_and_in_a_lone_one():
    episodes = teleoperated()
    for episode in episodes:
        episode["state"][30, 0] = 65535
    assert found(episodes, "kind", "step") == [("outlier", 30)] * len(episodes)
    assert found(episodes[:1], "kind", "step") == [("outlier", 30)]


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_a_gripper_that_snaps_shut_is_no_outlier(noise):
    episodes, rng = teleoperated(), np.random.default_rng(0)
    for episode in episodes:
        episode["state"][:, -1] = rng.normal(0, noise, 100)
        episode["gripper"] = rng.normal(0, noise, 100)
    episodes[2]["state"][50:52, -1] += 1
    episodes[2]["gripper"][50:52] += 255
    episodes[4]["gripper"][-1] += 255
    assert found(episodes) == []


def test_wraps_and_sign_flips_are_named_and_are_no_outliers():
    assert set(found(arm_episodes(), "kind", "column")) == {
        ("angle wrap", "state[5]"),
        ("angle wrap", "action[3]"),
        ("sign flip", "state[6]"),
        ("sign flip", "action[4]"),
    }
    episodes = teleoperated()
    episodes[5]["rotation"][60:62] *= -1
    assert found(episodes) == [("e5", "sign flip", "rotation", 60)]


def test_an_action_that_copies_the_state_gets_the_shifted_output():
    episodes = teleoperated()
    for episode in episodes:
        episode["actions"] = episode["state"].astype(np.float32)
        del episode["action"]
    ((episode, kind, message),) = found(episodes, "episode", "kind", "message")
    assert (episode, kind) == (None, "copy of input") and "--outputs actions@1" in message
    for episode in episodes:
        episode["actions"][:-1] = episode["state"][1:]
    assert found(episodes) == []


@pytest.mark.parametrize("factor", [180 / np.pi, 1000, np.pi / 180])
@pytest.mark.parametrize(("steps", "step"), [(slice(None), 0), (slice(60, None), 60)])
def test_other_units_in_an_episode_or_a_part_of_it(factor, steps, step):
    episodes = teleoperated()
    for episode in episodes:
        episode["state"][:, :5] *= 180 / np.pi if factor < 1 else 1
    episodes[6]["state"][steps, :5] *= factor
    assert found(episodes) == [("e6", "mixed units", "state", step)]


def test_other_units_in_a_source_are_one_finding():
    degrees = [it | {"state": np.degrees(it["state"])} for it in teleoperated(seed=1)]
    sources = {"a": st.Dataset(InMemory(teleoperated())), "b": st.Dataset(InMemory(degrees))}
    ((kind, message),) = found(blended(sources, {}), "kind", "message")
    assert kind == "mixed units" and "source b" in message and "degrees" in message


def test_a_single_stalled_joint():
    episodes = teleoperated()
    episodes[5]["state"][30:, 2] = episodes[5]["state"][30, 2]
    assert found(episodes, "episode", "kind", "column", "step") == [("e5", "stalled", "state[2]", 30)]


def test_a_stalled_state_but_not_a_pause_or_a_resting_object():
    episodes = teleoperated()
    episodes[1]["state"][30:55] = episodes[1]["state"][30]
    for name in ("state", "action"):
        episodes[2][name][30:55] = episodes[2][name][30]
    for number, episode in enumerate(episodes):
        episode["cube"] = episode["state"][:, :3].copy()
        episode["cube"][: 60 + number] = episode["cube"][60 + number]
    assert found(episodes) == [("e1", "stalled", "state", 30)]


@pytest.mark.parametrize("convert", [np.float32, lambda it: (1.7e18 + it * 1e9).astype(np.uint64)])
def test_dropped_steps_and_time_that_runs_backwards(convert):
    episodes = teleoperated()
    episodes[0]["timestamp"][40:] += 1 / 30
    episodes[4]["timestamp"][70:] -= 1
    for episode in episodes:
        episode["timestamp"] = convert(episode["timestamp"])
    assert found(episodes) == [("e0", "time gap", "timestamp", 40), ("e4", "time gap", "timestamp", 70)]
    assert "backwards" in found(episodes, "message")[1][0]


def test_short_and_long_episodes_but_not_widely_varying_ones():
    assert found(random_episodes([100, 90, 8, 120, 105, 95, 500]), "episode", "kind") == [
        ("e6", "long"),
        ("e2", "short"),
    ]
    assert found(random_episodes([10, 20, 40, 80, 160, 320, 640])) == []


def test_a_frozen_or_black_camera_but_not_one_that_watches_a_resting_arm():
    episodes, rng = teleoperated(camera=True), np.random.default_rng(0)
    episodes[1]["image"][:] = episodes[1]["image"][0] + rng.integers(0, 4, episodes[1]["image"].shape)
    episodes[2]["image"][:] = 0
    episodes[3]["image"][50:] = episodes[3]["image"][50]
    for name in ("image", "state", "action", "rotation"):
        episodes[4][name][:] = episodes[4][name][0]
    episodes[4]["state"] += rng.normal(0, 1e-3, (100, 6))
    frozen = [it for it in found(episodes, "episode", "kind", "step", "message") if it[1] != "idle start"]
    assert [it[:3] for it in frozen] == [
        (f"e{n}", "frozen camera", at) for n, at in ((1, 0), (2, 0), (3, 50))
    ]
    assert "black" in frozen[1][3]


@pytest.mark.parametrize("first", [0.0, 1.0])
def test_a_constant_first_output_is_no_idle_start(first):
    episodes = teleoperated(3)
    for episode in episodes:
        episode["action/done"], episode["action/move"] = np.full(100, first), episode.pop("action")
    assert found(episodes) == []
    episodes[1]["action/move"][:20] = 0
    for name in ("state", "rotation"):
        episodes[1][name][:20] = episodes[1][name][0]
    assert found(episodes, "episode", "message") == [("e1", "the first 20 of 100 steps are idle")]


class Waves(Column):
    def __init__(self, length, phase):
        self.shape, self.dtype, self.phase = (length, 16), np.dtype(np.float32), phase

    def read_into(self, out, start):
        out[...] = np.sin(np.arange(start, start + len(out))[:, None] / 50 + np.arange(16) + self.phase)
        if start <= 100_000 < start + len(out) and not self.phase:
            out[100_000 - start, 3] = 40


def test_a_long_episode_is_checked_in_bounded_memory():
    peaks = []
    for length in (140_000, 560_000):
        tracemalloc.start()
        problems = found([{"state": Waves(length, 0), "action": Waves(length, 0.1)}])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert problems == [("e0", "outlier", "state", 100_000)]
    assert peaks[1] < 1.2 * peaks[0]


def test_many_problems_fit_a_screen_worst_first_and_print_no_escape_code():
    problems = [
        Problem(f"\x1b[2J{n}", kind, None, "odd") for n in range(5000) for kind in ("short", "stalled")
    ]
    stalled, short = grouped(as_records(problems), "warning", "see all")
    assert stalled.startswith("stalled, in 5,000 episodes") and "4,997 more" in short
    assert len(short.splitlines()) == 6 and "\x1b" not in short


@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("glitch", [0, 65535])
@pytest.mark.parametrize("wait", [0, 20])
def test_small_moves_beside_a_gripper_or_a_glitch_are_not_idle(noise, glitch, wait):
    episodes, rng = teleoperated(3), np.random.default_rng(0)
    for episode in episodes:
        moves = 0.003 + 0.002 * episode["action"][:, :3] + rng.normal(0, noise, (100, 3))
        moves[:wait] = 0
        episode["state"] = np.cumsum(moves, axis=0) - moves
        episode["action"] = np.column_stack([moves, np.where(np.arange(100) < 60, -1, 1)])
        episode["action"][80, 0] += glitch
        del episode["rotation"]
    idle = [text for kind, text in found(episodes, "kind", "message") if kind == "idle start"]
    assert len(idle) == (3 if wait else 0)
    assert all(wait <= int(text.split()[2]) <= wait + 2 for text in idle)


def test_an_unnamed_switch_and_common_contacts_are_no_outliers():
    episodes, rng = teleoperated(40), np.random.default_rng(0)
    for episode in episodes:
        episode["state"] = np.column_stack(
            [episode["state"][:, :5] / 20, np.zeros(100), rng.normal(0, 0.01, 100)]
        )
    episodes[0]["state"][50:53, 5] = 1
    for episode in episodes[:8]:
        episode["state"][70:73, 6] = 12
    assert found(episodes) == []


def test_a_parked_arm_is_not_in_other_units():
    episodes, rng = teleoperated(12), np.random.default_rng(0)
    for number, (episode, other) in enumerate(zip(episodes, teleoperated(12, seed=1), strict=True)):
        second = rng.normal(0.3, 0.1, (100, 5)) if number < 4 else np.degrees(other["state"][:, :5])
        episode["state"] = np.hstack([np.degrees(episode["state"][:, :5]), second])
    assert found(episodes) == []


def test_a_sign_flip_in_four_separate_fields():
    episodes = teleoperated()
    episodes[5]["rotation"][60:] *= -1
    for episode in episodes:
        episode |= dict(zip(("obs/qw", "obs/qx", "obs/qy", "obs/qz"), episode.pop("rotation").T, strict=True))
    assert found(episodes) == [("e5", "sign flip", "obs/qw", 60)]
    assert "--define" in found(episodes, "message")[0][0]


def test_the_advice_for_a_copied_action_keeps_the_other_outputs():
    episodes = teleoperated()
    for episode in episodes:
        episode["action/base"], episode["action/joints"] = episode.pop("action")[:, :2], episode["state"]
    assert found(episodes, "message")[0][0].endswith("--outputs action/base action/joints@1")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_value_too_large_for_float32_is_reported_without_a_numpy_warning():
    episodes = teleoperated()
    episodes[2]["state"][30, 1] = 1e300
    assert {episode for (episode,) in found(episodes, "episode")} == {"e2"}
