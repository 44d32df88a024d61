"""What sets ALOHA and ACT recordings apart from other files of one episode each."""

from collections.abc import Collection

from streamtrain.data.defaults import Defaults
from streamtrain.data.fields import Spec

JOINTS = "observations/qpos"
CAMERAS = "observations/images/"
# The length of each JPEG, as (cameras, T). Decoders stop at a frame's end without it.
JPEG_LENGTHS = "compress_len"


def is_aloha(names: Collection[str]) -> bool:
    return JOINTS in names and "action" in names


def is_cached_features(file_name: str) -> bool:
    """ACT's tools write image features beside the episodes, with the same suffix."""
    return "features" in file_name.lower()


def is_mirrored(file_name: str) -> bool:
    """ACT's tools also write a copy of each episode with left and right exchanged."""
    return "mirror" in file_name.lower()


def aloha_defaults(spec: Spec, guess: Defaults) -> Defaults:
    """Joint positions and cameras in, as ACT has it. The arms' action out, and a mobile base's."""
    numeric = [name for name, field in spec.items() if field.is_numeric]
    cameras = [name for name in numeric if name.startswith(CAMERAS)]
    inputs = [JOINTS, *cameras] if JOINTS in numeric else cameras
    outputs = [name for name in ("action", "base_action") if name in numeric]
    return Defaults(tuple(inputs) or guess.inputs, tuple(outputs) or guess.outputs)
