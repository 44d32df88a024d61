"""Run an exported policy at a fixed rate. It needs neither TensorFlow nor streamtrain.

    pip install ".[envs,litert]"
    streamtrain demo --run-dir runs/demo
    streamtrain export runs/demo --format litert --out cartpole-policy
    python examples/control_loop.py cartpole-policy    # with numpy, ai-edge-litert and gymnasium

CartPole stands in for the robot: replace `Robot` with your own driver.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import gymnasium


class Robot:
    def __init__(self) -> None:
        self._env = gymnasium.make("CartPole-v1")
        self.is_done = True

    def home(self, seed: int) -> None:
        self._state, _ = self._env.reset(seed=seed)
        self.is_done = False

    def read(self) -> dict[str, Any]:
        """Return raw sensor values, under the field names of the training episodes."""
        return {"observation": self._state[[0, 2]]}

    def command(self, outputs: dict[str, Any]) -> None:
        self._state, _, fallen, out_of_time, _ = self._env.step(int(outputs["action"]))
        self.is_done = fallen or out_of_time

    def stop(self) -> None:
        self.is_done = True


def ticks(period: float) -> Iterator[int]:
    """Yield the number of ticks just missed, at multiples of `period` so that delays do not add up.

    Missed ticks are dropped: a burst of commands to catch up would jerk the robot.
    """
    due, missed = time.monotonic(), 0
    while True:
        yield missed
        missed = int((time.monotonic() - due) / period)
        due += (missed + 1) * period
        time.sleep(max(0.0, due - time.monotonic()))


def run_episode(policy: Any, robot: Robot, rate: float) -> tuple[int, int, float]:
    """Run one episode. Return the steps taken, the ticks missed, and the slowest call in seconds."""
    steps, missed, slowest = 0, 0, 0.0
    policy.reset()  # clear the memory of the previous episode
    try:
        for late in ticks(1 / rate):
            observation, began = robot.read(), time.perf_counter()
            outputs = policy(observation)  # raises on a missing field or NaN, before any command
            steps, missed, slowest = steps + 1, missed + late, max(slowest, time.perf_counter() - began)
            robot.command(outputs)
            if robot.is_done:
                break
    finally:
        robot.stop()
    return steps, missed, slowest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="a folder written by `streamtrain export`")
    parser.add_argument(
        "--rate", type=float, default=50, help="steps per second; must match the recorded episodes"
    )
    parser.add_argument("--episodes", type=int, default=1, help="number of episodes to run")
    arguments = parser.parse_args()
    sys.path.insert(0, arguments.folder)
    from runner import load_policy

    policy, robot = load_policy(arguments.folder), Robot()
    for episode in range(arguments.episodes):
        robot.home(seed=1_000_000 + episode)
        steps, missed, slowest = run_episode(policy, robot, arguments.rate)
        print(f"{steps} steps, {missed} ticks missed, slowest call {slowest * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
