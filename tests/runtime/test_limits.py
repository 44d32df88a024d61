import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from streamtrain.planning.limits import limited_outputs
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.limits import Limiter
from streamtrain.runtime.signature import OutputPort
from tests.episodes import random_episodes
from tests.runtime.toy_policies import limits, motion


def limiter(size, moving=None, ends=(0, 1), dtype="float32", **given):
    ranges = {"low": (ends[0],) * size, "high": (ends[1],) * size}
    moving = motion(size, **moving or {})
    port = OutputPort("a", (size,), dtype, "mse", "a", motion=moving, limits=limits(size, **given), **ranges)
    return Limiter(port, dtype)


def commands(limiter, plan, state=()):
    return limiter.along(np.array(plan, limiter._dtype), {"state": np.array([state])}, limiter.first_step)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(some.lists(some.floats(-1e6, 1e6, width=32), min_size=1, max_size=12), some.floats(-1e5, 1e5))
def test_no_command_leaves_the_range_or_moves_too_far(values, state):
    own = limiter(1, {"follows": ((0, "state", 1),)}, low=(-0.1,), high=(0.7,), step=(0.05,))
    found, changed = (part[:, 0] for part in commands(own, np.array(values)[:, None], (9, state)))
    assert found.astype(float).min() >= -0.1 and found.astype(float).max() <= 0.7
    assert np.abs(np.diff([np.clip(state, -0.1, 0.7), *found])).max() <= 0.05 + 1e-6
    np.testing.assert_array_equal(changed, found != np.float32(values))


def test_a_jump_is_spread_over_steps_and_only_a_followed_column_starts_from_the_state():
    own = limiter(2, {"follows": ((0, "state", 0),)}, step=(1, 1))
    found, changed = commands(own, [[2.5, 7], [2.5, 7], [2.5, 9], [2.5, 9]], (0,))
    assert found.tolist() == [[1, 7], [2, 7], [2.5, 8], [2.5, 9]]
    assert changed.tolist() == [[True, False], [True, False], [False, True], [False, False]]


@pytest.mark.parametrize(
    ("ends", "plan", "expected"), [((0, 360), [350, 30], 5), ((-180, 180), [170, -150], -175)]
)
def test_an_angle_goes_the_short_way_unless_it_has_end_stops(ends, plan, expected):
    free = limiter(1, {"periods": (360,)}, ends, step=(15,))
    assert commands(free, np.array(plan)[:, None])[0][1, 0] == pytest.approx(expected)
    stopped = limiter(1, {"periods": (360,)}, ends, low=ends[:1], high=ends[1:], step=(15,))
    assert commands(stopped, np.array(plan)[:, None])[0][1, 0] == pytest.approx(plan[0] - 15)


def test_a_quaternion_turns_as_a_whole_and_its_sign_is_no_change():
    own = limiter(4, {"quaternions": (0,)}, step=(0.1,) * 4)
    found, changed = commands(own, [[1, 0, 0, 0], [-1, 0, 0, 0], [0.6, 0.8, 0, 0]])
    assert changed.tolist() == [[False] * 4, [False] * 4, [True] * 4]
    assert np.linalg.norm(found[2]) == pytest.approx(1) and found[2, 0] * found[2, 1] > 0
    assert 0.085 < np.linalg.norm(found[2] - found[1]) <= 0.1


def test_float64_commands_keep_their_digits():
    own = limiter(1, dtype="float64", high=(1e9 + 0.75,), step=(0.5,))
    found, _ = commands(own, [[1e9 + 0.001], [1e9 + 2], [1e9 + 2]])
    np.testing.assert_allclose(found[:, 0] - 1e9, [0.001, 0.501, 0.75], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [("hold: last", "no range and no step or speed"), ("{low: -900, high: 900, step: 1}", "over 30 times")],
)
def test_a_file_that_limits_little_gets_a_warning(fit, tmp_path, text, message):
    run = RunFolder.open(fit(random_episodes([9, 9]), memory="none", twin=False).run_dir)
    (tmp_path / "limits.yaml").write_text(text)
    with pytest.warns(UserWarning, match=message):
        limited_outputs(run, tmp_path / "limits.yaml")
