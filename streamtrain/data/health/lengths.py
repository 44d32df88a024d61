"""`short` and `long`: an episode whose length is far from that of the others of its source."""

from collections.abc import Iterator

import numpy as np

from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual

_SHORTER, _LONGER = 4, 2.5  # times the median, at least
_DEVIATIONS = 5  # median deviations of the log length; a task whose lengths vary widely has no odd ones
_LEAST_EPISODES, _LEAST_DIFFERENCE = 3, 15
_MOST_SHARE = 0.3  # more episodes than this are another task, rather than accidents


def judge(usual: Usual) -> Iterator[Problem]:
    sources: dict[str, list[str]] = {}
    for key in usual.lengths:
        sources.setdefault(usual.source_of(key), []).append(key)
    for keys in (keys for keys in sources.values() if len(keys) >= _LEAST_EPISODES):
        lengths = np.array([usual.lengths[key] for key in keys])
        median = np.median(lengths)
        ratios = np.log(lengths / median)
        spread = _DEVIATIONS * np.median(np.abs(ratios))
        for kind, distances, least in (("short", -ratios, _SHORTER), ("long", ratios, _LONGER)):
            odd = (distances >= max(np.log(least), spread)) & (np.abs(lengths - median) >= _LEAST_DIFFERENCE)
            for place in np.flatnonzero(odd) if odd.sum() <= max(1, _MOST_SHARE * len(keys)) else ():
                message = f"it has {lengths[place]:,} step(s), and the median is {median:,g}"
                yield Problem(keys[place], kind, None, message)
