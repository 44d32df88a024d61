"""How ALOHA and ACT recordings differ from other files of one episode each."""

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
    """Whether a file holds the image features that ACT's tools write beside the episodes."""
    return "features" in file_name.lower()


def is_mirrored(file_name: str) -> bool:
    """Whether a file is the copy of an episode that ACT's tools write with left and right swapped."""
    return "mirror" in file_name.lower()


def aloha_defaults(spec: Spec, guess: Defaults) -> Defaults:
    """As in ACT: joint positions and cameras are the inputs, and the arm and base actions the outputs."""
    numeric = [name for name, field in spec.items() if field.is_numeric]
    cameras = [name for name in numeric if name.startswith(CAMERAS)]
    inputs = [JOINTS, *cameras] if JOINTS in numeric else cameras
    outputs = [name for name in ("action", "base_action") if name in numeric]
    return Defaults(tuple(inputs) or guess.inputs, tuple(outputs) or guess.outputs)
