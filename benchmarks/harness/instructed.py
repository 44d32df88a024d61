"""The environments of `language.py`, whose observations hold an instruction."""

import contextlib
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from harness.simulators import meta_world

# The demos have each task's first sentence. The others were written by a language model, to test rewording.
SENTENCES = {
    "reach": (
        "move the gripper to the goal",
        "bring your hand to the target",
        "reach for the marked spot",
        "position the end effector at the goal location",
        "go to the target point with the gripper",
    ),
    "push": (
        "push the puck to the goal",
        "slide the puck over to the target",
        "shove the object to the marked spot",
        "nudge the disc along the table to the goal",
        "please push the cylinder towards the target",
    ),
    "pick-place": (
        "pick up the puck and carry it to the goal",
        "grab the puck and lift it to the target",
        "lift the object and bring it to the marked spot",
        "take the disc and hold it at the goal",
        "grasp the cylinder, then carry it over to the target",
    ),
    "faucet-open": (
        "turn the faucet on",
        "open the tap",
        "switch on the faucet",
        "start the water running",
        "please turn on the tap",
    ),
    "faucet-close": (
        "turn the faucet off",
        "close the tap",
        "shut off the faucet",
        "stop the water running",
        "please turn off the tap",
    ),
}


def babyai(level: str) -> Any:
    class Quiet(gymnasium.Wrapper):
        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            with contextlib.redirect_stdout(io.StringIO()):  # it prints each layout that it rejects
                return self.env.reset(seed=seed)

    return Quiet(gymnasium.make(f"minigrid:BabyAI-{level}-v0"))


class _MetaWorldTasks(gymnasium.Env):
    """The seed chooses the task. Three share one scene, and two another, in which the goal is hidden."""

    action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def __init__(self, rephrased: bool) -> None:
        self._envs, self._rephrased = {name: meta_world(name) for name in SENTENCES}, rephrased

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        turn, number = divmod(seed or 0, len(SENTENCES))
        self.task = list(SENTENCES)[number]
        first, *others = SENTENCES[self.task]
        self._sentence = others[turn % len(others)] if self._rephrased else first
        state, info = self._envs[self.task].reset(seed=seed)
        return self._observed(state), info

    def step(self, action: np.ndarray) -> Any:
        state, *rest = self._envs[self.task].step(action)
        return self._observed(state), *rest

    def _observed(self, state: np.ndarray) -> dict[str, Any]:
        self.state, seen = state, state.copy()
        if self.task.startswith("faucet"):  # its side would tell the two tasks apart
            seen[-3:] = 0
        return {"state": seen, "instruction": self._sentence}


def meta_world_tasks(rephrased: bool = False) -> Any:
    return _MetaWorldTasks(rephrased)


def meta_world_expert(env: Any, observation: Any) -> np.ndarray:
    from metaworld.policies import ENV_POLICY_MAP

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Constant")  # that the expert's commands are clipped
        return np.clip(ENV_POLICY_MAP[f"{env.task}-v3"]().get_action(env.state.copy()), -1, 1)


def with_shuffled(make: Callable[[], Any], key: str, sentences: Sequence[str]) -> Any:
    """The environment, in which each episode shows one of the `sentences` that is not its own."""

    class Shuffled(gymnasium.ObservationWrapper):
        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            observation, info = self.env.reset(seed=seed)
            self._shown = str(
                np.random.default_rng(seed).choice([it for it in sentences if it != observation[key]])
            )
            return self.observation(observation), info

        def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
            return observation | {key: self._shown}

    return Shuffled(make())
