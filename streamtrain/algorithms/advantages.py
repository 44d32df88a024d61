"""PPO's advantages: from the rewards, and from novelty while the rewards tell nothing."""

from collections.abc import Mapping, Sequence

import numpy as np

Episode = Mapping[str, np.ndarray]


def advantages(
    rewards: np.ndarray, values: np.ndarray, terminated: bool, discount: float, decay: float
) -> np.ndarray:
    """The `[T]` advantages, from T rewards and T + 1 values. The last value counts only after truncation."""
    following = np.append(values[1:-1], 0.0 if terminated else values[-1])
    deltas = (rewards + discount * following - values[:-1]).tolist()
    for step in range(len(deltas) - 2, -1, -1):
        deltas[step] += discount * decay * deltas[step + 1]
    return np.array(deltas)


def centred_advantages(
    episodes: Sequence[Episode], values: Sequence[np.ndarray], discount: float, decay: float
) -> tuple[list[np.ndarray], float]:
    """Each episode's advantages after a shift of all values that makes their mean zero, and that shift.

    A critic that has to learn a common offset learns it fastest where its inputs are largest. With negative
    rewards, unusual states then look worse than the rest, and the policy learns to keep still.
    """
    found, slopes = [], []
    for episode, own in zip(episodes, values, strict=True):
        rewards, rest = episode["reward"], (episode["terminated"][-1], discount, decay)
        found.append(advantages(rewards, own, *rest))
        slopes.append(advantages(np.zeros_like(rewards), np.ones_like(own), *rest))
    slope = np.concatenate(slopes).mean()
    shift = float(-np.concatenate(found).mean() / slope) if slope < 0 else 0.0
    return [own + shift * change for own, change in zip(found, slopes, strict=True)], shift


def novelty_advantages(episodes: Sequence[Episode], inputs: Sequence[str], decay: float) -> list[np.ndarray]:
    """Advantages for which a state's value is its distance from the usual one, in standard deviations."""
    rows = [
        np.hstack(
            [np.zeros((len(it["reward"]) + 1, 0)), *(it[name].reshape(len(it[name]), -1) for name in inputs)]
        )
        for it in episodes
    ]
    every = np.concatenate(rows)
    mean, spread = every.mean(axis=0), np.where(np.ptp(every, axis=0) > 0, every.std(axis=0), np.inf)
    values = (np.linalg.norm((it - mean) / spread, axis=1) for it in rows)
    return [advantages(np.zeros(len(it) - 1), it, False, 1.0, decay) for it in values]


def normalized(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    every = np.concatenate(parts)
    mean, spread = every.mean(), every.std() + 1e-8
    return [(part - mean) / spread for part in parts]
