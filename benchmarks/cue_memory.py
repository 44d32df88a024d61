"""MiniGrid-MemoryS13: see an object, walk down a corridor, and turn towards the matching object."""

from harness.closed_loop import Study, parser_with_setups, record_demos, require_package
from harness.minigrid_experts import MemoryExpert
from harness.output import run_main

ENV, DEMOS = "MiniGrid-MemoryS13-v0", 200
SHARED = {
    "inputs": ["observation/image", "observation/direction"],
    "ids": ["observation/image", "observation/direction"],
    "id_size": 4,
    "units": 64,
    "batch_size": 32,
    "updates": 4000,
    "epoch_updates": 500,
    "learning_rate": 3e-3,
    "schedule": "cosine",
    "val_fraction": 0,
}
SETUPS = {"gru": {**SHARED, "memory": "gru"}, "no-memory": {**SHARED, "memory": "none"}}


def main() -> None:
    arguments = parser_with_setups(__doc__, SETUPS, list(SETUPS)).parse_args()
    require_package("minigrid", "minigrid")
    import gymnasium

    study = Study(arguments)
    demos = record_demos(study.folder / "demos", gymnasium.make(f"minigrid:{ENV}"), MemoryExpert(), DEMOS)
    for name in arguments.setups:
        study.run(name, demos, SETUPS[name], ENV, success="return>0", horizon=100)
    study.report("success")


if __name__ == "__main__":
    run_main(main)
