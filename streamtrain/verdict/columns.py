"""What the columns of the state and of each output are, and how far apart two of their values are."""

from dataclasses import dataclass, replace

import numpy as np

from streamtrain.data import column_roles
from streamtrain.data.defaults import role
from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.data.fields import Output
from streamtrain.data.metadata import Metadata
from streamtrain.data.selection import Selection
from streamtrain.data.statistics import without_outliers
from streamtrain.errors import printable
from streamtrain.runtime.signature import OutputPort
from streamtrain.verdict.demos import Demos, Recordings, judged_columns

# A position changes by less than this share of its spread in one step. Independent draws change by 1.4.
_SMOOTH = 0.7


@dataclass(frozen=True)
class Space:
    """The geometry of a vector. Arrays have one entry for each column.

    Attributes:
        periods: 2 pi or 360 for an angle that wraps, else 0.
        quaternions: the first column of each.
        centre: the mean, or for classes the most common one.
        spread: the mean distance from the centre.
    """

    discrete: bool
    periods: np.ndarray
    quaternions: list[int]
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, sequences: list[np.ndarray], discrete: bool = False) -> "Space":
        rows = np.concatenate(sequences)
        zeros = np.zeros(rows.shape[1])
        if not rows.size:
            return cls(discrete, zeros, [], zeros, zeros)
        if discrete:
            counts = (np.unique_counts(column) for column in rows.T)
            space = cls(True, zeros, [], np.array([it.values[it.counts.argmax()] for it in counts]), zeros)
            return replace(space, spread=space.distance(rows, space.centre).mean(axis=0))
        periods, quaternions = (
            column_roles.angle_periods(sequences),
            column_roles.quaternion_starts(sequences),
        )
        space = cls(False, periods, quaternions, zeros, zeros)
        turns = np.exp(2j * np.pi * rows / np.where(periods, periods, np.inf)).mean(axis=0)
        rough = np.where(periods, np.angle(turns) * periods / (2 * np.pi), rows[0])
        offsets = without_outliers(space.difference(rows, rough))
        mean = offsets.mean(axis=0)
        return replace(space, centre=rough + mean, spread=np.abs(offsets - mean).mean(axis=0))

    def difference(self, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """`rows - origins`, with angles taken the short way round and quaternions with the nearer sign."""
        difference = rows - origins
        for part in (slice(start, start + 4) for start in self.quaternions):
            opposed = (rows[:, part] * origins[..., part]).sum(axis=1, keepdims=True) < 0
            difference[:, part] -= np.where(opposed, 2 * rows[:, part], 0)
        return column_roles.wrapped(difference, self.periods) if self.periods.any() else difference

    def distance(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The absolute difference; for classes, 1 where they differ."""
        return (rows != others).astype(float) if self.discrete else np.abs(self.difference(rows, others))


@dataclass(frozen=True)
class Target:
    """One output, as the verdict sees it. Arrays have one entry for each judged column.

    Attributes:
        period: steps between two plans.
        followed: the column of `Demos.state` that a column is a target position for, or -1.
    """

    output: Output
    period: int
    names: list[str]
    units: list[str]
    space: Space
    followed: np.ndarray

    @property
    def name(self) -> str:
        return self.output.name

    @property
    def follows(self) -> np.ndarray:
        return self.followed >= 0

    @property
    def is_action(self) -> bool:
        return role(self.output.field) == "action"

    def anchors(self, demos: Demos) -> np.ndarray:
        """The answer that needs no learning: the position at the last plan, or else the centre."""
        anchors = np.tile(self.space.centre, (len(demos.step), 1))
        positions = demos.state[:, self.followed[self.follows]]
        anchors[:, self.follows] = positions[demos.planned_at(self.period)]
        return anchors


def target_of(
    port: OutputPort, recordings: Recordings, demos: Demos, state: Space, metadata: Metadata
) -> Target:
    """Describe an output from `demos`, whose state has the geometry `state`."""
    reader = recordings.reader
    output = next(output for output in reader.outputs if output.name == port.name)
    valid, discrete = demos.valid[port.name], output.kind.discrete
    labels = demos.sequences(demos.labels[port.name], valid)
    field = reader.source_spec[output.field]
    places = Selection(output.field, output.part).take(np.arange(field.size).reshape(1, *field.shape)).ravel()
    size = len(places)
    places = places[judged_columns(size)]
    names, units = (
        [texts[place] for place in places]
        for texts in (
            method(output.field, field.size) for method in (metadata.column_names, metadata.column_units)
        )
    )
    followed = np.full(len(places), -1)
    candidates, state_names = _positions(recordings, demos, state, metadata)
    if not discrete and valid.any() and candidates:
        states = demos.sequences(demos.state[:, candidates], valid)
        for column, other in column_roles.followed_columns(labels, states, names, state_names).items():
            followed[column] = candidates[other]
    for column, origin in _given_origins(port, recordings).items():
        followed[(judged_columns(size) == column) & (followed < 0)] = origin
    others = [it.field for it in reader.outputs if it is not output]
    shares_names = any(set(names) & set(metadata.names.get(it, ())) for it in others if it != output.field)
    if shares_names or (output.field in others and output.name != output.field):
        names = [printable(output.name) + (f": {name}" if len(names) > 1 else "") for name in names]
    return Target(
        output,
        port.execute if port.chunk else 1,
        names,
        [""] * len(units) if discrete else units,
        Space.of(labels, discrete),
        followed,
    )


def _given_origins(port: OutputPort, recordings: Recordings) -> dict[int, int]:
    """The state column that the settings make each column relative to, however far apart the two are."""
    reader, known = recordings.reader, recordings.state_columns
    if port.relative and (origin := Selection.parse(port.relative, reader.inputs)).field in known:
        numbers = np.r_[known[origin.field]].reshape(1, *reader.spec[origin.field].shape)
        return dict(enumerate(origin.take(numbers).ravel().tolist()))
    coding = next(output.coding for output in reader.outputs if output.name == port.name)
    origins = coding.origins if coding else ()
    return {column: known[field].start + other for column, field, other in origins if field in known}


def _positions(
    recordings: Recordings, demos: Demos, state: Space, metadata: Metadata
) -> tuple[list[int], list[str]]:
    """The state columns that could be a robot's position, and their names.

    A position changes smoothly. An input that stays the same throughout each episode is a goal, and a
    command that equals it does not stand still.
    """
    change = state.distance(demos.state, demos.state[demos.previous]).mean(axis=0)
    smooth = (change > 0) & (change < _SMOOTH * state.spread)
    for start in state.quaternions:
        smooth[start : start + 4] = smooth[start : start + 4].any()
    names = {
        columns.start + place: text
        for name, columns in recordings.state_columns.items()
        if not name.startswith(GOAL_PREFIX)
        for place, text in enumerate(metadata.column_names(name, columns.stop - columns.start))
        if smooth[columns.start + place]
    }
    return list(names), list(names.values())
