"""What a run stores of its demonstrations' ranges and motion, and the limits that come from that."""

from types import SimpleNamespace

import numpy as np
import pytest

import streamtrain as st
from streamtrain.data.examples import label_key
from streamtrain.data.fields import FieldSpec, Output
from streamtrain.data.sample import Sample, SampledEpisode
from streamtrain.data.statistics import Moments
from streamtrain.data.task import Label, Task
from streamtrain.errors import StreamtrainWarning
from streamtrain.planning.limits import limited_outputs
from streamtrain.planning.motion import with_demonstrated
from streamtrain.runtime.signature import InputPort, OutputPort, Signature
from tests.arm import arm_episodes
from tests.teleoperation import teleoperated


def measured(episodes, state="state", names=(), field="action"):
    key, spec = label_key("action"), Output("action", field, None, 0, "mse")
    rows = [{state: it["state"].astype(float), key: it["action"].astype(float)} for it in episodes]
    sample = Sample([SampledEpisode(len(it[key]), 0, it) for it in rows], frozenset([key]))
    shapes, moments = ({name: of(sample.stored(name)) for name in rows[0]} for of in (np.shape, Moments.of))
    label = Label(spec, FieldSpec(shapes[key][1:], np.dtype(float)), moments[key], 0)
    output = OutputPort("action", shapes[key][1:], "float64", "mse", 0, names=names)
    signature = Signature((InputPort(state, shapes[state][1:], "float64"),), (output,), 50)
    return with_demonstrated(signature, Task({}, {"action": label}, moments), sample)


def driven(seed=0):
    """Velocity commands for a point, a gripper, and a column that nothing explains."""
    rng, episodes = np.random.default_rng(seed), []
    for _ in range(10):
        velocity = np.repeat(rng.normal(size=(10, 2)), 8, axis=0)
        position = rng.normal(size=2) + np.cumsum(velocity, axis=0) / 50 - velocity / 50
        others = np.column_stack([np.arange(80) > 40, rng.normal(size=80)])
        episodes.append({"state": position, "speed": velocity, "action": np.hstack([velocity, others])})
    return episodes


def test_ranges_and_steps_leave_out_a_glitch():
    episodes = teleoperated()
    clean = measured(episodes)
    actions = [it["action"] for it in episodes]
    assert clean.outputs[0].high == tuple(np.concatenate(actions).max(axis=0))
    assert clean.outputs[0].motion.step == pytest.approx(np.abs(np.diff(actions, axis=1)).max(axis=(0, 1)))
    episodes[2]["action"][50, 1] = episodes[3]["state"][9, 0] = 65535
    glitched = measured(episodes)
    assert glitched.inputs[0].high == pytest.approx(clean.inputs[0].high)
    for name in ("step", "gap"):
        assert getattr(glitched.outputs[0].motion, name) == pytest.approx(
            getattr(clean.outputs[0].motion, name), rel=0.05
        )


def test_rotations_are_measured_the_short_way():
    motion = measured(arm_episodes()).outputs[0].motion
    assert (motion.periods[3], motion.quaternions, motion.two_valued) == (360, (4,), (8,))
    assert motion.step[3] == pytest.approx(2.4, abs=0.01) and max(motion.step[4:8]) < 0.02
    assert [(column, at) for column, _, at in motion.follows][:4] == [(0, 3), (1, 4), (2, 1), (3, 5)]
    assert motion.hold == ("last",) * 9


def test_velocities_are_stopped_and_doubt_is_left_to_the_user():
    def hold(episodes, **options):
        return measured(episodes, **options).outputs[0].motion.hold

    assert hold(driven()) == ("zero", "zero", "last", None)
    assert hold(driven(), names=("x", "y", "grip", "wheel_vel")) == ("zero", "zero", "last", "zero")
    assert hold([it | {"state": it["speed"]} for it in driven()], state="qvel")[:2] == ("zero", "zero")
    assert hold(driven(), names=("x", "y", "grip", "torque"))[3] is None
    trips = np.sin(np.linspace(0, np.pi, 50))[None, :, None] * np.arange(1, 6)[:, None, None]
    assert hold([{"state": it[:-1], "action": it[1:]} for it in trips]) == (None,)  # a speed and its odometry
    turn = np.linspace(0, 6, 100)[:, None] + np.arange(5)[:, None, None]
    circles = [{"state": it[:-1], "action": it[1:]} for it in np.concatenate([np.sin(turn), np.cos(turn)], 2)]
    assert "zero" not in hold(circles)


