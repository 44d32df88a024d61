"""Creates the layers that normalise an input and restore an output's units, from the data's statistics."""

from collections.abc import Mapping

import numpy as np

from streamtrain.data.coding import Coding
from streamtrain.data.examples import label_key
from streamtrain.data.fields import image_layout
from streamtrain.data.statistics import Moments
from streamtrain.data.task import Label, method_for
from streamtrain.models.layers.core import Denormalize, Normalize

_LEAST_LIMIT = 10.0  # a normalised input is never clipped closer to zero than this
_FLOAT32_REACH = 1e3  # float32 is too coarse for a mean more than this many standard deviations from zero


def normalizer(
    moments: Moments, method: str, name: str, precision: str | None = None, coding: Coding | None = None
) -> Normalize:
    """The layer that scales an input. Given a `coding`, angles become radians and quaternions are kept."""
    centre, spread = _centre_and_spread(moments, method)
    gain = np.divide(1.0, spread, out=np.zeros(np.shape(spread)), where=spread > 0)
    seen = np.maximum(moments.high - centre, centre - moments.low) * gain
    limit = float(np.finfo(np.float32).max) if method == "none" else np.maximum(_LEAST_LIMIT, 2 * seen)
    if coding:
        rotating = ~np.isin(np.arange(coding.size), coding.ordinary).reshape(np.shape(gain))
        to_radians = 2 * np.pi / np.where(coding.periods, coding.periods, 2 * np.pi).reshape(np.shape(gain))
        centre, gain = np.where(rotating, 0, centre), np.where(rotating, to_radians, gain)
        limit = np.where(rotating, _LEAST_LIMIT, limit)
    layer = Normalize(np.shape(gain), precision or _precision(moments), name=name)
    return layer.set_statistics(mean=centre, gain=gain, limit=limit)


def denormalizer(label: Label, choices: Mapping[str, str], name: str) -> Denormalize:
    output, moments = label.output.name, label.moments
    centre, spread = _centre_and_spread(moments, method_for(choices, output, label.output.field))
    unit = np.where(spread > 0, spread, np.maximum(1.0, moments.magnitude))
    channels_first = image_layout(label_key(output), label.field) == "CHW"
    shape = (*np.shape(centre), 1, 1) if channels_first else np.shape(centre)
    layer = Denormalize(output, shape=shape, precision=_precision(moments), name=name)
    return layer.set_statistics(
        mean=np.reshape(centre, shape), spread=np.reshape(spread, shape), unit=np.reshape(unit, shape)
    )


def _centre_and_spread(moments: Moments, method: str) -> tuple[np.ndarray, np.ndarray]:
    """The offset and scale of a normalisation method. The scale is 0 for a nearly constant column."""
    if method == "none":
        return np.zeros_like(moments.mean), np.ones_like(moments.mean)
    if method == "minmax":
        low, high = moments.low / 2, moments.high / 2
        return low + high, np.where(moments.constant, 0.0, high - low)
    return moments.mean, np.where(moments.constant, 0.0, moments.std)


def _precision(moments: Moments) -> str:
    """float32, or float64 for a field that needs more digits, such as a Unix timestamp."""
    too_fine = (np.abs(moments.mean) > _FLOAT32_REACH * moments.std) | (moments.std < 1e-30)
    return "float64" if (too_fine & ~moments.constant).any() or moments.magnitude.max() > 1e30 else "float32"
