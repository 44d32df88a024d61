"""A robosuite environment with Gymnasium's interface, and the observations that robomimic files hold."""

import importlib
from typing import Any

import gymnasium
import numpy as np

_VIDEO_SIDE, _VIDEO_CAMERA = 256, "agentview"


class _Robosuite(gymnasium.Env):
    """An episode ends at success, as in robomimic, or at robosuite's `horizon`."""

    def __init__(self, env: Any, render_mode: str | None) -> None:
        self._env = env
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array", "human"], "render_fps": env.control_freq}
        low, high = np.asarray(env.action_spec, np.float32)
        self.action_space = gymnasium.spaces.Box(low, high)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if hasattr(self._env, "rng"):  # before version 1.5, robosuite uses NumPy's global generator
            self._env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        return _as_recorded(self._env.reset()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, _, _ = self._env.step(action)
        succeeded, is_late = bool(self._env._check_success()), self._env.timestep >= self._env.horizon
        if self.render_mode == "human":
            self._env.render()
        return _as_recorded(observation), reward, succeeded, is_late, {"is_success": succeeded}

    def render(self) -> Any:
        return self._env.sim.render(height=_VIDEO_SIDE, width=_VIDEO_SIDE, camera_name=_VIDEO_CAMERA)[::-1]

    def close(self) -> None:
        self._env.close()


def _as_recorded(observation: dict[str, Any]) -> dict[str, Any]:
    """robomimic turns OpenGL's frames the right way up, and renames the objects' state."""
    frames = {name: it[::-1] for name, it in observation.items() if name.endswith(("_image", "_depth"))}
    objects = {"object": observation["object-state"]} if "object-state" in observation else {}
    return dict(observation) | frames | objects


def robosuite(env_name: str, render_mode: str | None = None, **options: Any) -> gymnasium.Env:
    options |= {
        "has_renderer": render_mode == "human",
        "has_offscreen_renderer": render_mode == "rgb_array" or options.get("use_camera_obs", True),
        "ignore_done": True,
    }
    return _Robosuite(importlib.import_module("robosuite").make(env_name, **options), render_mode)
