"""The entries of the samples' manifest, as test parameters."""

import json
import os
from pathlib import Path

import pytest

_FOLDER = os.environ.get("STREAMTRAIN_SAMPLES")
_ENTRIES = json.loads(Path(_FOLDER, "manifest.json").read_text())["samples"] if _FOLDER else []

every_sample = pytest.mark.parametrize("entry", _ENTRIES, ids=[entry["name"] for entry in _ENTRIES])
