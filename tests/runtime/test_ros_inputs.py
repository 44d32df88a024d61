"""A live node sees what training saw."""

import array
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import streamtrain as st
from streamtrain.planning.ros import live_alignment
from tests.episodes import fit_briefly
from tests.formats.bag_writers import arm_messages, at, full_name, joints, message, store_of, write_bag

STORE = store_of("mcap")
CAMERA, POSITION = "camera/compressed/data", "joint_states/position"


def live(folder, inputs=(POSITION,), **options):
    alignment = live_alignment(st.open_dataset(folder, **options).loader, inputs)
    return st.RosInputs(SimpleNamespace(signature=SimpleNamespace(alignment=alignment)))


def send(inputs, second, topic, name, values):
    inputs.add(topic, message(STORE, full_name(name), values), at(second))


def replayed(inputs, messages):
    """The observation at each message of the clock."""
    for it in sorted(messages, key=lambda it: it[0]):
        if it[1] in inputs.topics:
            send(inputs, *it)
        if it[1] == inputs.clock and (observation := inputs.observation(at(it[0]))):
            yield observation


def test_an_export_makes_the_steps_of_a_bag_from_its_messages(tmp_path):
    for n in range(3):
        write_bag(tmp_path / "bags" / f"demo{n}", arm_messages(n))
    fields = {"define": {"arm": f"{POSITION}[lift]"}, "inputs": [CAMERA, "arm", POSITION]}
    fit_briefly(tmp_path / "bags", run_dir=tmp_path / "run", memory="none", **fields)
    st.export(tmp_path / "run", "onnx", tmp_path / "policy")
    runner = runpy.run_path(str(tmp_path / "policy" / "runner.py"))
    episode = st.open_dataset(tmp_path / "bags")[2]
    for policy, make in (
        (runner["load_policy"](tmp_path / "policy"), runner["RosInputs"]),
        (st.load_policy(tmp_path / "run"), st.RosInputs),
    ):
        inputs = make(policy)
        assert inputs.topics == {
            "/camera/compressed": "sensor_msgs/msg/CompressedImage",
            "/joint_states": "sensor_msgs/msg/JointState",
        }
        seen = list(replayed(inputs, arm_messages(2)))
        for name in (CAMERA, POSITION):
            np.testing.assert_array_equal([it[name] for it in seen], episode[name])
        np.testing.assert_array_equal(np.ravel([it["arm"] for it in seen]), episode[POSITION][:, 1])
        assert policy(seen[0])["cmd_vel/linear"].shape == (3,)


def test_there_is_no_observation_while_a_joint_is_missing_or_stale(tmp_path):
    inputs = live(write_bag(tmp_path / "demo", arm_messages()))
    assert inputs.observation(at(0)) is None and inputs.waiting == "/joint_states has had no message yet"
    send(inputs, *joints(0, lift=2, pan=1))
    assert inputs.observation(at(0)) is None and inputs.waiting.endswith("no message for finger")
    send(inputs, *joints(0.01, finger=3))
    send(inputs, *joints(0.03, finger=4))
    assert inputs.observation(at(0.02))[POSITION].tolist() == [1, 2, 3] and inputs.waiting is None
    send(inputs, *joints(1, lift=2, pan=1))
    assert inputs.observation(at(1)) is None and inputs.waiting.endswith("stale: its values are 0.97 s old")


def test_by_header_time_a_message_that_arrives_late_does_not_replace_a_newer_one(tmp_path):
    inputs = live(
        write_bag(tmp_path / "demo", [joints(n / 10, stamp=n / 10, a=n) for n in range(9)]), time="header"
    )
    for stamp, used in ((0.2, 0.2), (0.1, 0.2), (0.4, 0.2), (0.25, 0.25)):
        send(inputs, *joints(0.3, stamp=stamp, a=stamp))
        assert inputs.observation(at(0.3))[POSITION].tolist() == [used]


class FromRospy:
    __slots__ = ["header", "name", "position", "velocity"]


class FromRclpy:
    @classmethod
    def get_fields_and_field_types(cls):
        return dict.fromkeys(FromRospy.__slots__, "")


@pytest.mark.parametrize(
    ("kind", "numbers"), [(FromRospy, tuple), (FromRclpy, lambda it: array.array("d", it))]
)
def test_the_message_classes_of_both_client_libraries_are_read(tmp_path, kind, numbers):
    inputs, given = live(write_bag(tmp_path / "demo", arm_messages())), kind()
    given.header, given.name = None, ["finger", "lift", "pan"]
    given.position, given.velocity = numbers([3.0, 2.0, 1.0]), numbers([])
    inputs.add("joint_states", given)
    assert inputs.observation()[POSITION].tolist() == [1, 2, 3]


def test_mistakes_are_named(tmp_path):
    inputs = live(write_bag(tmp_path / "demo", arm_messages()))
    for call, text in (
        (lambda: st.RosInputs(object()), "trained on ROS bags"),
        (lambda: inputs.add("/joint_state", None), "Did you mean /joint_states"),
        (lambda: inputs.observation(1.5), "whole number of nanoseconds"),
    ):
        with pytest.raises(st.StreamtrainError, match=text):
            call()


def test_a_topic_that_only_announces_changes_starts_with_its_given_value(tmp_path):
    change = 1.0, "/hand", "std_msgs/Float64", {"data": 1}
    inputs = live(
        write_bag(tmp_path / "demo", [*arm_messages(), change]), ["hand/data"], on_change="hand:0.5"
    )
    assert inputs.observation(at(0)) == {"hand/data": 0.5}
    send(inputs, *change)
    assert inputs.observation(at(60)) == {"hand/data": 1}
