"""Chooses how columns are represented: ids, angles, quaternions, two-valued and relative actions, scaling."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from streamtrain.data import column_roles
from streamtrain.data.coding import Coding
from streamtrain.data.examples import GOAL_PREFIX, label_key
from streamtrain.data.fields import Output
from streamtrain.errors import listing
from streamtrain.planning.codings import is_vector
from streamtrain.planning.recipe.draft import Draft

_MOST_IDS = 32
_MANY_IDS = 32  # in one step; each then gets a narrower embedding
_LEAST_SIDE = 3  # of a grid


def choose_ids(draft: Draft) -> None:
    """Small integers are names rather than amounts, if there is just one or the actions are discrete too."""
    found = []
    for name in draft.states:
        field, rows = draft.reader.spec[name], draft.sample.stored(name)
        few = 1 < np.ptp(rows) < _MOST_IDS and np.abs(rows).max() < 2**16
        if field.dtype.kind in "iu" and few and (field.size == 1 or not draft.continuous):
            found.append(name.removeprefix(GOAL_PREFIX))
    if found := list(dict.fromkeys(found)):
        many = sum(draft.reader.spec[name].size for name in found if name in draft.reader.spec) >= _MANY_IDS
        reason = f"small whole numbers in {listing(found)}: learning an embedding of each"
        draft.choose(reason, ids=found, id_size=4 if many else 8)
    shapes = {name: draft.reader.spec[name].shape for name in draft["ids"] if name in draft.reader.spec}
    if grids := [
        name for name, shape in shapes.items() if len(shape) in (2, 3) and min(shape[:2]) >= _LEAST_SIDE
    ]:
        draft.choose(f"{listing(grids)} is a grid of cells: using convolutions", grids=grids)


def choose_scaling(draft: Draft) -> None:
    sample = draft.sample
    keys = {name: name for name in draft.states} | {it.name: label_key(it.name) for it in draft.commands}
    if keys:
        glitched = [name for name, key in keys.items() if (sample.stored(key) != sample.rows(key)).any()]
        found = f"{listing(glitched)} has extreme values: scaling without them" if glitched else ""
        draft.choose(found, normalize={"*": "robust"})


def choose_rotations(draft: Draft) -> dict[str, Coding]:
    """Choose the angles and quaternions. Returns the coding of each vector, by its key in the sample."""
    codings, chosen = {}, set()
    for name, key, names in _vectors(draft):
        sequences = draft.sample.split(draft.sample.stored(key))
        starts = column_roles.quaternion_starts(sequences, names or [name] * sequences[0].shape[1])
        periods = column_roles.angle_periods(sequences)
        angles = tuple((int(column), float(periods[column])) for column in np.flatnonzero(periods))
        codings[key] = Coding(len(periods), angles, tuple(starts))
        for unit, period in column_roles.ANGLE_PERIODS.items():
            for text in _slices(name, np.flatnonzero(periods == period), len(periods)):
                if text not in chosen:
                    reason = f"{text} is an angle that wraps ({unit}): using its sine and cosine"
                    draft.choose(reason, angles={text: unit})
                chosen.add(text)
        for start in starts:
            if (text := _slices(name, range(start, start + 4), len(periods))[0]) not in chosen:
                draft.choose(f"{text} is a quaternion: q and -q are the same", quaternions=[text])
            chosen.add(text)
    return codings


def choose_two_valued(draft: Draft, codings: dict[str, Coding]) -> None:
    for output in _vector_commands(draft) if draft.may_decode else ():
        key = label_key(output.name)
        found = column_roles.two_valued(draft.sample.sequences(key))
        for column, (low, high) in found.items():
            if column in codings[key].ordinary:
                (text,) = _slices(output.name, [column], codings[key].size)
                draft.choose(
                    f"{text} is either {low:g} or {high:g}: choosing between them", two_valued=[text]
                )


def choose_relative(draft: Draft) -> set[str]:
    """Make each action column relative to the state column that it follows. Returns those outputs' names."""
    states = [
        it for it in draft.states if is_vector(it, draft.reader.spec[it]) and not it.startswith(GOAL_PREFIX)
    ]
    sizes = {name: draft.reader.spec[name].size for name in states}
    places = [(name, column) for name in states for column in range(sizes[name])]
    state_names = [text for name in states for text in _names(draft, name, sizes[name], fallback=True)]
    following = set()
    for output in _vector_commands(draft) if states else ():
        actions = draft.sample.stored(label_key(output.name))
        followed = column_roles.followed_columns(
            draft.sample.split(actions),
            draft.sample.split(np.hstack([draft.sample.stored(name) for name in states])),
            _label_names(draft, output, fallback=True),
            state_names,
        )
        by_field = groupby(followed, key=lambda column: places[followed[column]][0])
        for name, run in ((name, run) for name, columns in by_field for run in _runs(columns)):
            (target,) = _slices(output.name, run, actions.shape[1])
            origin = ",".join(_slices(name, [places[followed[column]][1] for column in run], sizes[name]))
            if "," in name and origin.count(name) > 1:  # such a list could not be read back
                continue
            if not draft.may_decode and (target != output.name or origin.count(name) > 1):
                continue
            draft.choose(f"{target} follows {origin}: learning the difference", relative_to={target: origin})
            following.add(output.name)
    return following


def _vector_commands(draft: Draft) -> list[Output]:
    return [it for it in draft.commands if is_vector(it.name, draft.reader.spec[label_key(it.name)])]


def _vectors(draft: Draft) -> Iterable[tuple[str, str, Sequence[str]]]:
    """The name, the key in the sample and the column names of each input and output that is a vector."""
    for name in draft.states:
        field = draft.reader.spec[name]
        if is_vector(name, field) and field.dtype.kind != "b":
            own = name.removeprefix(GOAL_PREFIX)
            yield name if own not in draft.reader.inputs else own, name, _names(draft, own, field.size)
    for output in _vector_commands(draft) if draft.may_decode else ():
        yield output.name, label_key(output.name), _label_names(draft, output)


def _names(draft: Draft, field: str, size: int, fallback: bool = False) -> Sequence[str]:
    known = fallback or draft.metadata.has_names(field, size)
    return draft.metadata.column_names(field, size) if known else ()


def _label_names(draft: Draft, output: Output, fallback: bool = False) -> Sequence[str]:
    names = _names(draft, output.field, draft.reader.source_spec[output.field].size, fallback)
    return names[slice(*output.part or (None,))]


def _runs(columns: Iterable[int]) -> list[list[int]]:
    """Group columns into runs of consecutive ones."""
    groups = groupby(enumerate(columns), key=lambda pair: pair[1] - pair[0])
    return [[int(column) for _, column in run] for _, run in groups]


def _slices(name: str, columns: Iterable[int], size: int) -> list[str]:
    """The shortest selections of these columns, in their order, as the settings take them."""
    return [
        name
        if len(run) == size
        else f"{name}[{run[0]}]"
        if len(run) == 1
        else f"{name}[{run[0]}:{run[-1] + 1}]"
        for run in _runs(columns)
    ]
