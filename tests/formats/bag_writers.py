"""Writes ROS bags with the rosbags library. A message is given as a type and nested dicts of its values."""

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from tests.formats.writers import encoded

KINDS = ("bag", "db3", "mcap")
START = 1_700_000_000 * 10**9
GRIP = {"my_msgs/msg/Grip": "float32 width\nint32[] pads\nbool closed\nuint8 OPEN=1\n"}


def at(seconds):
    return START + round(seconds * 1e9)


def store_of(kind):
    store = get_typestore(Stores.ROS1_NOETIC if kind == "bag" else Stores.ROS2_HUMBLE)
    tf = {"tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms"} if kind == "bag" else {}
    for name, text in (GRIP | tf).items():
        store.register(get_types_from_msg(text, name))
    return store


def message(store, name, values):
    """Whatever `values` leaves out is zero or empty."""

    def member(node, details, value):
        if node == Nodetype.NAME:
            return message(store, details, value or {})
        if node == Nodetype.BASE:
            return ("" if details[0] == "string" else 0) if value is None else value
        (inner, kind), size = details
        if inner == Nodetype.NAME or kind[0] == "string":
            return [member(inner, kind, it) for it in value or ()]
        if isinstance(value, bytes):
            return np.frombuffer(value, np.uint8)
        return np.array([0] * size * (node == Nodetype.ARRAY) if value is None else value, kind[0])

    return store.types[name](**{it: member(*kind, values.get(it)) for it, kind in store.fielddefs[name][1]})


def full_name(name):
    return name.replace("/", "/msg/")


def write_bag(path, messages, kind="mcap", compression=None):
    """Each message is its second, topic, type and values. Returns the path of the file, or of the folder."""
    store = store_of(kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "bag":
        writer, serialize = rosbag1.Writer(path := path.with_name(f"{path.name}.bag")), store.serialize_ros1
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin["MCAP" if kind == "mcap" else "SQLITE3"]
        writer, serialize = rosbag2.Writer(path, version=9, storage_plugin=plugin), store.serialize_cdr
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for second, topic, name, values in sorted(messages, key=lambda it: it[0]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, full_name(name), typestore=store)
            data = serialize(message(store, full_name(name), values), full_name(name))
            writer.write(connections[topic], at(second), data)
    return path


def header(second):
    return {"stamp": dict(zip(("sec", "nanosec"), divmod(at(second), 10**9), strict=True))}


def joints(second, topic="/joint_states", stamp=None, **positions):
    values = {"name": list(positions), "position": list(positions.values()), "velocity": [0] * len(positions)}
    return (
        second,
        topic,
        "sensor_msgs/JointState",
        values | ({"header": header(stamp)} if stamp is not None else {}),
    )


def twist(second, speed):
    return second, "/cmd_vel", "geometry_msgs/Twist", {"linear": {"x": speed}, "angular": {"z": -speed}}


def image(second, pixels, encoding, topic="/camera/image_raw", padding=0):
    rows = np.pad(np.frombuffer(pixels.tobytes(), np.uint8).reshape(len(pixels), -1), [(0, 0), (0, padding)])
    values = {
        "height": pixels.shape[0],
        "width": pixels.shape[1],
        "step": rows.shape[1],
        "data": rows.tobytes(),
    }
    values |= {"encoding": encoding, "is_bigendian": pixels.dtype.byteorder == ">"}
    return second, topic, "sensor_msgs/Image", values


def compressed(second, data, stated, topic="/camera/compressed"):
    return second, topic, "sensor_msgs/CompressedImage", {"format": stated, "data": bytes(data)}


def arm_messages(seed=0, seconds=2, camera=True, start=0.0):
    """Joints at 50 Hz in varying order, a gripper on that topic, a command at 20 Hz, a camera at 10 Hz."""
    rng, found = np.random.default_rng(seed), []
    for tick in range(int(50 * seconds)):
        second = start + tick / 50
        pairs = [("pan", np.sin(second + seed)), ("lift", np.cos(2 * second + seed))]
        found.append(joints(second, **dict(pairs[:: 1 if tick % 3 == 0 else -1])))
        if tick % 2:
            found.append(joints(second + 0.001, finger=second / 10))
        if tick % 5 == 0 and camera:
            frame = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
            found.append(compressed(second + 0.005, encoded(frame), "rgb8; png compressed bgr8"))
    return found + [
        twist(start + tick / 20 + 0.002, np.sin(tick / 9 + seed)) for tick in range(int(20 * seconds))
    ]
