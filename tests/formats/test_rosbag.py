"""ROS bags: their fields, and the steps that their topics are aligned into."""

import json
import shlex
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.errors import StreamtrainWarning
from streamtrain.settings.definitions import Settings
from tests.episodes import collect, defaults_of, problems_of
from tests.formats.bag_writers import (
    GRIP,
    KINDS,
    arm_messages,
    compressed,
    image,
    joints,
    twist,
    write_bag,
)
from tests.formats.writers import assert_same, encoded

PIXELS = np.random.default_rng(0).integers(256, size=(16, 20, 3), dtype=np.uint8)
DEPTH = (np.arange(320).reshape(16, 20, 1) * 100).astype(np.uint16)
POSITION = "joint_states/position"


def only_step(tmp_path, *message, kind="mcap"):
    episode = st.open_dataset(write_bag(tmp_path / "one", [message], kind), topics=message[1])[0]
    return {name: rows[0] for name, rows in episode.items() if name != "timestamp"}


@pytest.mark.parametrize(
    ("kind", "compression"),
    [("bag", None), ("bag", "LZ4"), ("db3", None), ("db3", "FILE"), ("db3", "MESSAGE"), ("mcap", "STORAGE")],
)
def test_every_storage_gives_the_same_episode(tmp_path, kind, compression):
    expected = st.open_dataset(write_bag(tmp_path / "plain", arm_messages()))
    write_bag(tmp_path / "other" / "demo", arm_messages(), kind, compression)
    dataset = st.open_dataset((tmp_path / "other").rename(tmp_path / "what? #1"))
    assert dataset.episode_keys == ["demo.bag" if kind == "bag" else "demo"]
    assert_same(dataset[0], expected[0])
    assert dataset.rate == pytest.approx(10) and dataset.spec[POSITION].names == ("pan", "lift", "finger")
    chosen = defaults_of(dataset)
    assert chosen.inputs == ("camera/compressed/data", POSITION)
    assert chosen.outputs == ("cmd_vel/linear", "cmd_vel/angular")
    assert "each message of /camera/compressed" in chosen.notes[0] and "recorder's time" in chosen.notes[0]


TICKS = some.lists(some.integers(0, 40), min_size=1, max_size=12)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(TICKS, TICKS, TICKS, some.booleans())
def test_a_step_has_the_latest_message_and_never_a_later_one(tmp_path_factory, arm, hand, commands, is_grid):
    arm, hand, commands = ([tick / 10 for tick in sorted(ticks)] for ticks in (arm, hand, commands))
    messages = [joints(it, **dict([("a", n), ("b", -n)][:: (-1) ** n])) for n, it in enumerate(arm)]
    messages += [*(joints(it, c=n) for n, it in enumerate(hand)), *map(twist, commands, range(99))]
    bag = write_bag(tmp_path_factory.mktemp("bags") / "demo", messages)
    options = {"rate": 4} if is_grid else {"clock": "cmd_vel"}
    dataset = st.open_dataset(bag, topics="joint_states,cmd_vel", **options)
    first, last = min(arm + hand + commands), max(arm + hand + commands)
    steps = (
        [round(first + n / 4, 6) for n in range(int((last - first) * 4 + 1e-6) + 1)] if is_grid else commands
    )
    kept = [it for it in steps if it >= max(arm[0], hand[0], commands[0])]
    if not kept:
        with pytest.raises(st.StreamtrainError, match="no step after the first message"):
            dataset[0]
        return
    latest = np.array([[sum(it <= step for it in own) - 1 for own in (arm, hand, commands)] for step in kept])
    columns = dict(zip(dataset.spec[POSITION].names, dataset[0][POSITION].T.tolist(), strict=True))
    assert columns == {"a": latest[:, 0].tolist(), "b": (-latest[:, 0]).tolist(), "c": latest[:, 1].tolist()}
    assert dataset[0]["cmd_vel/linear"][:, 0].tolist() == latest[:, 2].tolist()
    np.testing.assert_allclose(dataset[0]["timestamp"], np.subtract(kept, kept[0]), atol=1e-9)
    counted = [it["message"].split()[2] for it in problems_of(dataset, "late topic")]
    assert counted == [str(len(steps) - len(kept))] * (kept != steps)


