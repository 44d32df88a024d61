"""Trivial policies to compare with. Each plans as often as the policy does, and gives `[N, columns]`."""

import numpy as np

from streamtrain.data.statistics import without_outliers
from streamtrain.verdict.columns import Space, Target
from streamtrain.verdict.demos import Demos

_RIDGE = 1e-3  # beside features whose spread is 1
_LARGEST_FEATURE = 20.0  # in spreads, so that a glitch cannot dominate the fit
_MOST_CLASSES = 32  # of one column; linear regression never predicts the rarer ones


def holding(target: Target, demos: Demos) -> np.ndarray:
    """Stay at the position of the last plan. A column that follows none repeats the label before it."""
    planned = demos.planned_at(target.period)
    earlier = _last_labelled(target, demos)[demos.previous[planned]]
    repeats = ((demos.step[planned] > 0) & (earlier >= 0))[:, None] & ~target.follows
    return np.where(repeats, demos.labels[target.name][earlier], target.anchors(demos))


class LinearRegression:
    """Ridge regression from the state at each plan to the commands until the next, within their range.

    Args:
        state: the geometry of the state.
        remembers: also use the state's last change, as a policy with history or memory can.
    """

    def __init__(self, training: Demos, state: Space, remembers: bool) -> None:
        self._training = training
        self._state = state
        self._remembers = remembers
        self._change = without_outliers(np.abs(self._changes(training))).mean(axis=0)
        self._inputs = self._features(training)

    def predict(self, target: Target, demos: Demos) -> np.ndarray:
        training, space = self._training, target.space
        rows = np.flatnonzero(training.valid[target.name])
        labels, inputs = training.labels[target.name], self._inputs[rows]
        if not len(rows):
            return target.anchors(demos)
        ridge = _RIDGE * len(rows) * np.diag([*np.ones(inputs.shape[1] - 1), 0])
        inverse = np.linalg.inv(inputs.T @ inputs + ridge)
        features, predicted = self._features(demos), target.anchors(demos)
        if space.discrete:
            for column, values in enumerate(labels[rows].T):
                found = np.unique_counts(values)
                classes = found.values[np.argsort(-found.counts, kind="stable")[:_MOST_CLASSES]]
                weights = inverse @ (inputs.T @ (values[:, None] == classes))
                predicted[:, column] = classes[(features @ weights).argmax(axis=1)]
            return predicted
        origins = np.tile(space.centre, (len(rows), 1))
        origins[:, target.follows] = training.state[:, target.followed[target.follows]][rows]
        ends = (np.cumsum(list(training.lengths.values())) - 1)[training.episode[rows]]
        labelled = _last_labelled(target, training)
        largest = np.abs(without_outliers(space.difference(labels[rows], space.centre))).max(axis=0)
        for ahead in range(target.period):
            later = labels[labelled[np.minimum(rows + ahead, ends)]]
            movement = space.difference(later, origins).clip(-2 * largest, 2 * largest)
            due = np.flatnonzero(demos.step % target.period == ahead)
            fitted = features[due - ahead] @ (inverse @ (inputs.T @ movement))
            predicted[due] += fitted.clip(movement.min(axis=0), movement.max(axis=0))
        return predicted

    def _changes(self, demos: Demos) -> np.ndarray:
        return self._state.difference(demos.state, demos.state[demos.previous])

    def _features(self, demos: Demos) -> np.ndarray:
        state = self._state
        offsets = state.difference(demos.state, state.centre)
        angles = 2 * np.pi * offsets[:, state.periods > 0] / state.periods[state.periods > 0]
        parts = [offsets / np.where(state.spread > 0, state.spread, np.inf), np.sin(angles), np.cos(angles)]
        if self._remembers:
            parts.append(self._changes(demos) / np.where(self._change > 0, self._change, np.inf))
        features = np.concatenate([*parts, np.ones((len(offsets), 1))], axis=1)
        return features.clip(-_LARGEST_FEATURE, _LARGEST_FEATURE)


def _last_labelled(target: Target, demos: Demos) -> np.ndarray:
    """For each row, the latest row of its episode up to there that has a label, or -1."""
    rows = np.arange(len(demos.step))
    latest = np.maximum.accumulate(np.where(demos.valid[target.name], rows, -1))
    return np.where(latest >= rows - demos.step, latest, -1)
