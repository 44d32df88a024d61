"""Made-up demonstrations of an arm, with every kind of column that the automatic recipe recognises."""

import numpy as np

# action: three joint targets, a heading in degrees, a quaternion and a gripper.
# state: a clock, joint 2, an unrelated column, joints 0 and 1, the heading and the quaternion.
JOINTS, HEADING, ROTATION, GRIPPER = slice(0, 3), 3, slice(4, 8), 8
OPEN, CLOSED = np.float32(0.04), np.float32(0.011)


def arm_episodes(count=16, length=50, seed=0):
    rng = np.random.default_rng(seed)
    episodes = []
    for _ in range(count):
        time = np.linspace(0, 1, length + 1)[:, None]
        joints = 100 + rng.uniform(-30, 30, 3) + rng.uniform(-25, 25, 3) * time
        heading = (rng.uniform(0, 360) + 120 * time) % 360
        turn = rng.normal(scale=0.8, size=3) + rng.normal(scale=0.3, size=3) * time
        angle = np.linalg.norm(turn, axis=1, keepdims=True)
        rotation = np.hstack([np.cos(angle / 2), np.sin(angle / 2) * turn / angle])
        signs = rng.choice([-1, 1], (2, length + 1, 1))
        other = np.full_like(time, rng.normal())
        state = np.hstack([time, joints[:, 2:], other, joints[:, :2], heading, rotation * signs[0]])
        action = np.hstack([joints, heading, rotation * signs[1], np.where(time > 0.5, CLOSED, OPEN)])
        episodes.append({"state": state[:-1].astype(np.float32), "action": action[1:].astype(np.float32)})
    return episodes


def cue_episodes(count=40, length=20, seed=0):
    """A number is shown at the first step, and must be given as the action in the last five."""
    rng = np.random.default_rng(seed)
    episodes, steps = [], np.arange(length)
    for cue in rng.uniform(-1, 1, count):
        asked = steps >= length - 5
        observation = np.column_stack([cue * (steps == 0), asked]).astype(np.float32)
        episodes.append({"observation": observation, "action": (cue * asked)[:, None].astype(np.float32)})
    return episodes
