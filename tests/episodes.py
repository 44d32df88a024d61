"""Small loaders and helpers that many tests share."""

import subprocess
import sys
import textwrap

import numpy as np

import streamtrain as st


class Counting(st.EpisodeLoader):
    """Episode i holds 1000 * i + t at step t, so every value says where it came from."""

    def __init__(self, lengths):
        self.lengths = list(lengths)

    def list_episodes(self):
        return [f"e{index}" for index in range(len(self.lengths))]

    def load(self, key):
        index = int(key[1:])
        values = 1000 * index + np.arange(self.lengths[index], dtype=np.float32)
        return {"observation": np.stack([values, -values], axis=1), "action": values[:, None] + 0.5}


class InMemory(st.EpisodeLoader):
    def __init__(self, episodes):
        self.episodes = {f"e{index}": episode for index, episode in enumerate(episodes)}

    def list_episodes(self):
        return list(self.episodes)

    def load(self, key):
        return self.episodes[key]


def random_episodes(lengths, seed=0):
    """Episodes of random observations, in which the action is a linear function of the observation."""
    rng = np.random.default_rng(seed)
    observations = [rng.normal(size=(length, 3)).astype(np.float32) for length in lengths]
    return [{"observation": rows, "action": rows[:, :2] * 2 + 1} for rows in observations]


def write_npz(folder, episodes):
    folder.mkdir(parents=True, exist_ok=True)
    for index, episode in enumerate(episodes):
        np.savez(folder / f"episode_{index}.npz", **episode)
    return folder


def fit_briefly(episodes, model=None, *, run_dir, **settings):
    """Train a small network in this process, for one epoch by default, and return the Trainer."""
    length = {} if "updates" in settings else {"epochs": 1}
    defaults = {"workers": 0, "units": 8, "dense": 8, **length}
    dataset = InMemory(episodes) if isinstance(episodes, list) else episodes
    trainer = st.Trainer(dataset, model, run_dir=run_dir, **defaults | settings)
    trainer.fit()
    return trainer


def collect(dataset, **options):
    """Every batch of a stream, as plain comparable values."""
    with st.EpisodeStream(dataset, **options) as stream:
        return [
            (batch.episode_keys, batch.mask.tolist(), {name: array.tolist() for name, array in batch.items()})
            for batch in stream
        ]


def run_script(folder, source, **options):
    (folder / "script.py").write_text(textwrap.dedent(source))
    return subprocess.run(
        [sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, **options
    )


def run_command(*arguments, **options):
    command = [sys.executable, "-m", "streamtrain", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


_WITHOUT_TENSORFLOW = """
import sys
from streamtrain.cli.main import main
try:
    sys.exit(main({arguments!r}))
finally:
    assert "tensorflow" not in sys.modules and "keras" not in sys.modules
"""


def run_without_tensorflow(folder, arguments):
    """Run a command in a new process, which ends in a traceback if it has imported TensorFlow or Keras."""
    return run_script(folder, _WITHOUT_TENSORFLOW.format(arguments=arguments))


def play(policy, episode, output="action", reset=True):
    """The policy's output at each step of a recorded episode."""
    if reset:
        policy.reset()
    steps = len(next(iter(episode.values())))
    return np.stack([policy({name: rows[t] for name, rows in episode.items()})[output] for t in range(steps)])


def defaults_of(dataset):
    return dataset.loader.default_fields(dataset.spec)


def problems_of(dataset, kind):
    """The dataset's problems of one kind, as `inspect --json` gives them."""
    return [problem for problem in dataset.statistics()["problems"] if problem["kind"] == kind]
