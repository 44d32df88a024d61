"""Meta-World pick-place from state, cloned from 50 demos of Meta-World's scripted expert."""

import warnings
from typing import Any

import numpy as np
from harness.closed_loop import Study, parser_with_setups, record_demos, require_package
from harness.output import run_main

DEMOS = 50
SETUPS = {
    "mlp": {
        "memory": "none",
        "dense": [256, 256],
        "units": 256,
        "window": 8,
        "batch_size": 32,
        "updates": 6000,
        "epoch_updates": 500,
        "schedule": "cosine",
        "val_fraction": 0,
        "ema": 0.999,
    }
}


def make_env() -> Any:
    """Make an environment whose seed places the puck and the goal. Meta-World's ids repeat 50 layouts."""
    import gymnasium
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

    class Seeded(gymnasium.Wrapper):
        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            self.env.seed(seed)
            return self.env.reset()

    env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE["pick-place-v3-goal-observable"](seed=0)
    env._freeze_rand_vec, env.seeded_rand_vec = False, True
    return Seeded(env)


def main() -> None:
    arguments = parser_with_setups(__doc__, SETUPS, list(SETUPS)).parse_args()
    require_package("metaworld", "metaworld")
    from metaworld.policies import SawyerPickPlaceV3Policy

    study, expert = Study(arguments), SawyerPickPlaceV3Policy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Constant")  # the warning that the expert's commands are clipped
        demos = record_demos(
            study.folder / "demos",
            make_env(),
            lambda env, state: np.clip(expert.get_action(state), -1, 1),
            DEMOS,
        )
    for name in arguments.setups:
        study.run(name, demos, SETUPS[name], make_env, stop_on_success=True, parallel=4)
    study.report("success")


if __name__ == "__main__":
    run_main(main)
