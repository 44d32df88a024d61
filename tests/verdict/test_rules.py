"""Which policies pass, which fail, and which get a warning."""

import numpy as np
import pytest

from tests.episodes import random_episodes
from tests.verdict.toy_policies import GAIN, VALIDATION, expert, judged, reaching


def noisy(plan, scale):
    rng = np.random.default_rng(1)
    return lambda *seen: (commands := plan(*seen)) + rng.normal(scale=scale, size=commands.shape)


def test_the_expert_passes_with_no_warning():
    verdict, _ = judged(reaching(), expert)
    assert (verdict.passed, verdict.reasons, verdict.warnings, verdict.advice) == (True, [], [], "")
    assert verdict.agreement == pytest.approx(1, abs=1e-3)


def test_a_precise_policy_passes_although_holding_has_a_lower_error():
    verdict, _ = judged(reaching(), noisy(expert, 0.05))
    assert verdict.passed and all(column.error > 1.5 * column.hold for column in verdict.columns)


def test_a_sampler_passes_although_its_error_is_above_linear_regression():
    rng = np.random.default_rng(0)
    episodes = random_episodes([60] * 20)
    for episode in episodes:
        episode["action"] = episode["observation"][:, :2] + rng.normal(size=(60, 2))
    verdict, _ = judged(
        episodes, lambda now, _: now["observation"][:, :2] + now["action (noise)"], ["action:flow"]
    )
    assert verdict.passed and all(column.error > 1.2 * column.linear for column in verdict.columns)


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (lambda now, _: now["position"], "holding its position"),
        (noisy(lambda now, _: now["position"], 0.03), "chance"),
        (lambda now, _: np.zeros_like(now["position"]), "chance"),
        (lambda now, _: now["position"] + GAIN * (now["position"] - now["target"]), "chance"),
        (lambda now, _: now["position"] + GAIN / 3 * (now["target"] - now["position"]), "linear regression"),
        (lambda now, _: now["position"] * np.nan, "NaN"),
    ],
    ids=["holds", "trembles", "constant", "backwards", "timid", "not a number"],
)
def test_a_policy_that_has_not_learned_fails(plan, reason):
    verdict, _ = judged(reaching(), plan)
    assert verdict.passed is False and reason in verdict.reasons[0] and verdict.advice


def test_random_weights_fail_even_if_they_point_the_right_way():
    episodes = random_episodes([30] * 12)
    for seed in range(10):
        weights = np.random.default_rng(seed).normal(scale=0.4, size=(3, 2))
        assert judged(episodes, lambda now, _, w=weights: now["observation"] @ w + 1)[0].passed is False


@pytest.mark.parametrize(("flipped", "passed"), [(0.15, True), (1.0, False)])
def test_classes_pass_with_noisy_labels_and_fail_with_random_ones(flipped, passed):
    rng = np.random.default_rng(0)
    episodes = random_episodes([40] * 20)
    for episode in episodes:
        best = np.abs(episode["observation"]).argmax(axis=1)
        episode["action"] = np.where(rng.random(40) < flipped, rng.integers(3, size=40), best)
    verdict, _ = judged(episodes, lambda now, _: np.abs(now["observation"]).argmax(axis=1))
    assert verdict.passed is passed
    assert passed or "do not seem to predict" in verdict.advice


def test_the_average_motion_fails_if_the_labels_belong_to_other_episodes():
    rng = np.random.default_rng(0)
    phase = np.linspace(0, 3, 60)[:, None]
    sizes = rng.normal(size=(20, 2))
    episodes = [{"phase": phase, "action": np.cos(phase) * 3 + np.sin(phase) * size} for size in sizes]
    verdict, _ = judged(episodes, lambda now, _: np.cos(now["phase"]) * [3, 3])
    assert verdict.agreement > 0.5 and verdict.passed is False and "average motion" in verdict.reasons[0]

    for episode in episodes:  # now they differ only by noise, so the average motion is the right one
        episode["action"] = np.cos(phase) * 3 + rng.normal(scale=0.5, size=(60, 2))
    assert judged(episodes, lambda now, _: np.cos(now["phase"]) * [3, 3])[0].passed


