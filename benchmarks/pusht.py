"""Push-T from state: the 206 human demos of Diffusion Policy (Chi et al., 2023), evaluated in gym-pusht.

The score is the mean over episodes of the best reward within 300 steps.
"""

from typing import Any

import numpy as np
from harness.closed_loop import Study, parser_with_setups, require_package
from harness.output import run_main

from streamtrain.formats import ZarrLoader

SHARED = {
    "inputs": ["features"],
    "val_fraction": 0,
    "epoch_updates": 1000,
    "optimizer": "adamw",
    "schedule": "cosine",
    "warmup": 200,
    "ema": 0.999,
    "relative_to": {"action": "features[0:2]"},
}
SETUPS = {
    "flow": {
        **SHARED,
        "outputs": ["action:flow"],
        "chunk": 16,
        "execute": 8,
        "history": 2,
        "memory": "none",
        "dense": [0],
        "units": 128,
        "window": 2,
        "batch_size": 128,
        "updates": 16_000,
        "learning_rate": 1.5e-3,
    },
    "lstm-mixture": {
        **SHARED,
        "outputs": ["action:mixture"],
        "dense": [256, 256],
        "units": 256,
        "window": 16,
        "stride": 4,
        "burn_in": 4,
        "batch_size": 32,
        "updates": 6000,
        "learning_rate": 1.5e-3,
    },
}


def features(state: np.ndarray) -> np.ndarray:
    """The inputs: both positions, the block's angle as sine and cosine, and the pusher-block offset."""
    pusher, block, angle = state[..., 0:2], state[..., 2:4], state[..., 4:5]
    return np.concatenate([pusher, block, np.sin(angle), np.cos(angle), block - pusher], -1, dtype=np.float32)


class Demos(ZarrLoader):
    def format(self, episode: Any) -> Any:
        return {"features": features(episode["state"]), "action": episode["action"]}


def make_env(render_mode: str | None = "rgb_array") -> Any:
    import gym_pusht  # noqa: F401  (registers the id)
    import gymnasium

    env = gymnasium.make("gym_pusht/PushT-v0", obs_type="state", render_mode=render_mode)
    return gymnasium.wrappers.TransformObservation(env, features, None)


def main() -> None:
    parser = parser_with_setups(__doc__, SETUPS, ["flow"])
    parser.add_argument("--episodes-dir", metavar="PATH", required=True, help="the demos, as a Zarr buffer")
    arguments = parser.parse_args()
    require_package("gym_pusht", "gym-pusht 'pymunk<7'")
    study = Study(arguments)
    for name in arguments.setups:
        study.run(name, Demos(arguments.episodes_dir), SETUPS[name], make_env)
    study.report("best_reward")


if __name__ == "__main__":
    run_main(main)
