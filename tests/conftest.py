import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def samples():
    """A folder of sample datasets with a manifest.json, named by STREAMTRAIN_SAMPLES."""
    folder = os.environ.get("STREAMTRAIN_SAMPLES")
    if not folder:
        pytest.skip("STREAMTRAIN_SAMPLES is not set")
    return Path(folder)
