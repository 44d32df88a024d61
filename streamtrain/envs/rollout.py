"""The one loop in which a policy acts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from streamtrain.runtime.policy import Policy, checked


def returns(policy: Policy, make_env: Callable[[], Any], seeds: Sequence[int]) -> np.ndarray:
    """Play one episode per seed, side by side with a state for each, and give the sum of its rewards."""
    envs = [make_env() for _ in seeds]
    try:
        observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        state = policy.initial_state(len(envs))
        totals = np.zeros(len(envs))
        running = set(range(len(envs)))
        while running:
            rows = [
                checked(policy.signature, {"observation": value})["observation"] for value in observations
            ]
            outputs, state = policy.step({"observation": np.concatenate(rows)}, state)
            for index in sorted(running):
                observations[index], reward, terminated, truncated, _ = envs[index].step(
                    outputs["action"][index]
                )
                totals[index] += reward
                if terminated or truncated:
                    running.remove(index)
        return totals
    finally:
        for env in envs:
            env.close()
