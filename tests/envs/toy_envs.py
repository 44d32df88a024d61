"""Tiny environments and a scripted policy, whose results can be worked out by hand."""

import os
import random
import signal
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np

from streamtrain.runtime.policy import Policy
from streamtrain.runtime.signature import InputPort, OutputPort, Signature


class UnstableError(RuntimeError):
    pass


class Line(gymnasium.Env):
    """A point that starts at `seed % 10 + 1` and must get within 0.5 of zero in 8 steps, each costing 1.

    Args:
        faults: what goes wrong at the third step, by seed.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array", "human"], "render_fps": 10}
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None, faults=None, marker=None, nested=False):
        self.render_mode, self.faults, self.marker, self.nested = render_mode, faults or {}, marker, nested

    def reset(self, *, seed=None, options=None):
        self.seed, self.steps, self.position = seed, 0, np.array([seed % 10 + 1], np.float32)
        return self.observe(), {}

    def observe(self):
        if not self.nested:
            return self.position
        return {
            "arm": {"state": np.array([7, self.position[0]])},
            "desired_goal": np.zeros(1),
            "mission": "go",
        }

    def step(self, action):
        assert action in self.action_space
        self.position += action
        self.steps += 1
        if self.steps == 3:
            self.fail(self.faults.get(self.seed))
        if self.render_mode == "human":
            with open(self.marker, "a") as file:
                file.write(f"{self.seed}\n")
        info = {"is_success": abs(self.position[0]) < 0.5, "distance": abs(self.position[0])}
        return self.observe(), -1.0, False, self.steps == 8, info

    def fail(self, fault):
        if fault == "error":
            raise UnstableError("the joints flew apart")
        if fault == "hang":
            time.sleep(600)
        if fault == "nan":
            self.position += np.nan
        if fault == "crash" or (fault == "crash once" and not Path(self.marker).exists()):
            if self.marker:
                Path(self.marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def render(self):
        return np.full((33, 47, 3), 20 * self.steps, np.uint8)


class Guess(Line):
    """Succeeds if the action has the sign of a hidden random number. Rewards use the global generators."""

    def __init__(self, legacy=False):
        super().__init__()
        self.legacy = legacy

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.hidden, self.steps = self.np_random.random(dtype=np.float32) - 0.5, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = np.random.rand() + random.random()  # noqa: NPY002
        return (
            np.zeros(1),
            reward,
            self.steps > 3 * self.legacy,
            False,
            {"is_success": action[0] * self.hidden > 0},
        )


class Homing(Policy):
    """A policy that moves towards zero or the goal. Its state counts steps, and it stops after `lazy`."""

    def __init__(self, name="observation", goal=False, lazy=99):
        self.name, self.lazy = name, lazy
        names = [name, *[f"goal/{name}"] * goal]
        outputs = (OutputPort("action", (1,), "float32", "mse", "action"),)
        super().__init__(Signature(tuple(InputPort(each, (1,), "float32") for each in names), outputs))

    def _initial_state(self, count):
        return [np.zeros((count, 1))]

    def _step(self, observations, state):
        direction = observations.get(f"goal/{self.name}", 0) - observations[self.name]
        return {"action": direction * (state[0] < self.lazy)}, [state[0] + 1]


def demos(count=20):
    paths = [np.maximum(seed % 10 + 1 - np.arange(8, dtype=np.float32), 0)[:, None] for seed in range(count)]
    return [{"observation": rows, "action": -np.minimum(rows, 1)} for rows in paths]
