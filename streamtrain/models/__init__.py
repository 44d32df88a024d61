"""Layers, heads, the default network and the twin. Importing this lets Keras load a run's model files."""

from streamtrain.models import startup  # noqa: F401  (first, because it prepares TensorFlow's import)

# isort: split
from streamtrain.models.blueprint import Blueprint
from streamtrain.models.layers import keypoints  # noqa: F401  (registers its layer)
from streamtrain.models.layers.core import FrameHistory, PerStep
from streamtrain.models.layers.transformer import TransformerBlock
from streamtrain.models.twin.model import Twin

__all__ = ["Blueprint", "FrameHistory", "PerStep", "TransformerBlock", "Twin"]
