"""The networks whose updates are compared with torch's, and their timing inside a real `fit`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import streamtrain as st
from streamtrain.storage.tables import read_csv

OBSERVED, ACTED, CHUNK, FRAME_SIDE = 40, 7, 16, 96
_EPISODE_STEPS = 100


@dataclass(frozen=True)
class Case:
    rows: int
    steps: int
    episodes: int  # as in a small real dataset: for a tiny one, `fit` compiles nothing
    updates: int  # that are timed at the least
    settings: dict[str, Any]


_STATE = {"inputs": ["observation"], "outputs": ["action", "grip"]}
_SINGLE_STEPS = {"memory": "none", "window": 1}
CASES = {
    "flow": Case(256, 1, 208, 100, {**_STATE, **_SINGLE_STEPS, "outputs": ["action:flow"], "chunk": CHUNK}),
    "lstm": Case(16, _EPISODE_STEPS, 208, 50, {**_STATE, "memory": "lstm"}),
    "gru": Case(16, _EPISODE_STEPS, 208, 50, {**_STATE, "memory": "gru"}),
    "camera": Case(128, 1, 32, 8, {**_SINGLE_STEPS, "inputs": ["image"], "outputs": ["action"]}),
}


def write_episodes(name: str, folder: Path) -> Path:
    rng, writer = np.random.default_rng(0), st.EpisodeWriter(folder)
    for _ in range(CASES[name].episodes):
        sizes = {"observation": OBSERVED, "action": ACTED}
        episode = {
            name: rng.standard_normal((_EPISODE_STEPS, size), np.float32) for name, size in sizes.items()
        }
        episode["grip"] = rng.random(_EPISODE_STEPS) > 0.5
        if name == "camera":
            episode["image"] = rng.integers(
                256, size=(_EPISODE_STEPS, FRAME_SIDE, FRAME_SIDE, 3), dtype=np.uint8
            )
        writer.write(episode)
    return folder


def time_update(name: str, seconds: float) -> dict[str, float]:
    """The wall time per update of `fit`, with its loading, logging and checkpoints, after a first epoch.

    It is read from usage.csv, since a callback would make `fit` fetch the loss after every update.
    """
    case = CASES[name]
    count = max(2, round(case.updates * seconds))
    with tempfile.TemporaryDirectory() as folder:
        episodes, run = write_episodes(name, Path(folder, "episodes")), Path(folder, "run")
        fixed = {"epochs": 4, "epoch_updates": count, "val_fraction": 0, "twin": False, "quiet": True}
        trainer = st.Trainer(episodes, run_dir=run, batch_size=case.rows, **case.settings, **fixed)
        trainer.fit()
        ends = {int(row["update"]): float(row["seconds"]) for row in read_csv(run / "usage.csv")}
    each = np.diff([ends[epoch * count] for epoch in range(1, 5)]) / count
    weights = trainer.model.trainable_weights
    return {"seconds": float(np.median(each)), "parameters": float(sum(it.numpy().size for it in weights))}