@pytest.mark.parametrize("kind", KINDS)
def test_the_header_time_can_be_used(tmp_path, kind):
    late = [joints(n + 0.5, stamp=stamp, a=n) for n, stamp in enumerate([0, 2.25, 1, 3])]
    bag = write_bag(tmp_path / "demo", [*late, *(twist(n, 1) for n in (1, 2, 3))], kind)
    for time, expected in (("recorder", [0, 1, 2]), ("header", [2, 2, 3])):
        dataset = st.open_dataset(bag, clock="/cmd_vel", time=time)
        assert dataset[0][POSITION][:, 0].tolist() == expected and time in defaults_of(dataset).notes[0]


def test_headers_on_another_clock_are_refused(tmp_path):
    bag = write_bag(tmp_path / "demo", [joints(0, stamp=-5000, a=1), twist(0.5, 1)])
    with pytest.raises(st.StreamtrainError, match=r"different clocks.*time=recorder"):
        st.open_dataset(bag, time="header")[0]


@pytest.mark.parametrize("kind", ["bag", "mcap"])
@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        (
            "geometry_msgs/PoseStamped",
            {"pose": {"position": {"y": 2}, "orientation": {"w": 1}}},
            {"pose/position": [0, 2, 0], "pose/orientation": [0, 0, 0, 1]},
        ),
        (
            "nav_msgs/Odometry",
            {"twist": {"twist": {"angular": {"z": 3}}}},
            {"twist/twist/angular": [0, 0, 3]},
        ),
        ("sensor_msgs/Joy", {"axes": [0.5, -1], "buttons": [0, 1]}, {"axes": [0.5, -1], "buttons": [0, 1]}),
        ("std_msgs/Float64MultiArray", {"data": [1, 2]}, {"data": [1, 2]}),
        ("std_msgs/String", {"data": "open it"}, {"data": "open it"}),
        (
            "my_msgs/Grip",
            {"width": 0.25, "pads": [4, 5], "closed": True},
            {"width": 0.25, "pads": [4, 5], "closed": True},
        ),
        ("sensor_msgs/LaserScan", {"ranges": [1, np.inf, np.nan], "range_max": 8}, {"ranges": [1, 8, 8]}),
        (
            "trajectory_msgs/JointTrajectory",
            {"joint_names": ["a"], "points": [{"positions": [7]}]},
            {"points/0/positions": [7]},
        ),
        (
            "tf2_msgs/TFMessage",
            {"transforms": [{"child_frame_id": "hand", "transform": {"translation": {"x": 1}}}]},
            {"transforms/hand/transform/translation": [1, 0, 0]},
        ),
    ],
)
def test_a_field_is_the_topic_and_the_path_in_the_message(tmp_path, kind, name, values, expected):
    step = only_step(tmp_path, 0, "/robot/it", name, values, kind=kind)
    assert {path: step[f"robot/it/{path}"].tolist() for path in expected} == expected
    assert not [field for field in step if "header" in field or "OPEN" in field]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (image(0, PIXELS, "rgb8", padding=3), PIXELS),
        (image(0, PIXELS[..., ::-1], "bgr8"), PIXELS),
        (image(0, PIXELS[..., [2, 1, 0, 0]], "bgra8"), PIXELS),
        (image(0, PIXELS[..., 0], "mono8"), PIXELS[..., :1]),
        (image(0, DEPTH.astype(">u2"), "16UC1"), DEPTH),
        (image(0, np.where(DEPTH > 0, DEPTH, np.nan).astype("f4"), "32FC1"), DEPTH.astype("f4")),
        (
            image(0, np.tile(np.uint8([[81, 90], [81, 240]]), (16, 10, 1)), "yuyv"),
            np.full((16, 20, 3), np.uint8([254, 0, 0])),
        ),
        (
            image(0, np.tile(np.uint8([[90, 81], [240, 81]]), (16, 10, 1)), "yuv422"),
            np.full((16, 20, 3), np.uint8([254, 0, 0])),
        ),
        (compressed(0, encoded(PIXELS), "bgr8; png compressed bgr8"), PIXELS),
        (compressed(0, encoded(PIXELS[..., ::-1]), "rgb8; png compressed rgb8"), PIXELS),
        (
            compressed(0, encoded(np.full_like(PIXELS, (200, 30, 30)), "jpeg"), "jpeg"),
            np.full_like(PIXELS, (200, 30, 30)),
        ),
        (compressed(0, bytes(12) + bytes(encoded(DEPTH[..., 0])), "16UC1; compressedDepth png"), DEPTH),
        (
            compressed(
                0,
                struct.pack("<iff", 0, 1000, -100) + bytes(encoded(DEPTH[..., 0])),
                "32FC1; compressedDepth",
            ),
            np.where(DEPTH > 0, 1000 / (DEPTH.astype("f4") + 100), 0),
        ),
    ],
)
def test_images_come_out_as_rgb_or_as_depth(tmp_path, message, expected):
    (frame,) = only_step(tmp_path, *message).values()
    assert (frame.dtype, frame.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(frame.astype(float), expected, atol=2 * (message[3].get("format") == "jpeg"))


@pytest.mark.parametrize("kind", KINDS)
def test_any_window_of_a_camera_has_the_frames_of_its_steps(tmp_path, kind):
    seconds = [0, 0.1, 0.1, 0.1, 0.35, 0.4, 0.8]
    frames = [image(it, np.full((16, 16), n, np.uint8), "mono8") for n, it in enumerate(seconds)]
    loader = st.open_dataset(write_bag(tmp_path / "demo", frames, kind), rate=10).loader
    column, expected = (
        loader.load(loader.list_episodes()[0]).entries["camera/image_raw/data"],
        [0, 3, 3, 3, 5, 5, 5, 5, 6],
    )
    for start in range(9):
        assert column.read(start, min(start + 3, 9))[:, 0, 0, 0].tolist() == expected[start : start + 3]


def test_a_type_without_a_definition_is_left_out_until_the_user_gives_one(tmp_path):
    grips = [(n / 10, "/grip", "my_msgs/Grip", {"width": n, "pads": [1]}) for n in range(20)]
    bag = write_bag(tmp_path / "demo", [*arm_messages(camera=False), *grips], "db3")
    with closing(sqlite3.connect(bag / "demo.db3")) as database, database:
        database.execute("DELETE FROM message_definitions")  # as in Humble and before
    dataset = st.open_dataset(bag)
    assert POSITION in dataset.spec and "grip/width" not in dataset.spec
    assert "/grip has the type my_msgs/msg/Grip" in defaults_of(dataset).notes[1]
    with pytest.raises(st.StreamtrainError, match="definitions=PATH"):
        st.open_dataset(bag, topics="/grip")
    (folder := tmp_path / "src" / "my_msgs" / "msg").mkdir(parents=True)
    (folder / "Grip.msg").write_text(GRIP["my_msgs/msg/Grip"], newline="\r\n")
    assert st.open_dataset(bag, topics="grip", definitions=tmp_path / "src")[0][
        "grip/width"
    ].tolist() == list(range(20))


def test_the_files_of_a_split_recording_are_one_episode(tmp_path):
    messages = arm_messages(seconds=3)
    whole = st.open_dataset(write_bag(tmp_path / "whole", messages))[0]
    parts = [[it for it in messages if int(it[0]) == n] for n in range(3)]
    for n, part in enumerate(parts):
        write_bag(tmp_path / "ros1" / f"run_2024-05-01-10-00-0{n}_{n}", part, "bag")
        write_bag(tmp_path / "ros1" / f"demo_{n}", arm_messages(n, start=5 * n), "bag")
        (tmp_path / "ros2").mkdir(exist_ok=True)
        (write_bag(tmp_path / str(n), part) / f"{n}.mcap").rename(tmp_path / "ros2" / f"run_{n}.mcap")
    dataset = st.open_dataset(tmp_path / "ros1")
    assert dataset.episode_keys == ["demo_0.bag", "demo_1.bag", "demo_2.bag", "run_2024-05-01-10-00-00_0.bag"]
    assert_same(dataset[3], whole)
    assert len(st.open_dataset(tmp_path / "ros1", join_files=False)) == 6
    assert_same(st.open_dataset(tmp_path / "ros2")[0], whole)  # a recorder that was killed leaves no metadata
    listed = "rosbag2_bagfile_information:\n  relative_file_paths: [run_0.mcap, run_1.mcap, run_2.mcap]"
    (tmp_path / "ros2" / "metadata.yaml").write_text(listed)
    assert_same(st.open_dataset(tmp_path / "ros2")["ros2"], whole)
    (tmp_path / "ros2" / "run_1.mcap").unlink()
    with pytest.raises(st.StreamtrainError, match=r"run_1\.mcap is missing"):
        st.open_dataset(tmp_path / "ros2")


def test_joints_are_matched_by_name_across_bags(tmp_path):
    for name, positions in {
        "a": {"x": 1, "y": 2},
        "b": {"y": 2, "x": 1},
        "c": {"x": 1, "y": 2},
        "d": {"x": 1, "z": 2},
    }.items():
        write_bag(tmp_path / name, [joints(n / 10, **positions) for n in range(5)])
    dataset = st.open_dataset(tmp_path)
    assert dataset["b"][POSITION][0].tolist() == [1, 2]
    with pytest.raises(st.StreamtrainError, match="columns x, z here, but x, y in the first bag"):
        dataset["d"]


def test_a_topic_that_falls_silent_is_a_finding(tmp_path):
    write_bag(tmp_path / "good", arm_messages(0))
    write_bag(
        tmp_path / "bad", [it for it in arm_messages(1) if it[0] < 1 or it[3].get("name") != ["finger"]]
    )
    (found,) = problems_of(st.open_dataset(tmp_path), "stale")
    assert (found["episode"], found["field"], found["step"], found["severity"]) == (
        "bad",
        POSITION,
        11,
        "warning",
    )


def test_a_field_that_changes_its_size_is_named(tmp_path):
    messages = [(n, "/it", "std_msgs/Float64MultiArray", {"data": [1, 2][: 2 - n]}) for n in range(2)]
    with pytest.warns(StreamtrainWarning, match="'it/data' is absent from some messages, or differs in size"):
        assert "it/data" not in st.open_dataset(write_bag(tmp_path / "demo", messages), topics="it").spec


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_bag_is_a_bad_episode(tmp_path, kind):
    for n in range(3):
        write_bag(tmp_path / f"demo{n}", arm_messages(n), kind)
    file = next(it for it in sorted(tmp_path.rglob(f"*.{kind}")))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    dataset = st.open_dataset(tmp_path)
    assert len(dataset) == 3 and len(dataset[1][POSITION]) == 19
    with pytest.raises(st.StreamtrainError, match=rf"demo0\.{kind} is truncated or damaged"):
        dataset[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topics": "joint_state"}, "Did you mean /joint_states"),
        ({"clock": "cmd_vel", "rate": 5}, "Give only one"),
        ({"clock": "*"}, "takes one topic"),
        ({"on_change": "cmd_vel"}, "the value that cmd_vel starts with"),
        ({"rate": "fast"}, "steps per second above 0"),
        ({"rate": 1e12}, "above the limit"),
        ({"time": "wall"}, "Choose from: recorder, header"),
    ],
)
def test_a_bad_option_is_named(tmp_path, options, message):
    with pytest.raises(st.StreamtrainError, match=message):
        st.open_dataset(write_bag(tmp_path / "demo", arm_messages()), **options)[0]


