"""Load episodes in your own format: here, one file per episode with one JSON object per line.

Run it as a script, which first writes a few such files:

    python examples/own_loader.py

or use the class from the command line:

    streamtrain fit --loader examples/own_loader.py:JsonLines --episodes-dir FOLDER
"""

import json
import tempfile
from collections.abc import MutableMapping
from pathlib import Path

import numpy as np

import streamtrain as st


class JsonLines(st.EpisodeLoader):
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def list_episodes(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*.jsonl"))

    def load(self, key: str) -> dict:
        steps = [json.loads(line) for line in (self.folder / key).read_text().splitlines()]
        return {name: np.array([step[name] for step in steps], np.float32) for name in steps[0]}

    def format(self, episode: MutableMapping) -> dict:
        return {"observation": episode["goal"] - episode["hand"], "action": episode["command"]}

    def augment(self, episode: MutableMapping, rng: np.random.Generator) -> MutableMapping:
        episode["observation"] += rng.normal(0, 0.005, episode["observation"].shape)
        return episode


def record(folder: Path, count: int = 40) -> None:
    """Write episodes of a hand that moves a fifth of the way to its goal at each step."""
    rng = np.random.default_rng(0)
    for number in range(count):
        hand, goal = rng.uniform(-1, 1, (2, 2))
        with (folder / f"reach_{number:03}.jsonl").open("w") as file:
            for _ in range(rng.integers(10, 20)):
                command = 0.2 * (goal - hand)
                step = {"hand": hand.tolist(), "goal": goal.tolist(), "command": command.tolist()}
                print(json.dumps(step), file=file)
                hand = hand + command


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
        dataset = st.Dataset(JsonLines(folder))
        with st.EpisodeStream(dataset, batch_size=4) as stream:
            print(next(stream))
        run = st.Trainer(dataset, memory="none", epochs=30, batch_size=4).fit()

    policy = st.load_policy(run)
    policy.reset()
    print("for a goal 1 to the right:", policy({"observation": [1.0, 0.0]})["action"].round(2))
