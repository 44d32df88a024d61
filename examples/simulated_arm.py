"""A two-joint arm that stands in for a robot in docs/tutorial.md. It needs only NumPy.

Its task is to move its tip to a target. Its joints lag behind their commands, as servos do.
"""

from pathlib import Path

import numpy as np

RATE = 20  # steps per second
STEPS = 60  # of an episode

_LINKS = np.array([0.3, 0.25])  # metres
_TRACKING = 0.5  # the share of the distance to its command that a joint covers in a step
_TOLERANCE = 0.02  # metres


def _tip(joints: np.ndarray) -> np.ndarray:
    headings = np.cumsum(joints)
    return np.array([np.cos(headings), np.sin(headings)]) @ _LINKS


class Arm:
    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._joints = np.array([0.2, 1.5]) + rng.uniform(-0.1, 0.1, 2)
        self.solution = rng.uniform((0.6, 0.5), (1.6, 1.2))  # only the demonstrator looks at this
        self._target = _tip(self.solution)

    def read(self) -> dict[str, np.ndarray]:
        """The joints in radians, and the target in metres."""
        return {"state": self._joints.astype(np.float32), "target": self._target.astype(np.float32)}

    def command(self, joints: np.ndarray) -> None:
        self._joints = self._joints + _TRACKING * (joints - self._joints)

    @property
    def has_arrived(self) -> bool:
        return bool(np.linalg.norm(_tip(self._joints) - self._target) < _TOLERANCE)


def record(folder: str, episodes: int) -> None:
    """Write demonstrations by a slightly unsteady hand, one npz file each."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in range(episodes):
        arm, rng, steps = Arm(seed), np.random.default_rng([seed, 1]), []
        action = arm.read()["state"]
        for _ in range(STEPS):
            action = action + np.clip(0.15 * (arm.solution - action), -0.04, 0.04) + rng.normal(0, 0.003, 2)
            steps.append(arm.read() | {"action": action.astype(np.float32)})
            arm.command(action)
        np.savez(
            Path(folder, f"episode_{seed}.npz"), **{name: [it[name] for it in steps] for name in steps[0]}
        )
