"""Measures one output's commands against its labels. Each figure has one entry for each column."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from streamtrain.verdict.columns import Space, Target
from streamtrain.verdict.demos import Demos

_PAIRINGS = 8  # random pairings of steps that the level of chance is averaged over
_LARGEST_DISTANCE = 20.0  # in spreads, so that one glitch in a label cannot decide the agreement
_NEGLIGIBLE = 1e-4  # in spreads: rounding, and no movement
_RANGE_MARGIN = 0.01  # of the range, since a regression to a saturated command misses it on both sides
_EARLY_STEPS = 3
_LEAST_PLANS = 20  # to fit one coefficient for each step of a plan


class Scorer:
    """Scores `[N, columns]` commands on the labelled steps of some demos. NaN stands for no figure."""

    def __init__(self, target: Target, demos: Demos) -> None:
        self.target = target
        self.demos = demos
        self._space = space = target.space
        self._labels = demos.labels[target.name]
        self._valid = demos.valid[target.name]
        self._rows = np.flatnonzero(self._valid)
        self._phase = demos.step % target.period
        self._anchors = target.anchors(demos)
        self._largest = np.where(
            (space.spread > 0) & (not space.discrete), _LARGEST_DISTANCE * space.spread, np.inf
        )

    def error(self, commands: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
        """The mean distance from the labels, or from `others`. The commands may cover only the first rows."""
        rows = self._rows[self._rows < len(commands)]
        return mean(self._space.distance(commands[rows], (self._labels if others is None else others)[rows]))

    def episode_errors(self, commands: np.ndarray) -> np.ndarray:
        """The error in each episode, averaged over the columns."""
        errors, episodes = self._space.distance(commands, self._labels).mean(axis=1), self.demos.episode
        return ratio(np.bincount(episodes, errors * self._valid), np.bincount(episodes, self._valid))

    def agreement(self, commands: np.ndarray) -> np.ndarray:
        """1 minus the error as a share of the error by chance: 1 is perfect, and 0 is no better than chance.

        By chance, each step gets the movement that was commanded at another step. So a constant command or
        a held position scores 0 however small its error is, and a policy that draws one of several good
        actions scores above 0 however large its error is. For classes this is Cohen's kappa.
        """
        error = self._distance(commands[self._rows], self._labels[self._rows])
        return np.where(self.varies, 1 - ratio(error, self._error_by_chance(commands)), np.nan)

    @cached_property
    def varies(self) -> np.ndarray:
        """Whether the labels differ from their anchors in more than one way, so that they can be learned."""
        floor = np.maximum(_NEGLIGIBLE * self._space.spread, np.spacing(np.abs(self._space.centre)) * 16)
        return self._error_by_chance(self._labels) > floor

    def reproduced(self, commands: np.ndarray) -> np.ndarray:
        """The share of the demonstrated movement that the commands contain, whatever else they contain."""
        wanted, made = self._movement(self._labels), self._movement(commands)
        found, whole = np.zeros(wanted.shape[1]), np.zeros(wanted.shape[1])
        for rows, others in self._pairings:
            gaps = wanted[rows] - wanted[others]
            found += ((made[rows] - made[others]) * np.sign(gaps)).sum(axis=0)
            whole += np.abs(gaps).sum(axis=0)
        return ratio(found, whole)

    def between_episodes(self, commands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The agreement if chance is the same step of another episode, and how much the labels differ there.

        The second is NaN unless they differ by more than from step to step, which noise would not.
        """
        demos, lengths = self.demos, np.array(list(self.demos.lengths.values()))
        other = (demos.episode + 1) % len(lengths)
        partners = (np.cumsum(lengths) - lengths)[other] + demos.step
        rows = np.flatnonzero(self._valid & (demos.step < lengths[other]) & (other != demos.episode))
        rows = rows[self._valid[partners[rows]] & self._valid[demos.previous[rows]]]
        partners, labels = partners[rows], self._labels
        # Each pair counts both ways, or an episode that is merely harder would seem to differ.
        both, swapped = np.concatenate([rows, partners]), np.concatenate([partners, rows])
        error, by_chance = (self._distance(commands[taken], labels[both]) for taken in (both, swapped))
        apart = self._distance(labels[partners], labels[rows])
        lasting = apart > 2 * self._distance(labels[demos.previous[rows]], labels[rows])
        return 1 - ratio(error, by_chance), np.where(lasting, ratio(apart, self._space.spread), np.nan)

    def first_jump(self, commands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far the first command is from the position: the policy's, and the demos'."""
        rows = self._rows[self.demos.step[self._rows] == 0]
        policy, demos = (
            np.where(self.target.follows, mean(self._space.distance(it[rows], self._anchors[rows])), np.nan)
            for it in (commands, self._labels)
        )
        return policy, demos

    def early_lead(self) -> np.ndarray:
        """How far the demos' commands are from the position, at most, in their first few steps."""
        demos, target = self.demos, self.target
        leads = self._space.distance(self._labels, replace(target, period=1).anchors(demos))
        return np.fmax.reduce(
            [mean(leads[self._valid & (demos.step == step)]) for step in range(_EARLY_STEPS)]
        )

    def border_jump(self, commands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How much the command changes where a new chunk begins: the policy's, and the demos'."""
        demos = self.demos
        borders = (self._phase == 0) & (demos.step > 0) & (self.target.period > 1)
        rows = np.flatnonzero(borders & self._valid & self._valid[demos.previous])
        policy, theirs = (
            mean(self._space.distance(it[rows], it[rows - 1])) for it in (commands, self._labels)
        )
        return policy, theirs

    def outside(self, commands: np.ndarray, training: Demos) -> np.ndarray:
        """`[labelled steps, columns]`, true where a command is outside the range of the demos."""
        name, space = self.target.name, self._space
        seen = np.concatenate([training.labels[name][training.valid[name]], self._labels[self._rows]])
        low, high = seen.min(axis=0, initial=np.inf), seen.max(axis=0, initial=-np.inf)
        margin = _RANGE_MARGIN * np.where(high > low, high - low, np.maximum(np.abs(high), 1))
        bounded = space.periods == 0
        for start in space.quaternions:
            bounded[start : start + 4] = False
        return ((commands < low - margin) | (commands > high + margin))[self._rows] & bounded

    def inertia(self, commands: np.ndarray, state: Space) -> tuple[np.ndarray, np.ndarray]:
        """How much of the commanded movement repeats the state's last change, and what the rest adds.

        Returns the share of the movement's variance that the best state column explains, and the
        correlation of the rest with the rest of the demonstrated movement.
        """
        demos, period = self.demos, self.target.period
        nothing = np.full(commands.shape[1], np.nan)
        if self._space.discrete or not demos.state.size or len(self._rows) < _LEAST_PLANS * period:
            return nothing, nothing
        change = state.difference(demos.state, demos.state[demos.previous])[demos.planned_at(period)]
        phases = [self._rows[self._phase[self._rows] == phase] for phase in range(period)]
        change, made, wanted = (
            [rows[phase] - rows[phase].mean(axis=0) for phase in phases if len(phase)]
            for rows in (change, self._movement(commands), self._movement(self._labels))
        )
        explained = sum(
            np.nan_to_num(ratio((x.T @ y) ** 2, (x**2).sum(axis=0)[:, None]))
            for x, y in zip(change, made, strict=True)
        )
        best = [x[:, np.argmax(explained, axis=0)] for x in change]
        made_rest, wanted_rest = (np.concatenate(list(map(_unexplained, best, it))) for it in (made, wanted))
        variance = (np.concatenate(made) ** 2).sum(axis=0)
        sizes = np.linalg.norm(made_rest, axis=0) * np.linalg.norm(wanted_rest, axis=0)
        added = np.nan_to_num(ratio((made_rest * wanted_rest).sum(axis=0), sizes))
        return 1 - ratio((made_rest**2).sum(axis=0), variance), added

    @cached_property
    def _pairings(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Labelled rows and a random partner for each, which is as many steps after its own plan."""
        rng, rows = np.random.default_rng(0), self._rows
        orders = (rows[np.lexsort((rng.random(len(rows)), self._phase[rows]))] for _ in range(_PAIRINGS))
        return [(order, np.roll(order, 1)) for order in orders]

    def _movement(self, commands: np.ndarray) -> np.ndarray:
        return self._space.difference(commands, self._anchors).clip(-self._largest, self._largest)

    def _distance(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        return mean(np.minimum(self._space.distance(rows, others), self._largest))

    def _error_by_chance(self, commands: np.ndarray) -> np.ndarray:
        movement = self._space.difference(commands, self._anchors)
        errors = [
            self._distance(self._anchors[rows] + movement[others], self._labels[rows])
            for rows, others in self._pairings
        ]
        return np.mean(errors, axis=0)


def mean(values: np.ndarray) -> np.ndarray:
    """The mean over the first axis, or NaN if it is empty."""
    return values.mean(axis=0) if len(values) else np.full(values.shape[1:], np.nan)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _unexplained(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each column of `y`, less the multiple of the same column of `x` that fits it best."""
    return y - x * np.nan_to_num(ratio((x * y).sum(axis=0), (x**2).sum(axis=0)))
