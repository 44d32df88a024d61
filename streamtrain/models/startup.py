"""Imports TensorFlow quietly and with its fast CPU kernels, unless it is imported already."""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from streamtrain.errors import StreamtrainError


@contextmanager
def quietly(show_on_failure: bool = False) -> Iterator[None]:
    """Capture standard error at the file descriptor, since TensorFlow's C++ ignores the log level."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as caught:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        except BaseException:
            if show_on_failure:
                caught.seek(0)
                os.write(original, caught.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """TensorFlow's import creates so many lasting objects that searching them takes a sixth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# By default TensorFlow takes nearly all of a GPU's memory. It reads this when it first uses the GPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

if "tensorflow" not in sys.modules:
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3":
        with quietly(show_on_failure=True), _without_garbage_collection():
            import_module("tensorflow").get_logger().setLevel("ERROR")

if (_backend := import_module("keras").backend.backend()) != "tensorflow":
    raise StreamtrainError(f"Keras is set to its {_backend} backend. Set KERAS_BACKEND=tensorflow.")
