"""Measures how far the observation decides the action, and whether earlier steps decide more.

A step's action is predicted from the most similar step of each of several other episodes, by a linear fit
to a few features. The features are chosen once among the recent observations, and once among those and
summaries of the whole past. No step helps to predict its own episode.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamtrain.data.sample import Sample

_LEAST_EPISODES, _NEIGHBOURS = 10, 24
_STEPS_COMPARED, _STEPS_FITTED = 2000, 200
_MOST_COLUMNS, _MOST_TARGETS = 128, 16  # a wider observation or action is thinned evenly
_FEATURES_PER_FIT = 4
_OTHER_TASK = 1e6  # added to a distance
_LAGS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24)
_MEMORY_GAIN = 0.55  # the share of the error on the most ambiguous steps that the past must remove
_LEAST_AMBIGUITY = 0.05  # of the actions' variance, on those steps; less is not worth a memory


@dataclass(frozen=True)
class Probe:
    unexplained: float  # the share of the actions' variance that the recent observations leave open
    memory_gain: float  # the share of the error on the most ambiguous steps that the past removes

    @property
    def needs_memory(self) -> bool:
        return self.memory_gain >= _MEMORY_GAIN


def probe(sample: Sample, observations: np.ndarray, actions: np.ndarray) -> Probe | None:
    """Probe the sample's `[N, ...]` observations and actions. None if there are too few episodes to tell."""
    now, targets = _standardized(observations), _standardized(actions)
    if len(sample.episodes) < _LEAST_EPISODES or not now.size or not targets.size:
        return None
    now = now[:, :: -(-now.shape[1] // _MOST_COLUMNS)]
    targets = targets[:, :: -(-targets.shape[1] // _MOST_TARGETS)]
    recent = np.hstack([now, now - now[sample.later(-1)]])
    steps = np.random.default_rng(0).permutation(len(now))[:_STEPS_COMPARED]
    neighbours = _neighbours(sample, recent, steps)

    def errors(chosen: np.ndarray, past: bool) -> np.ndarray:
        rows = np.hstack([steps[chosen, None], neighbours[chosen]])
        features = [recent[rows], *(summary[rows] for summary in (_summaries(sample, now) if past else ()))]
        return _errors(np.concatenate(features, axis=2), targets[rows])

    typical = errors(np.arange(min(len(steps), 4 * _STEPS_FITTED)), past=False)
    hardest = np.argsort(-targets[neighbours].var(axis=1).mean(axis=1), kind="stable")[:_STEPS_FITTED]
    without, with_past = (errors(hardest, past).mean() for past in (False, True))
    gain = 1 - with_past / without if without > _LEAST_AMBIGUITY else 0.0
    return Probe(float(typical.mean()), float(gain))


def _standardized(rows: np.ndarray) -> np.ndarray:
    """The columns that vary, with mean 0 and deviation 1."""
    rows = rows / np.maximum(np.abs(rows).max(axis=0), 1e-300)
    rows = rows[:, rows.std(axis=0) > 1e-9]
    return ((rows - rows.mean(axis=0)) / rows.std(axis=0)).astype(np.float32)


def _neighbours(sample: Sample, features: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """For each of the `steps`, the most similar step of each of the most similar other episodes.

    Episodes with the same instruction come first, since the policy is told which task it has.
    """
    nearest, distances = [], []
    parts = sample.split(np.arange(len(features)))
    numbers = np.unique([episode.task for episode in sample.episodes], return_inverse=True)[1]
    tasks = np.repeat(numbers, list(map(len, parts)))[steps]
    for own, task in zip(parts, numbers, strict=True):
        gaps = np.square(features[own]).sum(axis=1) - 2 * features[steps] @ features[own].T
        nearest.append(own[gaps.argmin(axis=1)])
        distances.append(
            np.where((own[0] <= steps) & (steps <= own[-1]), np.inf, gaps.min(axis=1))
            + _OTHER_TASK * (tasks != task)
        )
    order = np.argsort(np.stack(distances, axis=1), axis=1, kind="stable")
    return np.take_along_axis(
        np.stack(nearest, axis=1), order[:, : min(_NEIGHBOURS, len(nearest) - 1)], axis=1
    )


def _summaries(sample: Sample, now: np.ndarray) -> Iterator[np.ndarray]:
    """What a memory could hold: the first observation, the extremes and the sum so far, and earlier steps."""
    parts = sample.split(now - np.median(now, axis=0))
    for accumulate in (np.maximum.accumulate, np.minimum.accumulate, np.cumsum):
        yield np.concatenate([accumulate(part, axis=0) for part in parts])
    for lag in (len(now), *_LAGS):
        yield now[sample.later(-lag)]


def _errors(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The squared error for row 0 of each group of `[groups, rows, ...]`, from a fit to its other rows.

    Features are added one at a time, each only if it explains more than the best of so many would by chance.
    """
    features, residual = (it - it[:, 1:].mean(axis=1, keepdims=True) for it in (features, targets))
    groups, rows, count = features.shape
    chance = 1 - np.exp(-2 * np.log(3 * count) / (rows - 2))
    limit = np.abs(residual[:, 1:]).max(axis=1)
    wanted = residual[:, 0].copy()
    for _ in range(_FEATURES_PER_FIT):
        sizes = np.square(features[:, 1:]).sum(axis=1) + 1e-6
        explained = np.square(features[:, 1:].transpose(0, 2, 1) @ residual[:, 1:]) / sizes[..., None]
        shares = explained / (np.square(residual[:, 1:]).sum(axis=1)[:, None] + 1e-9)
        gains = (explained * (shares > chance)).sum(axis=2)
        best = features[np.arange(groups), :, gains.argmax(axis=1)][..., None]
        best = best * (gains.max(axis=1) > 0)[:, None, None]
        weights = best[:, 1:].transpose(0, 2, 1) / (np.square(best[:, 1:]).sum(axis=1, keepdims=True) + 1e-6)
        features, residual = (it - best @ (weights @ it[:, 1:]) for it in (features, residual))
    predicted = (wanted - residual[:, 0]).clip(-limit, limit)  # a fit to few rows extrapolates badly
    return np.square(wanted - predicted).mean(axis=1)
