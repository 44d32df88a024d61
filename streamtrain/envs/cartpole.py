"""The demo's task: CartPole with its velocities hidden, which no policy solves without memory."""

from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.errors import require
from streamtrain.runs.files import publishing

_VISIBLE = [0, 2]  # the cart's position and the pole's angle
_EXPERT_GAINS = np.array([0.5, 1.0, 10.0, 2.0])
_RANDOM_SHARE = 0.3  # clean demos never show a recovery, and their clones fall


def make_env(render_mode: str | None = None) -> Any:
    gymnasium = require("gymnasium", "envs", "the demo")
    env = gymnasium.make("CartPole-v1", render_mode=render_mode)
    space = gymnasium.spaces.Box(env.observation_space.low[_VISIBLE], env.observation_space.high[_VISIBLE])
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[_VISIBLE], space)


def record_demos(folder: Path, count: int, longest: int) -> None:
    """One npz per episode, seeded from 0. The label is the expert's action, whatever was executed."""
    with make_env() as env:
        for seed in range(count):
            rng = np.random.default_rng(seed)
            observation, _ = env.reset(seed=seed)
            rows = []
            for step in range(longest):
                action = int(_EXPERT_GAINS @ env.unwrapped.state > 0)
                executed = int(rng.integers(2)) if rng.random() < _RANDOM_SHARE else action
                following, reward, terminated, truncated, _ = env.step(executed)
                rows.append((observation, action, reward, terminated, truncated or step + 1 == longest))
                observation = following
                if terminated or truncated:
                    break
            names = ("observation", "action", "reward", "terminated", "truncated")
            arrays: dict[str, Any] = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
            with publishing(folder / f"episode_{seed}.npz") as draft:
                np.savez(draft, **arrays)