def test_a_policy_that_memorised_its_training_episodes_is_told_so():
    episodes = reaching()
    known = [episode["target"][0, 0] for episode in episodes[VALIDATION:]]
    verdict, _ = judged(
        episodes,
        lambda now, _: np.where(np.isin(now["target"][:, :1], known), expert(now, now), now["position"]),
    )
    assert verdict.passed is False and "memorised" in verdict.advice


def test_labels_that_copy_the_position_fail_but_those_that_copy_a_goal_pass():
    for name, passed in (("position", False), ("target", True)):
        episodes = [episode | {"action": episode[name]} for episode in reaching()]
        verdict, _ = judged(episodes, lambda now, _, name=name: now[name])
        assert verdict.passed is passed and (passed or "action@1" in verdict.advice)


def test_glitches_and_constant_columns_do_not_decide():
    episodes = reaching(joints=3)
    for episode in episodes:
        episode["position"][:, 2] = episode["target"][:, 2] = episode["action"][:, 2] = 0.3
    episodes[0]["action"][7, :2] = episodes[10]["action"][7, :2] = episodes[11]["position"][9, 0] = 65535
    verdict, _ = judged(episodes, expert)
    assert verdict.passed and verdict.columns[0].error > 100 and np.isnan(verdict.columns[2].agreement)


def test_training_episodes_give_figures_but_no_verdict():
    verdict, _ = judged(reaching(), lambda now, _: now["position"], split="train")
    assert verdict.passed is None and verdict.columns and "does not even match" in verdict.advice


def warning_of(episodes, plan, **options):
    verdict, _ = judged(episodes, plan, **options)
    assert verdict.passed
    (warning,) = verdict.warnings
    return warning


def test_continuing_the_last_motion_is_a_warning_and_doing_it_badly_a_failure():
    rng = np.random.default_rng(0)
    episodes = reaching(length=200)
    for episode in episodes:  # a second motion that the last one does not foretell
        path = episode["position"] + np.cumsum(np.cumsum(rng.normal(scale=0.002, size=(200, 2)), 0), 0)
        episode |= {"position": path[:-1], "target": episode["target"][1:], "action": path[1:]}

    def continuing(share):
        return lambda now, before: now["position"] + share * (now["position"] - before["position"])

    assert "continues its last motion" in warning_of(episodes, continuing(1), remembers=True)
    verdict, _ = judged(episodes, continuing(0.8), remembers=True)
    assert verdict.passed is False and "continues its last motion" in verdict.reasons[0]
    assert "--chunk" in verdict.advice

    # A denoiser takes no random input, but it samples if it starts from noise.
    for noise, passed in ((0.0, False), (0.5, True)):
        options = {"remembers": True, "settings": {"denoiser_noise": noise}}
        assert judged(episodes, continuing(0.8), ["action:denoiser"], **options)[0].passed is passed


def test_holding_fails_if_the_settings_name_a_position_that_lags_far_behind():
    episodes = [episode | {"action": (episode["position"] + episode["target"]) / 2} for episode in reaching()]
    verdict, _ = judged(episodes, lambda now, _: now["position"], relative="position")
    assert verdict.passed is False and "holding its position" in verdict.reasons[0]


def test_a_policy_that_overreacts_is_warned_of():
    episodes = [episode | {"twin": episode["position"].copy()} for episode in reaching()]
    warning = warning_of(episodes, lambda now, _: expert(now, now) + 30 * (now["twin"] - now["position"]))
    assert "overreacts" in warning


def test_a_policy_that_ignores_its_camera_is_warned_of():
    episodes = reaching()
    for episode in episodes:
        episode["camera"] = np.zeros((40, 16, 16, 1), np.float32)
        episode["camera"][:, 0, :2, 0] = episode["target"]
    assert "ignores camera" in warning_of(episodes, expert)
    verdict, _ = judged(episodes, lambda now, _: expert(now | {"target": now["camera"][:, 0, :2, 0]}, now))
    assert (
        verdict.warnings == [] and verdict.inputs["camera"].matters and not verdict.inputs["target"].matters
    )


def test_a_jump_of_the_first_command_is_warned_of():
    def plan(now, before):
        return expert(now, before) + 0.5 * (now["position"] == before["position"])

    assert "first command jumps 0.5" in warning_of(reaching(), plan)
