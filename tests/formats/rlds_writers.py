"""Writes RLDS datasets as TFDS does, without TFDS."""

import json
import struct

import numpy as np

from streamtrain.formats.filetypes.tfrecord import masked_crc32c


def varint(value):
    value, out = int(value) % 2**64, bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(out) + bytes([value])


def delimited(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def example(lists, packed=True):
    """`lists` maps keys to lists of bytes, or to arrays of floats or integers."""
    entries = []
    for key, values in lists.items():
        if isinstance(values, list):
            feature = delimited(1, b"".join(delimited(1, value) for value in values))
        else:
            floats = values.dtype.kind == "f"
            items = [struct.pack("<f", value) if floats else varint(value) for value in values.flat]
            tag = b"\x0d" if floats else b"\x08"
            body = delimited(1, b"".join(items)) if packed and items else b"".join(tag + i for i in items)
            feature = delimited(2 if floats else 3, body)
        entries.append(delimited(1, delimited(1, key.encode()) + delimited(2, feature)))
    return delimited(1, b"".join(entries))


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return (
        length
        + struct.pack("<I", masked_crc32c(length))
        + payload
        + struct.pack("<I", masked_crc32c(payload))
    )


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"dtype": dtype, "encoding": encoding, "shape": {"dimensions": [*map(str, shape)]}}}


def image(dtype, *shape):
    return {"image": {"dtype": dtype, "shape": {"dimensions": [*map(str, shape)]}}}


def group(members):
    return {"featuresDict": {"features": members}}


def sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


def flags(length):
    return {"steps/is_first": np.arange(length) == 0, "steps/is_last": np.arange(length) == length - 1}


def write_rlds(folder, steps, splits, whole=None):
    """`splits` maps names to shards, each a list of episodes as `example` takes them."""
    folder.mkdir(parents=True, exist_ok=True)
    steps = {"is_first": tensor("bool"), "is_last": tensor("bool"), **steps}
    (folder / "features.json").write_text(
        json.dumps(group({"steps": sequence(group(steps)), **(whole or {})}))
    )
    entries = []
    for split, shards in splits.items():
        payloads = [[example(episode) for episode in shard] for shard in shards]
        for index, shard in enumerate(payloads):
            name = f"demo-{split}.tfrecord-{index:05}-of-{len(shards):05}"
            (folder / name).write_bytes(b"".join(map(framed, shard)))
        size = sum(len(payload) for shard in payloads for payload in shard)
        entries.append({"name": split, "numBytes": str(size), "shardLengths": [str(len(s)) for s in shards]})
    (folder / "dataset_info.json").write_text(json.dumps({"name": "demo", "splits": entries}))
    return folder
