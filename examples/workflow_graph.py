"""An agent learns to take an order through a shop's workflow, and explores the paths that end in a sale.

    python examples/workflow_graph.py [RUN]

It shows DQN with legal-action masks and a guide, and a callback that logs, adjusts and stops the run.
"""

import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

import streamtrain as st
from streamtrain.algorithms import Callback

NEXT = {
    "start": ["search", "browse", "help"],
    "search": ["product", "start"],
    "browse": ["category", "start"],
    "help": ["start", "abandoned"],
    "category": ["product", "browse"],
    "product": ["cart", "search", "abandoned"],
    "cart": ["sign in", "guest", "product"],
    "sign in": ["address", "abandoned"],
    "guest": ["address", "cart"],
    "address": ["card", "invoice", "cart"],
    "card": ["ordered", "abandoned"],
    "invoice": ["ordered", "address"],
    "ordered": [],
    "abandoned": [],
}
NODES = list(NEXT)
GUIDE_PATH = ["start", "search", "product", "cart", "guest", "address", "card", "ordered"]
NODES_ON_WINS = len(NODES) - 1  # no win passes through "abandoned"


class Workflow(gymnasium.Env):
    """The observation is the current node, and the action is the next node."""

    observation_space = gymnasium.spaces.Discrete(len(NODES))
    action_space = gymnasium.spaces.Discrete(len(NODES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.node, self.steps = "start", 0
        return NODES.index(self.node), self.info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if NODES[action] not in NEXT[self.node]:
            raise ValueError(f"there is no way from {self.node} to {NODES[action]}")
        self.node, self.steps = NODES[action], self.steps + 1
        return int(action), float(self.node == "ordered"), not NEXT[self.node], self.steps == 30, self.info()

    def info(self) -> dict[str, Any]:
        return {"action_mask": np.isin(NODES, NEXT[self.node]), "is_success": self.node == "ordered"}


def guide(observation: int) -> int | None:
    """Suggest the next node of one known path. Off that path, give no advice."""
    node = NODES[observation]
    return NODES.index(GUIDE_PATH[GUIDE_PATH.index(node) + 1]) if node in GUIDE_PATH else None


class Coverage(Callback):
    """Ends the run once the agent wins unaided, and has covered every node or stops finding paths."""

    columns = ("paths", "coverage")

    def __init__(self, patience: int = 200) -> None:
        super().__init__()
        self.patience = patience
        self.paths: list[list[int]] = []  # plain values, so they are restored on resume
        self.stale = 0  # unaided episodes since the last new path
        self.is_skilled = False

    @property
    def coverage(self) -> float:
        return len({node for path in self.paths for node in path}) / NODES_ON_WINS

    def on_episode_end(self, episode: Mapping[str, np.ndarray], result: Mapping[str, Any]) -> None:
        if not result["guided_steps"]:
            path = episode["observation"].tolist()
            is_new = result["success"] and path not in self.paths
            self.paths += [path] * is_new
            self.stale = 0 if is_new else self.stale + 1
        self.log(paths=len(self.paths), coverage=self.coverage)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self.paths and batch > 4:  # before its first win there is little to learn from
            self.skip_update()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self.is_skilled and logs.get("unaided_wins", 0) >= 20 and logs["unaided_success"] >= 0.9:
            self.is_skilled = True
            self.save_milestone("skilled")
            self.learning_rate /= 2
            self.target_period *= 2
        if self.is_skilled and (self.coverage == 1 or self.stale >= self.patience):
            self.stop()


def main() -> None:
    coverage = Coverage()
    run = st.dqn(
        Workflow,
        guide,
        run_dir=sys.argv[1] if len(sys.argv) > 1 else None,
        callbacks=[coverage],
        memory="none",
        steps=20_000,
        explore_steps=2000,
        discount=0.9,
        target_period=20,
    )
    if coverage.coverage == 1:
        why = "full coverage"
    elif coverage.is_skilled and coverage.stale >= coverage.patience:
        why = "saturation"
    else:
        why = "the last step"
    print(f"stopped at {why}: {len(coverage.paths)} unaided paths, {coverage.coverage:.0%} of the nodes")
    policy, env = st.load_policy(run), Workflow()
    (observation, info), path, over = env.reset(), ["start"], False
    while not over:
        action = policy({"observation": observation, "action_mask": info["action_mask"]})["action"]
        observation, _, terminated, truncated, info = env.step(action)
        path, over = [*path, env.node], terminated or truncated
    print(" > ".join(path))


if __name__ == "__main__":
    main()
