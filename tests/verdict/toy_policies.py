"""Policies made of NumPy functions, and demos to judge them on."""

from dataclasses import replace

import numpy as np

import streamtrain as st
from streamtrain.data.examples import ExampleReader, label_key
from streamtrain.data.fields import Output
from streamtrain.runtime.policy import Policy
from streamtrain.runtime.signature import InputPort, OutputPort, Signature
from streamtrain.settings.definitions import Settings
from streamtrain.stream.pool import Pool
from streamtrain.verdict.demos import Recordings
from streamtrain.verdict.judge import judge
from streamtrain.verdict.reference import Candidate
from tests.episodes import InMemory

GAIN = 0.03
VALIDATION = 6


class Scripted(Policy):
    """Calls `plan(now, before)` with `[B, ...]` observations, and executes its chunks as a twin does."""

    def __init__(self, signature, plan, most_episodes=None):
        self.plan, self.most_episodes, self.batches = plan, most_episodes, []
        super().__init__(signature)

    @property
    def _most_episodes(self):
        return self.most_episodes

    def _initial_state(self, count):
        return [0, None, None]

    def _step(self, observations, state):
        step, before, planned = state
        first = self.signature.outputs[0]
        self.batches.append(observations)
        if step % first.execute == 0:
            planned = self.plan(observations, before or observations)
            planned = planned if isinstance(planned, dict) else {first.name: planned}
        outputs = {name: it[:, step % first.execute] if first.chunk else it for name, it in planned.items()}
        return outputs, [step + 1, observations, planned]


def reaching(count=30, length=40, joints=2, seed=0):
    """An arm that closes a share of its distance to a goal at each step. The action is its next position."""
    rng = np.random.default_rng(seed)
    episodes = []
    for _ in range(count):
        start, goal = rng.normal(size=(2, joints))
        path = goal + (start - goal) * (1 - GAIN) ** np.arange(length + 1)[:, None]
        fields = {"position": path[:-1], "target": np.tile(goal, (length, 1)), "action": path[1:]}
        episodes.append({name: rows.astype(np.float32) for name, rows in fields.items()})
    return episodes


def expert(now, before):
    return now["position"] + GAIN * (now["target"] - now["position"])


def judged(episodes, plan, outputs=("action",), inputs=None, **options):
    """Judge `plan` on the first episodes, with the others as its training episodes.

    Returns the verdict and the policy. Options that are not taken here are fields of the output ports.
    """
    loader = InMemory(episodes) if isinstance(episodes, list) else episodes
    spec, keys = st.Dataset(loader).spec, loader.list_episodes()
    parsed = [Output.parse(text, spec) for text in outputs]
    no_loss, goals = options.pop("no_loss", None), options.pop("goals", ())
    inputs = inputs or [name for name in spec if name not in {no_loss, *(it.field for it in parsed)}]
    reader = ExampleReader(loader, spec, inputs, parsed, no_loss, goals)
    validation, split = options.pop("validation", VALIDATION), options.pop("split", "val")
    has_training, most = options.pop("has_training", True), options.pop("most_episodes", None)
    settings, remembers = Settings(**options.pop("settings", {})), options.pop("remembers", False)
    ports = [
        OutputPort(it.name, reader.spec[label_key(it.name)].shape, "float32", it.head, 0) for it in parsed
    ]
    signature = Signature(
        tuple(
            InputPort(name, reader.spec[name].shape, reader.spec[name].dtype.name) for name in reader.inputs
        ),
        tuple(replace(port, **options) for port in ports),
    )
    policy = Scripted(signature, plan, most)
    with Pool(0) as pool:
        shown, training = (
            Recordings(pool, reader, {key: len(loader.load(key)[inputs[0]]) for key in part})
            for part in (keys[:validation], keys[validation:])
        )
        candidate = Candidate(policy, remembers, settings, update=5000)
        return judge(candidate, shown, training if has_training else None, split).verdict, policy
