"""The one loop in which a policy acts.

Episodes take fixed seats in one batch, and all seats step together. So neither the number of processes nor
their speed can change what the policy computes, down to its rounding.
"""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from streamtrain.envs.action_source import Expert
from streamtrain.envs.factory import EnvMaker
from streamtrain.envs.goals import read_goals
from streamtrain.envs.results import summarize
from streamtrain.envs.simulator import EpisodeConfig, Move, Outcome, Reply, Simulator, episode_name
from streamtrain.envs.success import OF_THE_WHOLE, parse_rules
from streamtrain.envs.video import require_codec
from streamtrain.errors import EpisodeError, StreamtrainError
from streamtrain.runtime.policy import Arrays, Policy, State, draw_noise, noise_generator
from streamtrain.runtime.signature import InputPort, Signature
from streamtrain.settings.definitions import Settings
from streamtrain.stream.pool import Pool, PoolRole, WorkerFunction, default_workers

_ROLE = PoolRole("simulator", "running", most_crashes=2)


@dataclass
class _EnvSlot:
    episode_config: EpisodeConfig
    signature: Signature
    rng: np.random.Generator
    reply: Reply | None = None
    steps: list[Arrays] = field(default_factory=list)


class NoPolicy(Policy):
    """For episodes of an expert or of chance alone. Its `inputs` are only recorded."""

    def __init__(self, inputs: Sequence[InputPort] = ()) -> None:
        super().__init__(Signature(tuple(inputs), ()))

    def _initial_state(self, count: int) -> State:
        return []

    def _step(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        return {}, state


class EnvRunner:
    """One kind of environment, in processes that last until it is closed.

    Args:
        check: called at every step; it stops the episodes by raising.
        live: show the episodes as they run, one at a time.
        expert: for trials whose conduct asks one.
    """

    def __init__(
        self,
        maker: EnvMaker,
        settings: Settings,
        check: Callable[[], None] = lambda: None,
        live: bool = False,
        expert: Expert | None = None,
    ) -> None:
        self.name = maker.name
        self._simulator = Simulator(maker, settings, live, expert)
        self._settings = settings
        self._rules = parse_rules(settings.success)
        if settings.stop_on_success and self._rules and self._rules[0].key in OF_THE_WHOLE:
            raise StreamtrainError(
                f"cannot --stop-on-success: a rule on {self._rules[0].key} is judged at the end"
            )
        if settings.videos:
            require_codec()
        self._slots = 1 if live else settings.parallel
        workers = min(self._slots, default_workers() if settings.workers is None else settings.workers)
        # A pool of one for each process, since an episode has to stay where its environment is.
        self._stack = contextlib.ExitStack()
        self._pools = [
            self._stack.enter_context(Pool(min(1, workers), settings.load_timeout, _ROLE))
            for _ in range(max(1, workers))
        ]
        for pool in self._pools:
            self._stack.enter_context(pool.checking(check))
        self._jobs: list[WorkerFunction] = []

    def try_out(self, policy: Policy, seed: int) -> None:
        """One step, to find out now what would go wrong later."""
        (goal,) = read_goals(self._settings, policy.signature, 1)
        self.collect(policy, [EpisodeConfig(seed, goal, horizon=1)])

    def measure(
        self,
        policy: Policy,
        seeds: Sequence[int],
        videos: Path | None,
        episodes: Path | None = None,
        advance: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        """Play an episode for each seed, with its files in the given folders, and `summarize` them."""
        stem = re.sub(r"[^\w.-]+", "_", self.name)
        goals = read_goals(self._settings, policy.signature, len(seeds))
        rollouts = [
            EpisodeConfig(
                seed,
                goal,
                videos / f"{stem}-{seed}.mp4" if videos and number < self._settings.videos else None,
                episodes / f"{stem}_{seed}.npz" if episodes else None,
            )
            for number, (seed, goal) in enumerate(zip(seeds, goals, strict=True))
        ]
        before = self._restarts
        result = summarize(self.name, self.collect(policy, rollouts, advance), self._rules)
        films = [
            str(episode_config.video)
            for episode_config in rollouts
            if episode_config.video and episode_config.video.exists()
        ]
        return result | {"restarts": self._restarts - before, "videos": films}

    def collect(
        self, policy: Policy, rollouts: Sequence[EpisodeConfig], advance: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """In the order of the trials, whose seeds differ. `advance` is called as each ends."""
        outcomes = {}
        for outcome in self._play(policy, rollouts):
            outcomes[outcome.seed] = outcome
            advance()
        return [outcomes[episode_config.seed] for episode_config in rollouts]

    def spaces(self) -> tuple[Any, Any]:
        """Of observations and of actions, once an episode has been played."""
        pool = self._pools[0]
        observations, actions = pool.result(pool.submit(self._jobs[0], "spaces"))
        return observations, actions

    def succeeded(self, outcome: Outcome) -> bool | None:
        """None if nothing says what success is."""
        return outcome.met.get(self._rules[0].name, False) if self._rules else outcome.met.get("success")

    def _play(self, policy: Policy, rollouts: Sequence[EpisodeConfig]) -> Iterator[Outcome]:
        """Each episode as it ends."""
        self._jobs = self._jobs or [pool.job(self._simulator) for pool in self._pools]
        count = min(self._slots, len(rollouts), policy._most_episodes or len(rollouts))
        blank = {port.name: np.zeros((1, *port.shape), port.dtype) for port in policy.signature.inputs}
        blank |= {port.name: np.zeros((1, *port.shape), np.float32) for port in policy.signature.noise}
        waiting, state = deque(rollouts), policy._initial_state(count)
        slots: dict[int, _EnvSlot] = {}
        while waiting or slots:
            for number in range(count):
                if number not in slots and waiting:
                    slots[number] = _EnvSlot(
                        episode_config := waiting.popleft(),
                        policy.signature,
                        noise_generator(episode_config.seed),
                    )
            self._advance(slots)
            rows = [blank] * count
            for number, slot in list(slots.items()):
                assert slot.reply is not None
                if slot.reply.inputs is None:
                    del slots[number]
                    yield slot.reply.outcome
                else:
                    rows[number] = slot.reply.inputs | draw_noise(policy.signature, slot.rng)
            if slots:
                beginning = [number in slots and not slots[number].steps for number in range(count)]
                state = _afresh(policy, state, beginning)
                outputs, state = policy._step(
                    {name: np.concatenate([row[name] for row in rows]) for name in blank}, state
                )
                for number, slot in slots.items():
                    slot.steps.append({name: values[number].copy() for name, values in outputs.items()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        with self._stack, contextlib.suppress(Exception):
            for pool, job in zip(self._pools, self._jobs, strict=False):
                if kind is None or not pool.workers:  # else a process may be stuck, and is about to be killed
                    pool.submit(job, "close").result(timeout=5)

    @property
    def _restarts(self) -> int:
        return sum(pool.replacements for pool in self._pools)

    def _advance(self, slots: dict[int, _EnvSlot]) -> None:
        """Begin each new episode, and take the latest step of each other."""
        moves = [
            Move(number, None if slot.reply else (slot.episode_config, slot.signature), slot.steps[-1:])
            for number, slot in slots.items()
        ]
        shares = [
            [move for move in moves if move.slot % len(self._pools) == place]
            for place in range(len(self._pools))
        ]
        sent = [
            (pool, job, share, pool.submit(job, share))
            for pool, job, share in zip(self._pools, self._jobs, shares, strict=True)
            if share
        ]
        for pool, job, share, future in sent:
            blamed: EpisodeError | None = None
            try:
                replies = pool.result(future)
            except EpisodeError as error:
                replies, blamed = [None] * len(share), error
            for move, reply in zip(share, replies, strict=True):
                slot = slots[move.slot]
                if blamed and blamed.key == episode_name(slot.episode_config.seed):
                    reply = _crashed(slot, blamed)
                slot.reply = reply or _replayed(pool, job, move.slot, slot)


def _replayed(pool: Pool, job: WorkerFunction, number: int, slot: _EnvSlot) -> Reply:
    """Alone, so that an episode which kills its process costs the others nothing."""
    try:
        return pool.result(
            pool.submit(job, [Move(number, (slot.episode_config, slot.signature), slot.steps)])
        )[0]
    except EpisodeError as error:
        return _crashed(slot, error)


def _crashed(slot: _EnvSlot, error: EpisodeError) -> Reply:
    so_far = slot.reply.outcome if slot.reply else Outcome(slot.episode_config.seed)
    return Reply(replace(so_far, crash=error.reason), None)


def _afresh(policy: Policy, state: State, beginning: Sequence[bool]) -> State:
    if not any(beginning):
        return state
    return [
        np.where(np.reshape(beginning, [-1, *[1] * (len(part.shape) - 1)]), first, part)
        for first, part in zip(policy._initial_state(len(beginning)), state, strict=True)
    ]
