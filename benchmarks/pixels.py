"""MiniGrid-DoorKey-8x8 from the agent's own view in pixels: fetch the key, open the door, reach the goal.

The same demos train three policies: with the default encoder, with a frozen pretrained encoder, and for
comparison on the true grid cells.
"""

import subprocess
import sys
from typing import Any

from harness.closed_loop import Study, parser_with_setups, record_demos, require_package
from harness.minigrid_experts import door_key_expert
from harness.output import run_main

DEMOS, NOISE = 400, 0.15
SHARED = {
    "inputs": ["observation/pixels"],
    "memory": "gru",
    "batch_size": 16,
    "by_length": True,
    "updates": 600,
    "learning_rate": 2e-3,
    "schedule": "cosine",
    "val_fraction": 0,
}
SETUPS = {
    "our-encoder": SHARED,
    "pretrained": SHARED,
    "true-state": {**SHARED, "inputs": ["observation/cells"], "ids": ["observation/cells"], "id_size": 4},
}


def make_env() -> Any:
    import gymnasium

    env = gymnasium.make("minigrid:MiniGrid-DoorKey-8x8-v0")

    def both(observation: Any) -> dict[str, Any]:
        return {"pixels": env.unwrapped.get_frame(tile_size=8, agent_pov=True), "cells": observation["image"]}

    return gymnasium.wrappers.TransformObservation(env, both, None)


def main() -> None:
    parser = parser_with_setups(__doc__, SETUPS, list(SETUPS))
    parser.add_argument(
        "--encoder",
        default="hf://timm/resnet18.a1_in1k",
        metavar="PRESET|FILE.keras",
        help="the pretrained encoder",
    )
    arguments = parser.parse_args()
    require_package("minigrid", "minigrid")
    study = Study(arguments)
    demos = record_demos(study.folder / "demos", make_env(), door_key_expert, DEMOS, NOISE)
    for name in arguments.setups:
        data = study.folder / "embedded" if name == "pretrained" else demos
        if data != demos:
            flags = ["--episodes-dir", demos, "--encoder", arguments.encoder, "--out", data]
            if subprocess.run(
                [sys.executable, "-m", "streamtrain", "embed", *flags], stdout=sys.stderr
            ).returncode:
                sys.exit(2)
        study.run(name, data, SETUPS[name], make_env, success="return>0", horizon=100)
    study.report("success")


if __name__ == "__main__":
    run_main(main)
