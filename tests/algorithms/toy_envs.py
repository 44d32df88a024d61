"""Environments that are learned in seconds."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import streamtrain as st
from streamtrain.storage.tables import read_csv

QUICK = {"workers": 0, "units": 16, "dense": 16, "rollout_episodes": 2, "rollout_at": [0], "quiet": True}


class Echo(gymnasium.Env):
    """Six steps that each show a number from 0 to 2. Repeating it earns 1; action 3 earns 2 where legal."""

    observation_space = Discrete(3)
    action_space = Discrete(4, dtype=np.int32)

    def __init__(self, masked=False):
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.total = 0
        return self.show()

    def show(self):
        self.shown, self.bonus = (
            int(self.np_random.integers(3)),
            self.masked and self.np_random.random() < 0.5,
        )
        mask = {"action_mask": np.array([1, 1, 1, self.bonus], np.int8)} if self.masked else {}
        return self.shown, {"is_success": self.total >= 6, **mask}

    def step(self, action):
        assert action in self.action_space and not (self.masked and action == 3 and not self.bonus)
        reward = float(action == self.shown) + 2.0 * (action == 3 and self.masked)
        self.steps, self.total = self.steps + 1, self.total + reward
        observation, info = self.show()
        return observation, reward, False, self.steps == 6, info


def masked_echo():
    return Echo(masked=True)


class Aim(gymnasium.Env):
    """Four steps that each show a target to match. The highest targets lie outside the action space."""

    observation_space = gymnasium.spaces.Dict({"target": Box(8, 13, (1,)), "idle": Box(-1, 1, (2,))})
    action_space = Box(8, 12, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        self.target = self.np_random.uniform(8, 13, 1).astype(np.float32)
        return {"target": self.target, "idle": np.zeros(2, np.float32)}

    def step(self, action):
        assert action in self.action_space
        reward, self.steps = -abs(float(action[0] - self.target[0])), self.steps + 1
        return self.show(), reward, self.steps == 4, False, {}


def aim_expert(observation):
    return observation["target"]


class Endless(gymnasium.Env):
    """Earns 1 plus the action at each step. After three steps it is truncated, or terminated if so set."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == 3
        return (
            np.float32([self.steps / 3]),
            1.0 + action,
            over and self.terminates,
            over and not self.terminates,
            {},
        )


def history(run):
    return [
        {name: float(value) for name, value in row.items() if value} for row in read_csv(run / "history.csv")
    ]


def score(run, env, metric="mean_return"):
    return st.rollout(run, env, episodes=40, workers=0)[metric]
