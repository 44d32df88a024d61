"""The environments of `recipe.py`. Each observation has the field names that the task's demos have."""

import atexit
import os
from typing import Any

import numpy as np


def push_t(render_mode: str | None = "rgb_array") -> Any:
    import gym_pusht  # noqa: F401  (registers the id)
    import gymnasium

    env = gymnasium.make("gym_pusht/PushT-v0", obs_type="state", render_mode=render_mode)
    return gymnasium.wrappers.TransformObservation(env, lambda state: {"state": state}, None)


def push_t_pixels() -> Any:
    import gym_pusht  # noqa: F401
    import gymnasium

    env = gymnasium.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
    return gymnasium.wrappers.TransformObservation(
        env, lambda seen: {"img": seen["pixels"], "pusher": seen["agent_pos"]}, None
    )


def render_in_software(needed: bool) -> None:
    os.environ.setdefault("MUJOCO_GL", "osmesa" if needed else "disable")
    os.environ.setdefault("LP_NUM_THREADS", "0")  # the simulator processes are the parallelism
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # that thread fails at exit


def aloha_cube(camera: bool = False) -> Any:
    """gym-aloha's cube transfer: the joints, and the cube's pose or else the top camera.

    It would draw three cameras at every step. Here it draws at most one, without shadows or multisampling,
    since software rendering takes most of the time.
    """
    render_in_software(camera)
    import gymnasium
    from gym_aloha.env import AlohaEnv

    env = AlohaEnv("transfer_cube", obs_type="pixels_agent_pos")
    env.action_space = gymnasium.spaces.Box(-np.pi, np.pi, (14,))  # it declares 1, which its demos exceed
    physics = env._env.physics
    physics.model.light_castshadow[:] = physics.model.vis.quality.offsamples = 0
    draw, physics.render = physics.render, lambda **_: np.zeros(0)

    def observe(seen: Any) -> dict[str, np.ndarray]:
        if camera:
            return {"qpos": seen["agent_pos"], "top": draw(480, 640, camera_id="top").copy()}
        return {"qpos": seen["agent_pos"], "env_state": physics.data.qpos[16:].copy()}

    return gymnasium.wrappers.TransformObservation(gymnasium.wrappers.TimeLimit(env, 400), observe, None)


def meta_world(task: str) -> Any:
    """A task whose seed places the objects and the goal. Meta-World's own ids repeat 50 layouts."""
    import gymnasium
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

    class Seeded(gymnasium.Wrapper):
        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            self.env.seed(seed)
            return self.env.reset()

    env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-v3-goal-observable"](seed=0)
    env._freeze_rand_vec, env.seeded_rand_vec = False, True
    return Seeded(env)


def meta_world_pixels(task: str) -> Any:
    """The task from a camera at the table's corner, with the hand's position and opening."""
    render_in_software(True)
    import gymnasium
    import mujoco

    env = meta_world(task)
    model, data = env.unwrapped.model, env.unwrapped.data
    model.light_castshadow[:] = model.vis.quality.offsamples = model.mat_reflectance[:] = 0
    renderer = mujoco.Renderer(model, 128, 128)
    atexit.register(renderer.close)  # its destructor fails during shutdown

    def observe(state: np.ndarray) -> dict[str, np.ndarray]:
        renderer.update_scene(data, "corner")
        return {"image": renderer.render(), "hand": state[:4], "state": state}

    return gymnasium.wrappers.TransformObservation(env, observe, None)


def minigrid_memory() -> Any:
    import gymnasium

    return gymnasium.make("minigrid:MiniGrid-MemoryS13-v0")


def door_key_pixels() -> Any:
    """MiniGrid-DoorKey-8x8 from the agent's own view."""
    import gymnasium

    env = gymnasium.make("minigrid:MiniGrid-DoorKey-8x8-v0")
    return gymnasium.wrappers.TransformObservation(
        env, lambda _: {"pixels": env.unwrapped.get_frame(tile_size=8, agent_pov=True)}, None
    )