def test_loader_processes_give_the_same_windows(tmp_path):
    for n in range(3):
        write_bag(tmp_path / f"demo{n}", arm_messages(n), KINDS[n])
    dataset = st.open_dataset(tmp_path)
    assert collect(dataset, batch_size=4, window=3, workers=2) == collect(
        dataset, batch_size=4, window=3, workers=0
    )


def test_a_table_of_notes_does_not_hide_the_bags_but_converted_episodes_do(tmp_path):
    write_bag(tmp_path / "demo_0", arm_messages(), "bag")
    (tmp_path / "notes.csv").write_text("episode,instruction\n0,wave\n")
    assert st.open_dataset(tmp_path)[0]["instruction"][0] == "wave"
    np.savez(tmp_path / "demo_0.npz", action=np.zeros((3, 2)))
    with pytest.warns(UserWarning, match="give --format rosbag"):
        assert st.open_dataset(tmp_path).loader.format_name == "episodes"


@pytest.mark.parametrize("has_command", [True, False])
def test_inspect_lists_the_topics_and_proposes_a_command_that_works(tmp_path, capsys, has_command):
    log = [(n / 10, "/rosout", "std_msgs/String", {"data": "fine"}) for n in range(20)]
    for n in range(3):
        messages = [it for it in arm_messages(n, camera=False) if has_command or it[1] != "/cmd_vel"]
        write_bag(tmp_path / "my bags" / f"demo{n}", messages + log)
    inspect = ["inspect", "--episodes-dir", str(tmp_path / "my bags"), "--workers", "0"]
    main([*inspect, "--json"])
    found = json.loads(capsys.readouterr().out)
    listed = [(it["topic"], it["type"], round(it["rate"], -1), it["read"]) for it in found["topics"]][-2:]
    assert listed == [
        ("/joint_states", "sensor_msgs/msg/JointState", 80, True),
        ("/rosout", "std_msgs/msg/String", 10, False),
    ]
    main(inspect)
    assert capsys.readouterr().out.rstrip().endswith(found["command"])
    assert found["command"].endswith("cmd_vel/angular" if has_command else f"{POSITION}@1")
    short = [
        "--recipe",
        "plain",
        "--quick",
        "--memory",
        "none",
        "--workers",
        "0",
        "--run-dir",
        str(tmp_path / "run"),
    ]
    assert main([*shlex.split(found["command"])[1:], *short]) == 0
    assert ("cmd_vel/linear: x" in capsys.readouterr().out) == has_command  # two outputs have a column x


