"""Made-up healthy recordings of a teleoperated arm, for tests to plant faults in."""

import numpy as np


def teleoperated(count=8, length=100, seed=0, camera=False):
    """Five joints and a gripper that lag behind their targets, a quaternion, and jittery timestamps."""
    rng = np.random.default_rng(seed)
    episodes = []
    for _ in range(count):
        time = np.arange(length + 3)[:, None] / 30
        joints = rng.uniform(-0.5, 0.5, 5) + 0.6 * np.sin(rng.uniform(1, 2, 5) * time + rng.uniform(0, 6, 5))
        path = np.hstack([joints, time > rng.uniform(1, 2)])
        rotation = np.hstack([np.ones_like(time), joints[:, :3] / 2])[:length]
        episode = {
            "state": path[:-3] + rng.normal(0, 1e-3, (length, 6)),
            "rotation": rotation / np.linalg.norm(rotation, axis=1, keepdims=True),
            "action": path[3:].copy(),
            "timestamp": time[:length, 0] + rng.uniform(0, 0.004, length),
        }
        if camera:
            frames = episode["image"] = np.full((length, 32, 32, 3), 90, np.uint8)
            for frame, (row, column) in zip(frames, (13 + 11 * joints[:length, :2]).astype(int), strict=True):
                frame[row : row + 6, column : column + 6] = 200
        episodes.append(episode)
    return episodes
