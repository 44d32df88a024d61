"""Finds the step at which an online run's latest episodes first average a given return."""

import statistics
from collections import deque
from typing import Any


class ReturnThreshold:
    """Records the step at which the mean return of the `latest` episodes reaches `threshold`."""

    def __init__(self, threshold: float, latest: int) -> None:
        self._threshold = threshold
        self._returns: deque[float] = deque(maxlen=latest)
        self.steps = 0
        self.is_reached = False

    def add_episode(self, total: float, steps: int) -> bool:
        if not self.is_reached:
            self._returns.append(total)
            self.is_reached = (
                len(self._returns) == self._returns.maxlen
                and statistics.mean(self._returns) >= self._threshold
            )
            self.steps = steps
        return self.is_reached


def stopping_at(goal: ReturnThreshold) -> Any:
    from streamtrain.algorithms import Callback

    class Stop(Callback):
        def on_episode_end(self, episode: Any, result: Any) -> None:
            if goal.add_episode(result["return"], result["steps"]):
                self.stop()

    return Stop()
