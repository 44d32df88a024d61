"""Imports TensorFlow quietly and with its fast CPU kernels, unless the user has done so already."""

import os
import sys
import tempfile
from importlib import import_module

from streamtrain.errors import StreamtrainError


def _import_quietly() -> None:
    """Its banners come from C++ before any log level applies, so they are caught at the descriptor."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as caught:
        os.dup2(caught.fileno(), 2)
        try:
            import_module("tensorflow")
        except BaseException:
            caught.seek(0)
            os.write(original, caught.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)


if "tensorflow" not in sys.modules:
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3":
        _import_quietly()
        import_module("tensorflow").get_logger().setLevel("ERROR")

if (_backend := import_module("keras").backend.backend()) != "tensorflow":
    raise StreamtrainError(f"Keras is set to its {_backend} backend. Set KERAS_BACKEND=tensorflow.")
