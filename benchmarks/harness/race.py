"""PPO on CartPole-v1, with each library's defaults, until its latest training episodes average 475.

Each runs in a fresh process, and its clock includes importing its framework.
"""

import statistics
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

ENV, MOST_STEPS = "CartPole-v1", 200_000


class Finish:
    """Reached when the `latest` episodes average `threshold`."""

    def __init__(self, threshold: float = 475, latest: int = 10) -> None:
        self._began = time.perf_counter()
        self._threshold = threshold
        self._returns: deque[float] = deque(maxlen=latest)
        self.figures: dict[str, float] = {}
        self.is_reached = False

    def note(self, total: float, steps: int) -> bool:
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


def stopping_at(finish: Finish) -> Any:
    from streamtrain.algorithms import Callback

    class Stop(Callback):
        def on_episode_end(self, episode: Any, result: Any) -> None:
            if finish.note(result["return"], result["steps"]):
                self.stop()

    return Stop()


def ours(run: Path, seed: int) -> dict[str, float]:
    finish = Finish()
    import streamtrain as st

    st.ppo(ENV, run_dir=run, seed=seed, steps=MOST_STEPS, callbacks=[stopping_at(finish)], quiet=True)
    return finish.figures


def theirs(run: Path, seed: int) -> dict[str, float]:
    finish = Finish()
    sys.modules["tensorflow"] = None  # or TensorBoard would import it, on this library's clock
    from stable_baselines3 import PPO

    def goes_on(own: dict[str, Any], _: object) -> bool:
        episode = own["infos"][0].get("episode")
        return not (episode and finish.note(float(episode["r"]), own["self"].num_timesteps))

    PPO("MlpPolicy", ENV, seed=seed).learn(MOST_STEPS, goes_on)
    return finish.figures
