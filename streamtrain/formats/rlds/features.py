"""The features that a TFDS `features.json` declares."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.formats.filetypes.json_files import read_json

# The class names of the older features.json layout, and the keys that replace them in the newer one.
_OLD_CLASSES = {
    "FeaturesDict": "featuresDict", "Dataset": "sequence", "Sequence": "sequence", "Tensor": "tensor",
    "Scalar": "tensor", "Image": "image", "Video": "video", "Audio": "audio", "Text": "text",
    "ClassLabel": "classLabel",
}  # fmt: skip
_OF_FIXED_SHAPE = {"classLabel": ("int64", ()), "text": ("string", ()), "boundingBox": ("float32", (4,))}


@dataclass(frozen=True)
class Feature:
    """One stored list. `sequences` is the number of Sequence features around it, `steps` included."""

    sequences: int
    dtype: str
    shape: tuple[int, ...]  # of one item; -1 where the data decides
    encoding: str  # none, bytes, zlib or image; else the name of a feature that cannot be read


def read_features(path: str) -> dict[str, Feature]:
    """Every feature, by its `/`-joined key."""
    try:
        return dict(sorted(_features(read_json(path), "", 0)))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise StreamtrainError(f"{path} does not describe TFDS features ({error!r})") from None


def _features(node: dict[str, Any], key: str, sequences: int) -> Iterator[tuple[str, Feature]]:
    kind, content = _kind(node)
    if kind == "featuresDict":
        for name, member in content.items():
            yield from _features(member, f"{key}/{name}" if key else name, sequences)
    elif kind in ("sequence", "optional"):
        yield from _features(content["feature"], key, sequences + (kind == "sequence"))
    elif kind in _OF_FIXED_SHAPE:
        yield key, Feature(sequences, *_OF_FIXED_SHAPE[kind], "none")
    elif kind == "video":  # a sequence of images
        yield key, Feature(sequences + 1, str(content.get("dtype", "uint8")), _shape(content)[1:], "image")
    elif kind == "image":
        yield key, Feature(sequences, str(content.get("dtype", "uint8")), _shape(content), "image")
    elif kind in ("tensor", "audio"):
        encoding = str(content.get("encoding") or "none").lower()
        yield key, Feature(sequences, str(content["dtype"]), _shape(content), encoding)
    else:
        yield key, Feature(sequences, "string", (), kind)


def _kind(node: dict[str, Any]) -> tuple[str, Any]:
    if "type" in node:
        name, content = node["type"].rpartition(".")[2], node["content"]
        kind = _OLD_CLASSES.get(name, name)
        if isinstance(content, str):
            content = json.loads(content)
        as_proto = "proto_cls" in node
    else:
        kinds = (*_OLD_CLASSES.values(), "optional", "boundingBox")
        kind = next((kind for kind in kinds if kind in node), str(node.get("pythonClassName", "unknown")))
        content, as_proto = node.get(kind, {}), True
    return kind, content.get("features", {}) if kind == "featuresDict" and as_proto else content


def _shape(content: dict[str, Any]) -> tuple[int, ...]:
    shape = content.get("shape", ())
    sides = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
    return tuple(-1 if side is None else max(int(side), -1) for side in sides)
