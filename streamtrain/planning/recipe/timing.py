"""Chooses what depends on the pace of the demonstrations: the chunk, and the trimming of idle starts."""

import math

import numpy as np

from streamtrain.planning.recipe.draft import Draft

# The action counts as steady for as long as it stays this close to its start: the mean squared change, as a
# share of the action's variance. Over that time the next actions can be told without looking again.
_CHANGE_PER_CHUNK = 0.35
_MOST_SECONDS, _MOST_EXECUTED, _LEAST_CHUNKS_PER_EPISODE = 1.0, 50, 10
_MOST_CHUNK_VALUES = 1500
_MINOR_COLUMN = 0.1  # of the largest column's deviation; a joint that only jitters says nothing of the pace
_IDLE_EPISODES = 0.2  # the share of the episodes that must start idle
_STILL = 0.1  # deviations that an input may move while the robot is idle


def steady_steps(draft: Draft, actions: np.ndarray) -> int:
    """The number of steps for which the `[N, ...]` encoded actions stay close to where they were."""
    sample, rate = draft.sample, draft.metadata.rate
    most = min(_MOST_EXECUTED, np.median(draft.lengths) / _LEAST_CHUNKS_PER_EPISODE)
    most = min(most, _MOST_CHUNK_VALUES / 2 / actions.shape[1], _MOST_SECONDS * (rate or np.inf))
    actions = actions / max(np.abs(actions).max(), 1e-300)
    variance = actions.var(axis=0)
    scale = np.maximum(variance, _MINOR_COLUMN**2 * variance.max()) + 1e-300
    steps = 1
    while steps + 1 <= most:
        later = sample.later(steps + 1)
        within = later - np.arange(len(later)) == steps + 1
        change = np.square(actions[later] - actions)[within].mean(axis=0) if within.any() else np.inf
        if np.sum(change / scale) > _CHANGE_PER_CHUNK * np.sum(variance / scale):
            break
        steps += 1
    return steps


def choose_chunk(draft: Draft, steady: int, is_ambiguous: bool) -> None:
    """Predict twice the `steady` steps and execute those; or half as many, if a plan is one of several."""
    if len(draft.commands) < len(draft.continuous):  # --chunk would apply to images and the like too
        return
    if steady > 1 or draft.given.keys() & {"execute", "ensemble"}:
        draft.choose("", chunk=min(2 * max(steady, draft["execute"] or 1), 255))
    if not draft["chunk"]:
        draft.note("the action changes quickly, or episodes are short: predicting one step at a time")
    elif "ensemble" not in draft.given:
        rate, executed = draft.metadata.rate, min(steady, math.ceil(draft["chunk"] / 2))
        executed = math.ceil(executed / 2) if is_ambiguous else executed
        span = f"{steady} steps" + (f" ({steady / rate:.2g} s)" if rate else "")
        reason = f"the action changes little in {span}: predicting {draft['chunk']}, executing {executed}"
        draft.choose(reason, execute=executed)


def choose_trimming(draft: Draft) -> None:
    """Trim idle starts, unless something happens in them that the robot may be waiting for or remembering."""
    sample = draft.sample
    idle = [episode.idle for episode in sample.episodes]
    if draft["memory"] != "none" or np.mean(np.array(idle) > 0) < _IDLE_EPISODES:
        return
    for name in (name for name in draft.reader.inputs if name in sample):
        rows = sample.rows(name)
        limit = _STILL * np.maximum(rows.std(axis=0), _MINOR_COLUMN * rows.std(axis=0).max())
        waits = [part[:steps] for part, steps in zip(sample.split(rows), idle, strict=True) if steps]
        if np.mean([(part.std(axis=0) > limit).any() for part in waits]) > 0.5:
            return
    reason = f"{np.count_nonzero(idle)} of {len(idle)} episodes start idle: leaving those steps out"
    draft.choose(reason, trim_idle=True)
