import gc
import itertools
import os
import random
import signal
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from tests.episodes import fit_briefly
from tests.fork_server import ForkServer


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports TensorFlow, whose many objects would slow down every garbage collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    """Searching the traced graphs of all tests for garbage would delay the exit."""
    gc.freeze()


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
        settings.setdefault("run_dir", tmp_path / f"run{next(numbers)}")
        return fit_briefly(episodes, model, **settings)

    return fit


@pytest.fixture(scope="session", autouse=True)
def blank_plots():
    """Rendering its plots is a fifth of a tiny run. In this process they are built, but saved blank."""
    draw, Figure.draw = Figure.draw, lambda figure, renderer: None
    yield draw
    Figure.draw = draw


@pytest.fixture
def real_plots(blank_plots, monkeypatch):
    """For tests of what a plot shows, or of text that could break its rendering."""
    monkeypatch.setattr(Figure, "draw", blank_plots)


@pytest.fixture(scope="session")
def python():
    """Starts real processes that have already imported TensorFlow."""
    with ForkServer() as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def private_index(tmp_path_factory):
    """Keeps the tests out of the user's own cache folder."""
    os.environ["STREAMTRAIN_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache-home"))


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """Under nohup or in a background job these signals are ignored, and subprocesses would inherit that."""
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
