import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_heap():
    """Hide older objects from `gc.collect()`, which takes seconds once TensorFlow has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()
