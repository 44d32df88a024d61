import numpy as np
import pytest

from streamtrain.data.column_roles import (
    angle_periods,
    followed_columns,
    quaternion_starts,
    two_valued,
    wrapped,
)
from streamtrain.data.statistics import Moments, without_outliers
from tests.arm import CLOSED, OPEN, arm_episodes

TIME = np.linspace(0, 1, 200)[:, None]


def test_the_roles_of_an_arms_columns_are_found_in_any_order():
    states, actions = ([episode[name] for episode in arm_episodes()] for name in ("state", "action"))
    assert angle_periods(states).tolist() == [0, 0, 0, 0, 0, 360, 0, 0, 0, 0]
    assert (quaternion_starts(states), quaternion_starts(actions)) == ([6], [4])
    assert two_valued(actions) == {8: (CLOSED, OPEN)}
    assert followed_columns(actions, states) == {0: 3, 1: 4, 2: 1, 3: 5, 4: 6, 5: 7, 6: 8, 7: 9}


@pytest.mark.parametrize("period", [2 * np.pi, 360])
@pytest.mark.parametrize("lowest", [0, -0.5])
def test_an_angle_is_found_in_either_unit_and_range_despite_a_glitch(period, lowest):
    turning = ((3 * TIME - lowest) % 1 + lowest) * period
    sequences = [turning.copy() for _ in range(4)]
    sequences[0][7] = 65535
    assert angle_periods(sequences).tolist() == [period]


def test_columns_that_only_have_an_angles_range_are_not_angles():
    rng = np.random.default_rng(0)
    columns = [6.2 * TIME, rng.uniform(-np.pi, np.pi, TIME.shape), 360.0 * (TIME > 0.5), np.arange(200) % 7]
    assert not angle_periods([np.column_stack(columns)]).any()


def test_one_glitch_or_a_command_with_two_noisy_levels_is_no_angle():
    rng, glitched = np.random.default_rng(0), np.sin(6 * TIME)
    glitched[17] = 350
    torques = [3 * np.sign(np.sin(40 * TIME)) + rng.normal(0, noise, TIME.shape) for noise in (0.01, 0.04)]
    assert not angle_periods([np.hstack([glitched, *torques])]).any()
    jitter = wrapped(np.pi + rng.normal(0, 0.03, TIME.shape), 2 * np.pi)
    assert angle_periods([jitter]).tolist() == [2 * np.pi]


@pytest.mark.parametrize("size", [0.05, 0.001])
def test_small_numbers_beside_a_gripper_or_a_direction_are_no_quaternion(size):
    small = size * np.sin(TIME * [3, 5, 7])
    assert quaternion_starts([np.hstack([small, np.sign(np.sin(9 * TIME + 1))])]) == []
    rarely = np.where(np.arange(200)[:, None] == 5, 0.3, 0 * small)
    assert quaternion_starts([np.hstack([rarely, np.sign(np.sin(9 * TIME + 1))])]) == []
    assert quaternion_starts([np.hstack([small[:, :2], np.sin(3 * TIME), np.cos(3 * TIME)])]) == []


@pytest.mark.parametrize(("extreme", "high"), [(1, 1), (500, 1000)])
def test_values_outside_the_sample_are_glitches_only_if_they_are_few(extreme, high):
    rows = np.sin(np.arange(5000.0))[:, None]
    rows[-extreme:] = 1000
    found = Moments.of(rows).without_glitches(rows[:1000], rows[:1000])
    assert found.high[0] == pytest.approx(high, rel=1e-3)


def test_a_sine_and_cosine_beside_zeros_are_a_quaternion_only_by_name():
    planar = [np.hstack([np.sin(3 * TIME), np.cos(3 * TIME), 0 * TIME, 0 * TIME])]
    assert quaternion_starts(planar) == []
    assert quaternion_starts(planar, ["qx", "qy", "qz", "qw"]) == [0]
    assert quaternion_starts([np.eye(4)[np.arange(20) % 4]]) == []


def test_a_name_decides_between_close_columns_and_allows_more_lag_but_not_another_unit():
    target = np.sin(6 * TIME)
    state = np.hstack([target + 0.01, np.sin(6 * TIME - 0.5), np.degrees(target)])
    assert followed_columns([target], [state]) == {0: 0}
    assert followed_columns([target], [state], ["action.elbow"], ["wrist", "elbow", "x"]) == {0: 1}
    assert followed_columns([target], [state[:, 2:]], ["elbow"], ["elbow"]) == {}


def test_a_velocity_follows_nothing_and_a_position_does_not_follow_an_angle():
    position, angle = 250 + 100 * np.sin(6 * TIME), (20 * TIME) % (2 * np.pi)
    state = [np.hstack([angle, position + 5])]
    assert followed_columns([np.hstack([position, np.cos(6 * TIME)])], state) == {0: 1}


def test_only_columns_with_a_glitch_lose_their_statistics():
    rows = np.column_stack([np.sin(6 * TIME), np.cos(6 * TIME), np.arange(200) == 3])
    faulty = rows.copy()
    faulty[17, 0] = 65535
    found, clean = Moments.of(faulty).without_glitches(faulty, without_outliers(faulty)), Moments.of(rows)
    np.testing.assert_allclose(found.std[0], clean.std[0], rtol=0.01)
    assert found.high.tolist() == clean.high.tolist() and found.std[1:].tolist() == clean.std[1:].tolist()


def test_a_glitch_of_about_one_turn_is_no_wrap():
    joint = 90 * np.sin(np.arange(3000) / 50)[:, None]
    joint[1500] += 360
    assert not angle_periods([joint]).any()
