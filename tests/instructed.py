"""A toy task that only its instruction decides: a point moves left, right or up from the same starts."""

import gymnasium
import numpy as np

MOVES = {"go left": (-1, 0), "go right": (1, 0), "Go up!": (0, 1)}
STEPS = 6


def episodes(count=18, moves=MOVES, field="instruction"):
    rng = np.random.default_rng(0)
    return [
        {
            "observation": rng.normal(size=(STEPS, 2)).astype(np.float32),
            "action": np.tile(np.float32(moves[sentence]), (STEPS, 1)),
            field: sentence,
        }
        for sentence in (list(moves)[number % len(moves)] for number in range(count))
    ]


def move_of(policy, sentence, field="instruction"):
    """The policy's first action, rounded."""
    policy.reset()
    return tuple(np.rint(policy({"observation": np.zeros(2), field: sentence})["action"]).tolist())


class Told(gymnasium.Env):
    """Gives its instruction in the observation, only in the info of `reset`, or nowhere."""

    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, where="observation"):
        self.where = where
        box = gymnasium.spaces.Box(-9, 9, (2,))
        both = gymnasium.spaces.Dict({"observation": box, "mission": gymnasium.spaces.Text(20)})
        self.observation_space = both if where == "observation" else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sentence, self.steps = list(MOVES)[seed % len(MOVES)], 0
        return self._observed(), {"instruction": self.sentence} if self.where == "info" else {}

    def step(self, action):
        self.steps += 1
        is_right = bool(np.abs(action - MOVES[self.sentence]).max() < 0.5)
        return (
            self._observed(),
            float(is_right),
            self.steps == 3 or not is_right,
            False,
            {"is_success": is_right and self.steps == 3},
        )

    def _observed(self):
        point = self.np_random.normal(size=2).astype(np.float32)
        return {"observation": point, "mission": self.sentence} if self.where == "observation" else point


def expert(observation, env):
    return np.float32(MOVES[env.sentence])
