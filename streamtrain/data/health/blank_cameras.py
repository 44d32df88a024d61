"""Finds the cameras that show one and the same picture in a whole dataset, and so are no use as inputs."""

from collections.abc import Sequence

import numpy as np

from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.health.cameras import FEW_FRAMES, Comparison, SampledFrames
from streamtrain.data.health.problems import Problem
from streamtrain.data.loader import EpisodeLoader
from streamtrain.data.reader import EpisodeMap, Reader
from streamtrain.data.sample import evenly_spaced

_MOST_EPISODES = 64


def blank_cameras(
    loader: EpisodeLoader, inputs: Spec, keys: Sequence[str], each: EpisodeMap
) -> dict[str, str]:
    """The blank cameras among `inputs`, each with the reason. None are named if nothing else would remain."""
    blank = {name: field for name, field in inputs.items() if image_layout(name, field)}
    seen: dict[str, list[np.ndarray]] = {name: [] for name in blank}
    chosen = evenly_spaced(keys, _MOST_EPISODES)
    reasons: dict[str, str] = {}
    for some in (chosen[:1], chosen[1:]):  # for a working camera, the first episode is enough
        for _, found in each(Reader(loader, blank), some, _thumbnails) if blank else ():
            for name in found if isinstance(found, dict) else ():
                seen[name].append(found[name])
        for name in [name for name in blank if seen[name]]:
            thumbnails = np.concatenate(seen[name])
            comparison = Comparison(thumbnails, blank[name].dtype)
            reasons[name] = "black throughout" if comparison.is_black(thumbnails) else "constant throughout"
            if not comparison.same(thumbnails, thumbnails[0]).all():
                del blank[name], reasons[name]
    return reasons if len(reasons) < len(inputs) else {}


def _thumbnails(reader: Reader, key: str) -> dict[str, np.ndarray]:
    return {
        name: SampledFrames(column, str(image_layout(name, reader.spec[name])), FEW_FRAMES).thumbnails()
        for name, column in reader.open(key).items()
    }


def blank_problems(blank: dict[str, str]) -> list[Problem]:
    return [
        Problem(None, "frozen camera", name, f"{name!r} is {reason}, so it is not a default input")
        for name, reason in blank.items()
    ]