def test_a_topic_that_only_announces_changes_costs_no_steps_once_its_first_value_is_given(tmp_path):
    closing = [(1.5, "/gripper/command", "std_msgs/Float64", {"data": 1})]
    for n in range(3):
        write_bag(tmp_path / f"demo{n}", arm_messages(n) + closing * (n > 0))
    plain = st.open_dataset(tmp_path)
    assert [it["severity"] for it in problems_of(plain, "late topic")] == ["warning"] * 2
    assert "on_change=/gripper/command:VALUE" in problems_of(plain, "missing field")[0]["message"]
    dataset = st.open_dataset(tmp_path, on_change="gripper/command:-1")
    assert [it["gripper/command/data"].tolist() for it in dataset][:2] == [[-1] * 19, [-1] * 14 + [1] * 5]
    assert not [it for it in dataset.statistics()["problems"] if it["severity"] != "remark"]


def test_the_proposed_command_keeps_the_given_flags_and_skips_bad_bags(tmp_path, capsys):
    for n in range(3):
        write_bag(tmp_path / f"demo{n}", arm_messages(n), "bag")
    (tmp_path / "demo3.bag").write_bytes(b"#ROSBAG V2.0\n")
    main(["inspect", "--episodes-dir", str(tmp_path), "--workers", "0", "--exclude", "demo0.bag", "--json"])
    assert " --exclude demo0.bag --on-error skip " in json.loads(capsys.readouterr().out)["command"]
    assert Settings(format_options={"topics": ["/a", "/b"]}).format_options == {"topics": "/a,/b"}
