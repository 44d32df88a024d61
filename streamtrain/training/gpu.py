"""Notices an NVIDIA card that TensorFlow does not use, and says what to do about it."""

import os
import subprocess
from contextlib import suppress
from importlib import metadata

from streamtrain.errors import install_command

_QUERY = ("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
_QUERY_SECONDS = 10


def nvidia_cards() -> list[str]:
    """The names of the cards that NVIDIA's driver reports."""
    with suppress(OSError, subprocess.SubprocessError):
        found = subprocess.run(
            _QUERY, capture_output=True, text=True, errors="replace", timeout=_QUERY_SECONDS, check=True
        )
        return [line.strip() for line in found.stdout.splitlines() if line.strip()]
    return []


def unused_card_advice() -> str:
    """For when TensorFlow has found no GPU. Empty if there is no card, or if the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (cards := nvidia_cards()):
        return ""
    if not any(metadata.distributions(name="nvidia-cudnn-cu12")):
        return (
            f"the {cards[0]} is not used: TensorFlow lacks its CUDA libraries. Run: {install_command('gpu')}"
        )
    return (
        f"the {cards[0]} is not used, although the CUDA libraries are installed. "
        "To see why, run: TF_CPP_MIN_LOG_LEVEL=0 streamtrain doctor"
    )