def test_a_constant_command_may_be_a_speed_and_a_twist_is_one():
    still = [it | {"action": np.tile([0.6, 0], (80, 1))} for it in driven()]
    assert measured(still).outputs[0].motion.hold == (None, "last")
    fixed_joint = [
        it | {"action": np.c_[it["action"], np.full(len(it["action"]), 0.6)]} for it in arm_episodes()
    ]
    assert measured(fixed_joint).outputs[0].motion.hold[-1] == "last"
    keys = [it | {"action": it["action"][:, 2:3] * [2, 0, 0]} for it in driven()]
    assert (
        measured(keys, names=("x", "y", "z"), field="cmd_vel/linear").outputs[0].motion.hold == ("zero",) * 3
    )


@pytest.fixture
def run():
    signature = measured(driven(), names=("x", "y", "grip", "wheel"))
    settings = SimpleNamespace(recipe="auto")
    return SimpleNamespace(
        record={"signature": signature.to_json()}, command="fit", settings=settings, path="r"
    )


def test_the_default_is_data_only_for_the_automatic_recipe(run):
    port = limited_outputs(run, None)["action"]
    assert (port.limits.low[2], port.limits.high[2], port.limits.step[2]) == (-0.05, 1.05, 1.25)
    run.settings.recipe = "plain"
    assert limited_outputs(run, None) == limited_outputs(run, "none") == {}
    assert limited_outputs(run, "data") == {"action": port}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "action:\n  low: -9\n  high: [9, 9, null, .inf]\n  speed: {x: 25}\n  hold: {wheel: zero}"),
        (
            "a.yml",
            "Low: \N{MINUS SIGN}9\nHIGH: {X: 9, y: 9e0}\nstep: [0.5, ~, none, inf]\nhold: {wheel: Zero}",
        ),
        ("a.toml", "[action]\nlow=-9\nhigh={x=9,y=9}\nstep={x=0.5}\nspeed={x=30}\nhold={wheel='zero'}"),
        ("a.json", '{"low": -9, "high": {"x": 9, "y": 9}, "step": {"x": 0.5}, "hold": {"wheel": "zero"}}'),
    ],
)
def test_a_file_gives_the_robots_own_limits(run, tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    port = limited_outputs(run, tmp_path / name)["action"]
    assert (port.limits.low, port.limits.high) == ((-9,) * 4, (9, 9, None, None))
    assert port.limits.step == (0.5, None, None, None) and port.motion.hold[3] == "zero"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no file"),
        ("", "it is empty"),
        ("- 1", "one entry a line"),
        ("actions:\n  low: 1", "Did you mean action"),
        ("action: 3", "must be followed by some of low"),
        ("low: 0\nmax_step: 1", "unknown key 'max_step'. Did you mean step"),
        ("low: 0\nLow: 1", "a key twice"),
        ("low: [1, 2]", "low has 2 values, and action has 4"),
        ("low: 1, 2, 3, 4", "a list of those in brackets"),
        ("low: 0,5", "must be a number"),
        ("high: nan", "must be a number"),
        ("step: 0", "above 0"),
        ("low: 2\nhigh: 1", r"action\[0\] \(x\) has a low of 2, above"),
        ("low: {z: 1}", "unknown column 'z'"),
        ("hold: stop", "unknown hold 'stop'"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(run, tmp_path, text, message):
    if text is not None:
        (tmp_path / "limits.yaml").write_text(text)
    with pytest.raises(st.StreamtrainError, match=message):
        limited_outputs(run, tmp_path / "limits.yaml")


def test_limits_that_cut_into_the_demonstrations_may_be_in_another_unit(run, tmp_path):
    (tmp_path / "limits.yaml").write_text("high: {y: 0.1}")
    with pytest.warns(StreamtrainWarning, match=r"in the data's units\? action\[1\] \(y\), -\d"):
        limited_outputs(run, tmp_path / "limits.yaml")
