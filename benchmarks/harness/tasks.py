"""Small environments that each test one ability of an algorithm: memory, exploration or action masks."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

Transition = tuple[Any, float, bool, bool, dict[str, Any]]


class Cue(gymnasium.Env):
    """A cue is shown at the first step only, and the last action must match it."""

    observation_space = Box(-1, 1, (2,))
    action_space = Discrete(2)

    def __init__(self, delay: int = 10) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action: int) -> Transition:
        self.steps += 1
        over = self.steps > self.delay
        won = over and action == self.cue
        reward = (1.0 if won else -1.0) * over
        return np.array([0, self.steps == self.delay], np.float32), reward, over, False, {"is_success": won}


class Lock(gymnasium.Env):
    """A combination lock with digits 0 to 2. A wrong digit undoes the last one; only opening is rewarded."""

    action_space = Discrete(3)

    def __init__(self, digits: int = 12) -> None:
        self.combination = np.random.default_rng(digits).integers(3, size=digits)
        self.observation_space = Discrete(digits + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.right = self.steps = 0
        return 0, {}

    def step(self, action: int) -> Transition:
        self.steps += 1
        self.right = self.right + 1 if action == self.combination[self.right] else max(0, self.right - 1)
        won = self.right == len(self.combination)
        return self.right, float(won), won, self.steps == 4 * len(self.combination), {"is_success": won}


def lock_guide(observation: int, env: Any) -> int:
    return int(env.unwrapped.combination[observation])


class Strict(gymnasium.Wrapper):
    """Raises an error on an action that the mask forbids, which ends the run."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action: int) -> Transition:
        if not self.info["action_mask"][action]:
            raise ValueError(f"action {action} is illegal")
        *result, self.info = self.env.step(action)
        return (*result, self.info)


TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))


def strict_taxi() -> Any:
    return Strict(gymnasium.make(TAXI))


def taxi_expert(state: int, env: gymnasium.Env) -> int:
    """Return the first move of a shortest path to a delivery."""
    moves, seen = env.unwrapped.P, {state}
    frontier: deque[tuple[int, int | None]] = deque([(state, None)])
    while True:
        place, first = frontier.popleft()
        for action, [(_, following, _, delivered)] in moves[place].items():
            if delivered:
                return action if first is None else first
            if following not in seen:
                seen.add(following)
                frontier.append((following, action if first is None else first))


def cue_expert(env: Cue, observation: Any) -> int:
    """It shows the cue only in its answer, so no earlier label teaches a policy to remember it."""
    return env.cue * (env.steps == env.delay)
