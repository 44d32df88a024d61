"""Steps a policy through recorded observations, as a robot would, and collects its commands.

The episodes, and their variants with a changed input, share one batch. The variants of an episode get the
same noise, so their commands differ only because of that change.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from streamtrain.runtime.policy import Policy, draw_noise
from streamtrain.runtime.signature import Arrays
from streamtrain.verdict.demos import Recordings, Span, judged

_BATCH_BYTES = 8 << 20  # of one step's inputs; a network needs many times as much for images
_BLOCK_BYTES = 32 << 20  # of the inputs that are read ahead
_SHORTEST_BLOCK = 32  # steps; with fewer, a batch holds one episode, which the loaders can keep open


@dataclass(frozen=True)
class Variant:
    """A replay of the first `episodes` episodes.

    Attributes:
        shuffled: an input to take from another episode, half its length later. For text, from another task.
        offsets: for some inputs, `[episodes, ...]` values to add throughout each episode.
    """

    episodes: int
    shuffled: str | None = None
    offsets: Mapping[str, np.ndarray] | None = None


class _Row(NamedTuple):
    """One row of the batch."""

    episode: int
    variant: int


def replay(
    policy: Policy, recordings: Recordings, lengths: Mapping[str, int], variants: Sequence[Variant]
) -> list[Arrays]:
    """For each variant, each output's `[N, columns]` commands, with the episodes laid end to end."""
    steps = list(lengths.values())
    rows = sorted(_Row(episode, at) for at, it in enumerate(variants) for episode in range(it.episodes))
    reader = recordings.reader
    row_bytes = sum(reader.spec[name].step_bytes for name in reader.inputs)
    size = policy._most_episodes or max(1, _BATCH_BYTES // row_bytes)
    played: list[list[Arrays]] = [[] for _ in variants]
    for batch in _batches(rows, size, _BLOCK_BYTES // (_SHORTEST_BLOCK * row_bytes)):
        block = max(1, _BLOCK_BYTES // (row_bytes * len(batch)))
        observations = _observations(recordings, lengths, variants, batch, block)
        commands = _play(policy, observations, [row.episode for row in batch], len(steps))
        for place, row in enumerate(batch):
            played[row.variant].append(
                {name: it[: steps[row.episode], place] for name, it in commands.items()}
            )
    return [
        {name: np.concatenate([part[name] for part in parts], dtype=np.float64) for name in parts[0]}
        for parts in played
    ]


def _batches(rows: Sequence[_Row], size: int, size_if_mixed: int) -> Iterator[list[_Row]]:
    """Group rows into batches of at most `size`, or `size_if_mixed` if they are of several episodes."""
    batch: list[_Row] = []
    for row in rows:
        if batch and len(batch) >= (size if row.episode == batch[0].episode else min(size, size_if_mixed)):
            yield batch
            batch = []
        batch.append(row)
    yield batch


def _play(policy: Policy, observations: Iterator[Arrays], episodes: list[int], count: int) -> Arrays:
    """Each output's `[T, rows, columns]` commands. `episodes` says which of `count` each row replays."""
    rng, state = np.random.default_rng(0), policy._initial_state(len(episodes))
    commands: dict[str, list[np.ndarray]] = {port.name: [] for port in policy.signature.outputs}
    for given in observations:
        given = {
            port.name: given[port.name].astype(port.dtype, copy=False) for port in policy.signature.inputs
        }
        given |= {name: rows[episodes] for name, rows in draw_noise(policy.signature, rng, count).items()}
        outputs, state = policy._step(given, state)
        for name, steps in commands.items():
            steps.append(judged(outputs[name]))
    return {name: np.stack(steps) for name, steps in commands.items()}


def _observations(
    recordings: Recordings,
    lengths: Mapping[str, int],
    variants: Sequence[Variant],
    batch: Sequence[_Row],
    block: int,
) -> Iterator[Arrays]:
    """Yield each step's `[rows, ...]` inputs, reading `block` steps at a time."""
    keys, inputs = list(lengths), tuple(recordings.reader.inputs)
    longest = max(lengths[keys[row.episode]] for row in batch)

    @cache
    def source(row: _Row, name: str) -> tuple[str, int]:
        """The episode that an input comes from, and the step at which it starts there."""
        if variants[row.variant].shuffled != name:
            return keys[row.episode], 0
        others = [keys[(row.episode + len(keys) // 2 + step) % len(keys)] for step in range(len(keys))]
        if name in recordings.reader.texts:  # the same instruction would change nothing
            own = recordings.tasks.get(keys[row.episode])
            others = [key for key in others if recordings.tasks.get(key) != own] or others
        other = others[0]
        return other, lengths[other] // 2

    needed: dict[tuple[str, int], dict[str, None]] = {}
    for row in batch:
        for name in inputs:
            needed.setdefault(source(row, name), {})[name] = None
    for start in range(0, longest, block):
        count = min(block, longest - start)
        spans = [
            Span(key, at + start, count, lengths[key], tuple(names)) for (key, at), names in needed.items()
        ]
        read = dict(zip(needed, recordings.read(spans), strict=True))
        steps = {name: np.stack([read[source(row, name)][name] for row in batch], axis=1) for name in inputs}
        del read
        for place, row in enumerate(batch):
            for name, offsets in (variants[row.variant].offsets or {}).items():
                steps[name][:, place] += offsets[row.episode]
        for step in range(count):
            recordings.pool.check()
            yield {name: rows[step] for name, rows in steps.items()}
