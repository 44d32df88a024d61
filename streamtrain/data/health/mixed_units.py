"""`mixed units`: degrees beside radians, or millimetres beside metres, between episodes or within one."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from streamtrain.data.health.layout import Block, Layout, Suspect, Suspects
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual

_FACTORS = {180 / np.pi: "degrees beside radians", 1000.0: "millimetres beside metres"}
_LEAST_RATIO, _MOST_RATIO = 15, 4000
_LEAST_LARGE = 2  # degrees or millimetres. Smaller values beside tiny ones are motion beside rest
_STEADY = 6  # a column's magnitude must usually stay within this factor, to show a change of units
_WINDOW = 12
_STEPS_TRIED = 3


def find(layout: Layout, block: Block) -> Iterator[Suspect]:
    """Look for a step at which columns are multiplied or divided by the ratio of two units."""
    jumping = (block.largest > np.maximum(_LEAST_LARGE, block.magnitude / 4)).nonzero()[0]
    if not len(jumping) or block.values.shape[1] < 6:
        return
    sizes = np.abs(block.values[jumping])
    low, high = np.minimum(sizes[:, 1:], sizes[:, :-1]), np.maximum(sizes[:, 1:], sizes[:, :-1])
    scaled = (high > _LEAST_RATIO * low) & (low > 0) & (high > _LEAST_LARGE)
    for field in dict.fromkeys(layout.fields[column] for column in jumping[scaled.any(axis=1)]):
        part = layout.vectors[field]
        own = (jumping >= part.start) & (jumping < part.stop)
        weights = np.where(scaled[own], high[own], 0).sum(axis=0)[2:-2]
        for step in (np.argsort(-weights)[:_STEPS_TRIED] + 3).tolist():
            if weights[step - 3] and (found := _switch(block.values[part], step)):
                column, ratio = found
                yield Suspect(field, part.start + column, block.start + step, 1, (ratio,))
                break


def _switch(values: np.ndarray, step: int) -> tuple[int, float] | None:
    """The first column whose unit changes at `step`, and by which factor."""
    width = min(_WINDOW, step, values.shape[1] - step)
    sides = values[:, step - width : step], values[:, step : step + width]
    before, after = (np.sort(np.abs(side), axis=1)[:, (width - 1) // 2] for side in sides)
    lasting = after / before
    apart = (np.maximum(lasting, 1 / lasting) > _LEAST_RATIO) & (np.maximum(before, after) > _LEAST_LARGE)
    if not apart.any():
        return None
    apart &= (np.ptp(sides[0], axis=1) > 0) & (np.ptp(sides[1], axis=1) > 0)  # unlike a switch's two levels
    sudden = values[:, step] / values[:, step - 1]
    for ratio in (it for factor in _FACTORS for it in (factor, 1 / factor)):
        lasts = apart & (np.abs(np.log2(lasting / ratio)) < 1)
        miss = np.where(lasts, np.abs(sudden / ratio - 1), np.inf)
        # The more columns agree, the less exactly each has to continue its path.
        if (miss < 0.05).any() or (miss < 0.25).sum() >= 2 or lasts.sum() >= max(3, len(values) / 2):
            return int(lasts.argmax()), ratio
    return None


def judge(layout: Layout, suspects: Suspects, usual: Usual) -> Iterator[Problem]:
    switched = set()
    for key, (field, column, step, _, (ratio,), _) in suspects:
        assert column is not None
        switched.add((key, field))
        message = f"{layout.describe(column)} becomes {_times(ratio)} at step {step}, {_like(ratio)}"
        yield Problem(key, "mixed units", field, message, column=layout.names[column], step=step)
    for field in layout.vectors if len(usual.profiled) > 1 else ():
        odd = {key: it for key, it in _odd_episodes(layout, field, usual) if (key, field) not in switched}
        sizes = Counter(map(usual.source_of, usual.profiled if odd else ()))
        counts = Counter(map(usual.source_of, odd))
        whole = {label for label in counts if len(sizes) > 1 and counts[label] >= 0.8 * sizes[label]}
        for key, (column, ratio) in odd.items():
            label, name = usual.source_of(key), layout.names[column]
            found = f"{layout.describe(column)} is about {_times(ratio)}"
            if label not in whole:
                message = f"{found} than in the other episodes, {_like(ratio)}"
                yield Problem(key, "mixed units", field, message, column=name, step=0)
            elif counts.pop(label, 0):
                message = f"{found} in source {label} than in the rest, {_like(ratio)}"
                yield Problem(None, "mixed units", field, message, column=name)


def _odd_episodes(layout: Layout, field: str, usual: Usual) -> Iterator[tuple[str, tuple[int, float]]]:
    """The episodes in which a field has another scale, each with the first such column and its ratio."""
    part, count = layout.vectors[field], len(usual.profiled)
    votes, sums, first = np.zeros((2, count), int), np.zeros((2, count)), np.zeros((2, count), int)
    is_large, is_apart, steady = np.zeros((2, count), bool), np.zeros((2, count), bool), 0
    for column in reversed(range(part.start, part.stop)):
        octaves = usual.octaves(column)
        if (centre := _centre(octaves)) is None:
            continue
        steady += 1
        for side, distances in enumerate((octaves - centre, centre - octaves)):
            odd = (distances > np.log2(_LEAST_RATIO)) & (distances < np.log2(_MOST_RATIO))
            if not odd.any():
                continue
            # A parked arm jitters where a working one travels. Other units would keep the kind of motion.
            motions = usual.motions(column)
            odd &= motions * np.median(motions[~odd]) >= 0
            if not odd.any():
                continue
            votes[side] += odd
            sums[side, odd] += (octaves - centre)[odd]
            first[side, odd] = column
            large = odd & (np.maximum(octaves, centre) > np.log2(_LEAST_LARGE))
            is_large[side] |= large
            # One column may be near zero by chance, but not in many episodes with none in between.
            gap = distances[odd].min() - distances[distances <= np.log2(_LEAST_RATIO)].max()
            if gap > np.log2(_STEADY) and (side == 0 or odd.sum() >= max(2, count / 5)):
                is_apart[side] |= large
    agreed = votes >= np.clip(steady, 2, 3)
    for place, side in np.argwhere(((agreed & is_large) | is_apart).T):
        yield usual.profiled[place], (int(first[side, place]), 2 ** (sums[side, place] / votes[side, place]))


def _centre(octaves: np.ndarray) -> float | None:
    """The usual log magnitude of a column, or of its smaller half. None if it has no steady one."""
    known = np.sort(octaves[~np.isnan(octaves)])
    if len(known) < 0.75 * len(octaves):
        return None
    centre = known[(len(known) - 1) // 2]
    for _ in range(2):  # between two groups of about equal size, the median lies at the edge of one
        near = known[np.abs(known - centre) <= np.log2(_STEADY)]
        centre = near[(len(near) - 1) // 2]
    distances = np.abs(known - centre)
    between = (distances > np.log2(_STEADY)) & (distances <= np.log2(_LEAST_RATIO))
    return float(centre) if between.mean() <= 0.1 else None


def _times(ratio: float) -> str:
    return f"{float(f'{max(ratio, 1 / ratio):.2g}'):g} times {'larger' if ratio > 1 else 'smaller'}"


def _like(ratio: float) -> str:
    return f"like {_FACTORS[min(_FACTORS, key=lambda it: abs(np.log(it) - abs(np.log(ratio))))]}"
