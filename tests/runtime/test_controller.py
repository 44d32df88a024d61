"""The controller, with a policy whose plans arrive exactly when a test lets them."""

import threading
import time

import numpy as np
import pytest

import streamtrain as st
from streamtrain.errors import StreamtrainWarning
from tests.processes import wait_until
from tests.runtime.toy_policies import Ramp, limits, motion

pytestmark = pytest.mark.filterwarnings("ignore:holding the robot")


@pytest.fixture
def gated():
    """`gated(**options)` gives a `Ramp` and its controller. Only the first plan is made without `deliver`."""
    made = []

    def gated(**options):
        policy = Ramp(**{"rate": 0.01} | options)
        policy.gate = threading.Semaphore(1)
        made.append((policy, st.Controller(policy)))
        return made[-1]

    yield gated
    for policy, controller in made:
        policy.gate.release(100)
        controller.close()


def deliver(policy, controller):
    policy.gate.release()
    wait_until(controller._plan.done)


def run(controller, states):
    return [controller({"x": x})["action"].tolist() for x in states]


def positions(controller, states):
    return [position for position, _ in run(controller, states)]


def test_it_keeps_acting_while_it_plans_and_drops_the_late_actions(gated):
    policy, controller = gated()
    assert positions(controller, range(7)) == [1, 2, 3, 4, 5, 6, 7]
    deliver(policy, controller)  # from the state 4, three steps ago
    assert positions(controller, range(7, 12)) == [8, 9, 10, 11, 12]
    assert policy.seen == [0, 4] and controller.holding is None


def test_a_plan_that_disagrees_is_joined_without_a_jump(gated):
    policy, controller = gated(chunk=12)
    assert positions(controller, [0, 0, 0, 0, 14])[-1] == 5
    deliver(policy, controller)  # 10 further than the last plan
    assert positions(controller, [0] * 6) == pytest.approx([6 + 2, 7 + 4, 8 + 6, 9 + 8, 20, 21])


def test_a_late_plan_holds_positions_and_stops_velocities_until_a_current_one_arrives(gated):
    policy, controller = gated()
    run(controller, range(8))
    with pytest.warns(StreamtrainWarning, match=r"holding the robot \(hold 1\), since the plan is late"):
        assert run(controller, [8] * 5) == [[8, 0]] * 5
    deliver(policy, controller)  # all of its steps have passed
    assert run(controller, [8]) == [[8, 0]] and controller.holding == "the plan is late"
    deliver(policy, controller)
    assert run(controller, [8])[0] == pytest.approx([9.2, 1]) and controller.holding is None


@pytest.mark.parametrize("fault", ["exception", "observation"])
def test_a_failed_plan_holds_at_once_and_until_a_reset(gated, fault):
    policy, controller = gated()
    run(controller, range(4))
    policy.error = RuntimeError("the model broke") if fault == "exception" else None
    run(controller, [4 if fault == "exception" else np.nan])
    policy.gate.release(100)
    wait_until(lambda: controller.error)
    policy.error = None
    assert run(controller, range(20))[1:] == [run(controller, [0])[0]] * 19
    assert run(controller, [0])[0] in ([5, 0], [4, 0])
    assert controller.holding.endswith("the model broke" if fault == "exception" else "infinite value")
    controller.reset()
    assert run(controller, [100]) == [[101, 5]] and not controller.holding and not controller.error


def test_the_first_step_raises_since_there_is_nothing_to_hold(gated):
    _, controller = gated()
    with pytest.raises(st.StreamtrainError, match="lacks 'x'"):
        controller({})
    assert positions(controller, [3]) == [4]


def test_an_observation_that_cannot_be_copied_is_a_failure_too(gated):
    _, controller = gated(remembers=True)
    run(controller, [0])
    assert controller({"x": 0, "driver": [threading.Lock()]})["action"].tolist() == [1, 0]
    assert isinstance(controller.error, TypeError)


@pytest.mark.parametrize(("state", "held"), [(1.5, 2), (50, 50)])  # the second robot was moved meanwhile
def test_plans_from_before_a_pause_or_a_reset_are_never_used(gated, state, held):
    policy, controller = gated(
        rate=1000, motion=motion(2, hold=("last", "zero"), follows=((0, "x", 0),), gap=(1, 0))
    )
    run(controller, range(2))
    time.sleep(0.6)
    assert run(controller, [state]) == [[held, 0]] and controller.holding == "the control loop has paused"
    controller.reset()
    policy.gate.release(2)
    assert positions(controller, [-9]) == [-8]


