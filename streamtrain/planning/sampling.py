"""Reads the `Sample` of a run's training episodes in the pool."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from streamtrain.data.examples import ExampleReader, label_key
from streamtrain.data.sample import (
    Sample,
    SampledEpisode,
    evenly_spaced,
    sample_episode,
    spread_keys,
    step_budget,
)
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import map_episodes

_EPISODES_FOR_LENGTH = 3


def read_sample(pool: Pool, reader: ExampleReader, keys: Sequence[str]) -> Sample:
    """Sample the episodes of a reader without chunks. Unusable ones are left out, for the scan to report."""

    def read(chosen: Sequence[str], most_steps: int) -> list[SampledEpisode]:
        found = map_episodes(pool, reader, chosen, partial(sample_episode, most_steps))
        return [episode for _, episode in found if isinstance(episode, SampledEpisode)]

    budget = step_budget(reader)
    lengths = [episode.length for episode in read(evenly_spaced(keys, _EPISODES_FOR_LENGTH), 1)]
    chosen = spread_keys(keys, budget, int(np.mean(lengths or [1])))
    # Twice the even share, so that episodes that are longer than the rest keep their ends.
    episodes = [it for it in read(chosen, 2 * budget // len(chosen)) if len(it.rows[""])]
    return Sample(episodes, frozenset(label_key(output.name) for output in reader.outputs))
