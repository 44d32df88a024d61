"""Times PPO on CartPole-v1, with each library's defaults, until its last 10 training episodes average 475.

Each library runs in a fresh process, and its time includes importing its framework.
"""

import statistics
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

ENV, MAX_STEPS = "CartPole-v1", 200_000


class ReturnThreshold:
    """Records the time and step at which the mean return of the `latest` episodes reaches `threshold`."""

    def __init__(self, threshold: float = 475, latest: int = 10) -> None:
        self._began = time.perf_counter()
        self._threshold = threshold
        self._returns: deque[float] = deque(maxlen=latest)
        self.figures: dict[str, float] = {}
        self.is_reached = False

    def add_episode(self, total: float, steps: int) -> bool:
        if not self.is_reached:
            self._returns.append(total)
            self.is_reached = (
                len(self._returns) == self._returns.maxlen
                and statistics.mean(self._returns) >= self._threshold
            )
            self.figures = {
                "seconds": time.perf_counter() - self._began,
                "steps": steps,
                "reached": self.is_reached,
            }
        return self.is_reached


def stopping_at(goal: ReturnThreshold) -> Any:
    from streamtrain.algorithms import Callback

    class Stop(Callback):
        def on_episode_end(self, episode: Any, result: Any) -> None:
            if goal.add_episode(result["return"], result["steps"]):
                self.stop()

    return Stop()


def streamtrain_ppo(run: Path, seed: int) -> dict[str, float]:
    goal = ReturnThreshold()
    import streamtrain as st

    st.ppo(ENV, run_dir=run, seed=seed, steps=MAX_STEPS, callbacks=[stopping_at(goal)], quiet=True)
    return goal.figures


def stable_baselines_ppo(run: Path, seed: int) -> dict[str, float]:
    goal = ReturnThreshold()
    sys.modules["tensorflow"] = None  # otherwise TensorBoard imports it, which would count as PPO's time
    from stable_baselines3 import PPO

    def keep_training(variables: dict[str, Any], _: object) -> bool:
        episode = variables["infos"][0].get("episode")
        return not (episode and goal.add_episode(float(episode["r"]), variables["self"].num_timesteps))

    PPO("MlpPolicy", ENV, seed=seed).learn(MAX_STEPS, keep_training)
    return goal.figures
