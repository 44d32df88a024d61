"""The demo's task: CartPole with its velocities hidden, which no policy solves without memory."""

from typing import Any

import numpy as np

from streamtrain.errors import require

_VISIBLE = [0, 2]  # the cart's position and the pole's angle
_EXPERT_GAINS = np.array([0.5, 1.0, 10.0, 2.0])


def make_env(render_mode: str | None = None) -> Any:
    gymnasium = require("gymnasium", "envs", "the demo")
    env = gymnasium.make("CartPole-v1", render_mode=render_mode)
    space = gymnasium.spaces.Box(env.observation_space.low[_VISIBLE], env.observation_space.high[_VISIBLE])
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[_VISIBLE], space)


def expert(observation: Any, env: Any) -> int:
    """A linear controller that also reads the hidden velocities."""
    return int(_EXPERT_GAINS @ env.unwrapped.state > 0)
