import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Hide earlier tests' objects from `gc.collect()`, which takes seconds to search their traced graphs."""
    gc.freeze()
