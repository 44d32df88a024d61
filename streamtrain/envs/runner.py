"""The rollout loop: the policy runs in this process, and the environments in simulator processes.

Each episode has a fixed slot, which is its row in the policy's batch, and all slots step together. So neither
the number of processes nor their speed can change what the policy computes, even in its rounding.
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
from streamtrain.envs.factory import EnvFactory
from streamtrain.envs.goals import read_goals
from streamtrain.envs.latency import DelayedEpisode, Latency
from streamtrain.envs.results import summarize
from streamtrain.envs.simulator import EpisodeConfig, Outcome, Reply, Simulator, StepRequest, episode_name
from streamtrain.envs.success import WHOLE_EPISODE_KEYS, parse_rules
from streamtrain.envs.video import combine_videos, require_codec
from streamtrain.errors import EpisodeError, StreamtrainError
from streamtrain.runtime.policy import Answer, Policy, State, answer_in, draw_noise, noise_generator
from streamtrain.runtime.signature import Arrays, InputPort, Signature
from streamtrain.settings.definitions import Settings
from streamtrain.stream.pool import Pool, PoolRole, WorkerFunction, default_workers

_ROLE = PoolRole("simulator", "running", max_crashes=2)


@dataclass
class _EnvSlot:
    config: EpisodeConfig
    signature: Signature
    rng: np.random.Generator
    delayed: DelayedEpisode | None
    reply: Reply | None = None
    limited: int = 0
    steps: list[Arrays] = field(default_factory=list)


class NoPolicy(Policy):
    """Stands in for the policy when only an expert or random actions act. Its `inputs` are only recorded."""

    def __init__(self, inputs: Sequence[InputPort] = ()) -> None:
        super().__init__(Signature(tuple(inputs), ()))

    def _initial_state(self, count: int) -> State:
        return []

    def _step(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        return {}, state


class EnvRunner:
    """Runs episodes of one environment, in processes that last until the runner is closed.

    Args:
        check: called at every step; it stops the episodes by raising.
        live: show the episodes as they run, one at a time.
        expert: used by episodes whose `ActionSource` asks for one.
        latency: how late each plan is. Default: the policy is called at each step, and takes no time.
    """

    def __init__(
        self,
        factory: EnvFactory,
        settings: Settings,
        check: Callable[[], None] = lambda: None,
        live: bool = False,
        expert: Expert | None = None,
        latency: Latency | None = None,
    ) -> None:
        self.name = factory.name
        self._simulator = Simulator(factory, settings, live, expert)
        self._settings = settings
        self._latency = latency
        self._rules = parse_rules(settings.success)
        if settings.stop_on_success and self._rules and self._rules[0].key in WHOLE_EPISODE_KEYS:
            raise StreamtrainError(
                f"cannot --stop-on-success: a rule on {self._rules[0].key} is judged at the end"
            )
        if settings.combine_videos and not settings.videos:
            raise StreamtrainError("--combine-videos needs --videos N")
        if settings.videos:
            require_codec()
        self._slot_count = 1 if live else settings.parallel
        workers = min(self._slot_count, default_workers() if settings.workers is None else settings.workers)
        # One pool per process, since an episode must stay in the process that holds its environment.
        self._stack = contextlib.ExitStack()
        self._pools = [
            self._stack.enter_context(Pool(min(1, workers), settings.load_timeout, _ROLE))
            for _ in range(max(1, workers))
        ]
        for pool in self._pools:
            self._stack.enter_context(pool.checking(check))
        self._functions: list[WorkerFunction] = []

    def check_one_step(self, policy: Policy, seed: int) -> None:
        """Run a single step, so that a mismatch with the environment is reported early."""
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
        """Run one episode per seed and `summarize` them. Videos and episodes go to the given folders."""
        stem = re.sub(r"[^\w.-]+", "_", self.name)
        goals = read_goals(self._settings, policy.signature, len(seeds))
        configs = [
            EpisodeConfig(
                seed,
                goal,
                videos / f"{stem}-{seed}.mp4" if videos and number < self._settings.videos else None,
                episodes / f"{stem}_{seed}.npz" if episodes else None,
            )
            for number, (seed, goal) in enumerate(zip(seeds, goals, strict=True))
        ]
        before = self._restarts
        result = summarize(self.name, self.collect(policy, configs, advance), self._rules)
        written = [config.video for config in configs if config.video and config.video.exists()]
        if videos and written and self._settings.combine_videos:
            written = [combine_videos(written, videos / f"{stem}.mp4")]
        return result | {"restarts": self._restarts - before, "videos": list(map(str, written))}

    def collect(
        self, policy: Policy, configs: Sequence[EpisodeConfig], advance: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """Run episodes with distinct seeds, and return their outcomes in order. `advance` counts each."""
        outcomes = {}
        for outcome in self._run_episodes(policy, configs):
            outcomes[outcome.seed] = outcome
            advance()
        return [outcomes[config.seed] for config in configs]

    def spaces(self) -> tuple[Any, Any]:
        """The observation space and the action space. Call it after an episode has run."""
        pool = self._pools[0]
        observations, actions = pool.result(pool.submit(self._functions[0], "spaces"))
        return observations, actions

    def succeeded(self, outcome: Outcome) -> bool | None:
        """Whether an episode succeeded, or None if neither a rule nor the environment defines success."""
        return outcome.met.get(self._rules[0].name, False) if self._rules else outcome.met.get("success")

    def _run_episodes(self, policy: Policy, configs: Sequence[EpisodeConfig]) -> Iterator[Outcome]:
        """Yield the outcome of each episode as it ends."""
        self._functions = self._functions or [pool.register(self._simulator) for pool in self._pools]
        count = min(self._slot_count, len(configs), policy._most_episodes or len(configs))
        blank = {port.name: np.zeros((1, *port.shape), port.dtype) for port in policy.signature.inputs}
        blank |= {port.name: np.zeros((1, *port.shape), np.float32) for port in policy.signature.noise}
        waiting, state = deque(configs), policy._initial_state(count)
        slots: dict[int, _EnvSlot] = {}
        while waiting or slots:
            for number in range(count):
                if number not in slots and waiting:
                    config = waiting.popleft()
                    delayed = DelayedEpisode(policy.signature, self._latency) if self._latency else None
                    slots[number] = _EnvSlot(config, policy.signature, noise_generator(config.seed), delayed)
            self._step_envs(slots)
            rows = [blank] * count
            for number, slot in list(slots.items()):
                assert slot.reply is not None
                if slot.reply.inputs is None:
                    del slots[number]
                    yield replace(
                        slot.reply.outcome,
                        limited=slot.limited,
                        held=slot.delayed.held if slot.delayed else 0,
                    )
                else:
                    inputs = policy._with_encoded_text(slot.reply.inputs)
                    rows[number] = inputs | draw_noise(policy.signature, slot.rng)
            if slots:
                beginning = [number in slots and not slots[number].steps for number in range(count)]
                state = (
                    _with_rows(state, policy._initial_state(count), beginning) if any(beginning) else state
                )
                inputs = {name: np.concatenate([row[name] for row in rows]) for name in blank}
                if self._latency:
                    episodes = {number: slot.delayed for number, slot in slots.items() if slot.delayed}
                    answers, state = _step_delayed(policy, inputs, state, episodes)
                else:
                    step = policy._step if policy._is_due(state) else policy._step_between
                    results, state = step(inputs, state)
                    answers = {number: answer_in(results, number) for number in slots}
                for number, (outputs, limited) in answers.items():
                    slots[number].steps.append({name: values.copy() for name, values in outputs.items()})
                    slots[number].limited += bool(limited)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        with self._stack, contextlib.suppress(Exception):
            for pool, function in zip(self._pools, self._functions, strict=False):
                if kind is None or not pool.workers:  # after an error, a process may be stuck
                    pool.submit(function, "close").result(timeout=5)

    @property
    def _restarts(self) -> int:
        return sum(pool.replacements for pool in self._pools)

    def _step_envs(self, slots: dict[int, _EnvSlot]) -> None:
        """Reset the environment of each new episode, and apply the latest outputs in the others."""
        requests = [
            StepRequest(number, None if slot.reply else (slot.config, slot.signature), slot.steps[-1:])
            for number, slot in slots.items()
        ]
        sent = []
        for index, (pool, function) in enumerate(zip(self._pools, self._functions, strict=True)):
            if group := [request for request in requests if request.slot % len(self._pools) == index]:
                sent.append((pool, function, group, pool.submit(function, group)))
        for pool, function, group, future in sent:
            crash: EpisodeError | None = None
            try:
                replies = pool.result(future)
            except EpisodeError as error:
                replies, crash = [None] * len(group), error
            for request, reply in zip(group, replies, strict=True):
                slot = slots[request.slot]
                if crash and crash.key == episode_name(slot.config.seed):
                    reply = _crash_reply(slot, crash)
                slot.reply = reply or _replay(pool, function, request.slot, slot)


def _replay(pool: Pool, function: WorkerFunction, number: int, slot: _EnvSlot) -> Reply:
    """Replay a lost episode from its seed. It runs alone, so that another crash affects no other episode."""
    request = StepRequest(number, (slot.config, slot.signature), slot.steps)
    try:
        return pool.result(pool.submit(function, [request]))[0]
    except EpisodeError as error:
        return _crash_reply(slot, error)


def _crash_reply(slot: _EnvSlot, error: EpisodeError) -> Reply:
    so_far = slot.reply.outcome if slot.reply else Outcome(slot.config.seed)
    return Reply(replace(so_far, crash=error.reason), None)


def _step_delayed(
    policy: Policy, inputs: Arrays, state: State, episodes: dict[int, DelayedEpisode]
) -> tuple[dict[int, Answer], State]:
    """The command of each row's episode, from plans that arrive late, and the next state."""
    for episode in episodes.values():
        episode.begin_step()
    has_chunks, waiting = (
        policy.signature.horizon > 1,
        [row for row, it in episodes.items() if not it.observes],
    )
    if len(waiting) == len(episodes):  # a twin with its own state must not be stepped either
        return {row: episode.command(None) for row, episode in episodes.items()}, state
    plans = not has_chunks or any(episode.wants_plan for episode in episodes.values())
    results, following = (policy._step if plans else policy._step_between)(inputs, state)
    answers = {}
    for row, episode in episodes.items():
        plan = None
        if episode.wants_plan and has_chunks:
            plan = policy._plan_in(results, row, inputs, episode.is_first)
        elif episode.wants_plan:
            plan = answer_in(results, row).as_plan()
        answers[row] = episode.command(plan)
    count = len(next(iter(inputs.values())))
    return answers, _with_rows(
        following, state, np.isin(range(count), waiting).tolist()
    ) if waiting else following


def _with_rows(state: State, other: State, chosen: Sequence[bool]) -> State:
    """The state, with the chosen rows taken from another."""
    return [
        np.where(np.reshape(chosen, [-1, *[1] * (len(part.shape) - 1)]), new, part)
        for new, part in zip(other, state, strict=True)
    ]