def test_a_policy_that_remembers_sees_a_copy_of_every_step_in_order(gated):
    policy, controller = gated(remembers=True)
    buffer = np.zeros(1)
    for buffer[0] in range(8):
        controller({"x": buffer})
    deliver(policy, controller)
    wait_until(lambda: len(policy.seen) == 8)
    assert policy.seen == list(range(8))


def test_a_memory_that_falls_behind_is_a_failure_rather_than_a_growing_queue(gated):
    _, controller = gated(remembers=True)
    run(controller, range(1000))
    assert "cannot keep up" in controller.holding and controller._jobs.qsize() < 300


def test_limits_hold_across_plans_and_are_reported(gated):
    policy, controller = gated(limits=limits(2, step=(1.5, None), gap=(100, None)))
    commands = positions(controller, [0, 0, 0, 0, 50])
    assert not controller.limited
    deliver(policy, controller)
    commands += positions(controller, [0] * 3)
    assert commands == [1, 2, 3, 4, 5, 6.5, 8, 9.5] and controller.limited["action"].tolist() == [True, False]


def test_a_policy_without_chunks_gets_half_a_step_for_each_action(gated):
    policy, controller = gated(chunk=0, execute=1, rate=0.05)
    policy.gate.release(2)
    assert positions(controller, [0, 7, 3]) == [1, 8, 4]
    controller._wait_seconds = 0.01
    assert run(controller, [20]) == [[4, 0]] and controller.holding


def test_after_a_pause_a_policy_with_only_some_chunks_takes_new_ones(gated, monkeypatch):
    policy, controller = gated(chunk=0, execute=1, rate=0.05)
    policy.gate.release(9)
    calls, take = [], policy._take_one
    monkeypatch.setattr(policy, "_take_one", lambda call, given: calls.append(call) or take(call, given))
    for pause in (0, 0, 100, 0):
        controller._called_at = controller._called_at and controller._called_at - pause
        run(controller, [0])
    assert calls == ["step", "step", "plan", "step"]


def test_a_column_that_the_demonstrations_do_not_explain_needs_a_hold():
    policy = Ramp(motion=motion(2, hold=("last", None)), names=("x", "wheel"))
    with pytest.raises(st.StreamtrainError, match=r"still in action\[1\] \(wheel\)\. Give hold="):
        st.Controller(policy)
    for hold, message in (
        ("stop", "takes 'last' or 'zero'"),
        (["zero"], "list of 2"),
        ("zero", "contradicts"),
        ({"a": "zero"}, "'a'"),
    ):
        with pytest.raises(st.StreamtrainError, match=message):
            st.Controller(policy, hold=hold)
    with st.Controller(policy, hold={"action": ["last", "zero"]}) as controller:
        assert positions(controller, [1]) == [2]
    with pytest.raises(st.StreamtrainError, match="closed"):
        controller({"x": 1})


def test_planning_twice_in_a_row_warns_only_if_the_policy_remembers(recwarn):
    for remembers, observes in ((False, False), (True, True), (True, False)):
        assert not recwarn
        policy = Ramp(remembers=remembers)
        for _ in range(3):
            assert policy.plan({"x": 0})["action"][:, 0].tolist() == list(range(1, 9))
            if observes:
                policy.observe({"x": 0})
    assert len(recwarn) == 1 and "call observe()" in str(recwarn[0].message)


def test_a_position_cannot_be_held_at_a_zero_that_it_never_reached():
    with pytest.raises(st.StreamtrainError, match=r"action\[0\] moves like a position.*no demonstration"):
        st.Controller(Ramp(low=(1, 0), high=(2, 5)), hold=["zero", "zero"])
    with pytest.warns(UserWarning, match="whatever its limits are"):
        st.Controller(Ramp(low=(-1, 0), high=(2, 5)), hold=["zero", "zero"]).close()


def test_a_start_from_which_the_first_command_would_jump_is_reported():
    port = {"limits": limits(2, low=(10, None), step=(1, None), gap=(2, None))}
    policy = Ramp(**port)._configure(None, True, False, None)
    with pytest.raises(st.StreamtrainError, match=r"x.* is 7, and action\[0\] is limited to 10.*would jump"):
        policy.plan({"x": [7]})
    assert policy.plan({"x": [9]})["action"][0, 0] == 10
