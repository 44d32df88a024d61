import itertools
import os
import random
import signal
from pathlib import Path

import pytest

import streamtrain as st
from tests.episodes import InMemory


@pytest.fixture(scope="session")
def samples():
    """A folder of sample datasets with a manifest.json, named by STREAMTRAIN_SAMPLES."""
    folder = os.environ.get("STREAMTRAIN_SAMPLES")
    if not folder:
        pytest.skip("STREAMTRAIN_SAMPLES is not set")
    return Path(folder)


@pytest.fixture
def fit(tmp_path):
    """`fit(episodes, model, **settings)` trains briefly in this process and returns the Trainer."""
    numbers = itertools.count()

    def fit(episodes, model=None, **settings):
        length = {} if "updates" in settings else {"epochs": 1}
        default = {
            "workers": 0,
            "units": 8,
            "dense": 8,
            "run_dir": tmp_path / f"run{next(numbers)}",
            **length,
        }
        trainer = st.Trainer(
            InMemory(episodes) if isinstance(episodes, list) else episodes, model, **default | settings
        )
        trainer.fit()
        return trainer

    return fit


@pytest.fixture(scope="session", autouse=True)
def private_index(tmp_path_factory):
    os.environ["STREAMTRAIN_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache-home"))


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """Under nohup or as a background job these are ignored, which the tests' own processes would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def restored_sigterm():
    """`main` sets a handler of its own, and many tests call it in this process."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(autouse=True)
def seeded_weights():
    """Keras seeds a new layer from `random`, so its weights would depend on the tests that ran before."""
    random.seed(0)
