"""Times a first pass over a ROS bag beside a bare rosbags loop, and an epoch from S3 beside a local one.

It needs the `ros` and `remote` extras, and for S3 the program `weed` of SeaweedFS.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import simplejpeg
from harness.output import run_main, table
from harness.s3_server import S3Server, program
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

import streamtrain as st

BARE_LOOP = """
import pathlib, sys, simplejpeg
from rosbags.highlevel import AnyReader
with AnyReader([pathlib.Path(sys.argv[1])]) as reader:
    for connection, _, data in reader.messages():
        message = reader.deserialize(data, connection.msgtype)
        if connection.msgtype.endswith("CompressedImage"):
            simplejpeg.decode_jpeg(message.data)
"""
FIRST_PASS = """
import sys, streamtrain as st
dataset, (workers, size) = st.open_dataset(sys.argv[1]), map(eval, sys.argv[2:])
with st.EpisodeStream(dataset, 4, window=16, workers=workers, image_size=size) as stream:
    for batch in stream:
        pass
"""
WAYS = {
    "in the caller": (0, None),
    "with loader processes": (None, None),
    "and shrunk to 96 pixels": (None, 96),
}


def write_bag(path: Path, seconds: int, cameras: int) -> None:
    """Joint states at 300 Hz, a command at 30 Hz, and 640x480 JPEG cameras at 30 Hz."""
    store, rng = get_typestore(Stores.ROS2_HUMBLE), np.random.default_rng(0)
    types = {name.rpartition("/")[2]: kind for name, kind in store.types.items() if "shape_msgs" not in name}
    header = types["Header"](types["Time"](0, 0), "base")
    scene = rng.integers(240, size=(30, 40, 3)).repeat(16, 0).repeat(16, 1)
    frames = [
        simplejpeg.encode_jpeg((scene + rng.integers(16, size=scene.shape)).astype(np.uint8))
        for _ in range(8)
    ]
    with Writer(path, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        connections = {}
        for tick in range(300 * seconds):
            joints = types["JointState"](header, [f"joint{n}" for n in range(7)], *rng.random((3, 7)))
            messages = {"/joint_states": joints}
            if tick % 10 == 0:
                frame = types["CompressedImage"](header, "jpeg", np.frombuffer(frames[tick % 8], np.uint8))
                messages |= {"/command": joints} | {f"/camera{n}/compressed": frame for n in range(cameras)}
            for topic, message in messages.items():
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
                writer.write(
                    connections[topic],
                    10**18 + tick * 10**7 // 3,
                    store.serialize_cdr(message, message.__msgtype__),
                )


def process_seconds(source: str, *arguments: object) -> float:
    """The time of a new process with an empty cache."""
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as cache:
        began, environment = time.perf_counter(), os.environ | {"STREAMTRAIN_CACHE_HOME": cache}
        subprocess.run([sys.executable, "-c", source, *map(str, arguments)], env=environment, check=True)
        return time.perf_counter() - began


def second_epoch_seconds(place: object) -> float:
    """Without the cache of decoded episodes, which would hide where the files are."""
    with st.EpisodeStream(st.open_dataset(str(place)), 8, window=16, epochs=2, cache_bytes=0) as stream:
        ends = [time.perf_counter() for _ in stream]
    return ends[-1] - ends[len(ends) // 2 - 1]


def medians(calls: dict[str, Callable[[], float]], repeats: int) -> list[tuple[str, float, float]]:
    """The calls take turns. Each row has a median, and its ratio to the first row's."""
    rounds = [[call() for call in calls.values()] for _ in range(repeats)]
    found = list(map(statistics.median, zip(*rounds, strict=True)))
    return [(name, it, it / found[0]) for name, it in zip(calls, found, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120, help="the length of the bag")
    parser.add_argument("--episodes", type=int, default=200, help="the number of episodes on the server")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="streamtrain-") as scratch:
        for cameras in (2, 0) if arguments.seconds else ():
            write_bag(bag := Path(scratch, f"bag{cameras}"), arguments.seconds, cameras)
            calls = {"bare rosbags loop": lambda bag=bag: process_seconds(BARE_LOOP, bag)}
            for way, options in list(WAYS.items())[: 3 if cameras else 2]:
                calls[f"streamtrain, {way}"] = lambda given=(bag, *options): process_seconds(
                    FIRST_PASS, *given
                )
            title = f"A bag of {arguments.seconds} s with {cameras} cameras"
            print(
                table(title, ("first pass", "seconds", "ratio"), medians(calls, arguments.repeats)),
                flush=True,
            )
        if arguments.episodes and program():
            os.environ["STREAMTRAIN_CACHE_HOME"] = str(Path(scratch, "cache"))
            (folder := Path(scratch, "demos")).mkdir()
            frames = np.random.default_rng(0).integers(256, size=(100, 96, 96, 3), dtype=np.uint8) // 64
            for number in range(arguments.episodes):
                np.savez_compressed(folder / f"{number}.npz", camera=frames, action=np.full((100, 7), number))
            with S3Server(Path(tempfile.mkdtemp(dir=scratch))) as server:
                os.environ |= server.environment
                places = {"local": folder, "S3": server.upload(folder, "demos")}
                calls = {
                    name: lambda place=place: second_epoch_seconds(place) for name, place in places.items()
                }
                title = f"{arguments.episodes} compressed npz episodes with a camera"
                print(table(title, ("second epoch", "seconds", "ratio"), medians(calls, arguments.repeats)))


if __name__ == "__main__":
    run_main(main)
