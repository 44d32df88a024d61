"""The work of a simulator process: step a few environments, each in a seat of its own.

It keeps nothing that cannot be made again. If the process has been replaced, it says that it has lost the
episode, and is then sent all of that episode's actions, to replay from the seed.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from streamtrain.data.seeding import GlobalGenerators
from streamtrain.envs.action_source import ACTION, EXECUTED, GUIDED, ActionSource, Actor, Expert
from streamtrain.envs.factory import EnvMaker
from streamtrain.envs.mapping import OBSERVATION, DivergedError, ObservationMapper, flat, to_action
from streamtrain.envs.recording import Recording
from streamtrain.envs.success import SuccessTracker, parse_rules
from streamtrain.envs.video import VideoWriter
from streamtrain.errors import StreamtrainError, own_traceback
from streamtrain.runtime.policy import Arrays
from streamtrain.runtime.signature import Signature
from streamtrain.settings.definitions import Settings
from streamtrain.storage.atomic import write_arrays
from streamtrain.stream.worker import announce

_LONGEST = 10_000  # steps, where neither the user nor the environment's spec sets a limit
_DEFAULT_FRAME_RATE = 30


@dataclass(frozen=True)
class EpisodeConfig:
    """All that decides an episode, but for the policy."""

    seed: int
    goal: Arrays = field(default_factory=dict)
    video: Path | None = None
    file: Path | None = None
    horizon: int | None = None
    action_source: ActionSource | None = None  # to collect the episode; else the policy simply acts


class Move(NamedTuple):
    slot: int
    begin: tuple[EpisodeConfig, Signature] | None  # before taking the steps; None to go on
    steps: Sequence[Arrays]  # the policy's outputs


@dataclass
class Outcome:
    """An episode so far."""

    seed: int
    total: float = 0.0
    best_reward: float = -math.inf
    length: int = 0
    met: dict[str, bool] = field(default_factory=dict)
    info_keys: Sequence[str] = ()
    error: str | None = None  # the declared exception that ended it
    crash: str | None = None  # or how its process ended
    guided: int = 0  # steps on which the expert was obeyed
    agreed: int = 0  # and on which the policy would have done as the expert
    episode: Arrays | None = None  # of a trial with a conduct, once it has ended well


class Reply(NamedTuple):
    outcome: Outcome
    inputs: Arrays | None  # None once the episode is over


def episode_name(seed: int) -> str:
    return f"seed {seed}"


class Simulator:
    def __init__(self, maker: EnvMaker, settings: Settings, live: bool, expert: Expert | None) -> None:
        self.maker = maker
        self.settings = settings
        self.live = live
        self.expert = expert
        self._observers: dict[Signature, ObservationMapper] = {}
        self.rules = parse_rules(settings.success)
        self._envs: dict[int, tuple[Any, str | None]] = {}
        self._episodes: dict[int, _Episode] = {}

    def __call__(self, request: Sequence[Move] | Literal["spaces", "close"]) -> list[Any]:
        """For moves: a reply to each, or None if its episode is lost."""
        if request == "spaces":
            env = self._env(0, None)
            return [getattr(env, "observation_space", None), env.action_space]
        if request == "close":
            for slot in list(self._envs):
                self._close(slot)
            return []
        return [self._make(move) for move in request]

    def _make(self, move: Move) -> Reply | None:
        if move.begin:
            episode_config, signature = move.begin
            if signature not in self._observers:
                self._observers[signature] = ObservationMapper(
                    signature, self.settings.observations, self.settings.define
                )
            self._episodes[move.slot] = _Episode(self, episode_config, self._observers[signature])
        if (episode := self._episodes.get(move.slot)) is None:
            return None
        outcome = episode.outcome
        try:
            announce(episode_name(outcome.seed))
            steps: Iterable[Arrays] = move.steps
            if move.begin:
                mode = "human" if self.live else "rgb_array" if episode_config.video else None
                env = self._env(move.slot, mode)
                with episode.generators.standing_in():
                    episode.begin(env)
                steps = steps if signature.outputs else itertools.repeat({})  # no policy is waited for
            for outputs in steps:
                if episode.inputs is None:  # a replay may end sooner, if the simulator is not repeatable
                    break
                announce(episode_name(outcome.seed))  # a time limit is for one step
                with episode.generators.standing_in():
                    episode.step(outputs)
        except StreamtrainError as error:
            raise StreamtrainError(f"{self.maker.name}: {error}") from None
        except Exception as error:
            declared = {DivergedError.__name__, *self.settings.env_errors}
            if not declared & {kind.__name__ for kind in type(error).__mro__}:
                raise StreamtrainError(self._undeclared(error, outcome, move.slot in self._envs)) from None
            outcome.error, episode.inputs = f"{type(error).__name__}: {error}", None
            self._close(move.slot)
        if episode.inputs is None:
            self._episodes.pop(move.slot).finish()
        return Reply(outcome, episode.inputs)

    def _undeclared(self, error: Exception, outcome: Outcome, was_made: bool) -> str:
        if type(error).__name__ == "DependencyNotInstalled":  # Gymnasium's, which says what to install
            return f"{self.maker.name}: {error}"
        if not was_made:
            return f"cannot make {self.maker.name}:\n\n{own_traceback(error)}"
        advice = f"\n\nTo count such episodes as failures and go on, add --env-errors {type(error).__name__}"
        return (
            f"{self.maker.name} failed after {outcome.length} step(s) of the episode with seed "
            f"{outcome.seed}:\n\n{own_traceback(error)}{'' if isinstance(error, ImportError) else advice}"
        )

    def _env(self, slot: int, render_mode: str | None) -> Any:
        if slot in self._envs and render_mode not in (None, self._envs[slot][1]):
            self._close(slot)
        if slot not in self._envs:
            self._envs[slot] = self.maker(render_mode), render_mode
        return self._envs[slot][0]

    def _close(self, slot: int) -> None:
        with contextlib.suppress(Exception):  # a broken simulator may fail in this too
            self._envs.pop(slot)[0].close()


class _Episode:
    def __init__(
        self, simulator: Simulator, episode_config: EpisodeConfig, mapper: ObservationMapper
    ) -> None:
        self.outcome = Outcome(episode_config.seed)
        self.inputs: Arrays | None = None
        self.generators = GlobalGenerators(episode_config.seed)
        self._simulator = simulator
        self._settings = simulator.settings
        self._episode_config = episode_config
        self._mapper = mapper
        self._actor: Actor | None = None
        self._video_writer: VideoWriter | None = None
        self._recording: Recording | None = None

    def begin(self, env: Any) -> None:
        episode_config, spec = self._episode_config, getattr(env, "spec", None)
        self._env = env
        limit = self._settings.horizon or getattr(spec, "max_episode_steps", None) or _LONGEST
        self._horizon = min(episode_config.horizon or limit, limit)
        self._success_tracker = SuccessTracker(self._simulator.rules, getattr(spec, "reward_threshold", None))
        if hasattr(env, "unwrapped"):  # for those that pass over the seed of `reset`, as Meta-World does
            env.unwrapped.np_random = np.random.default_rng(episode_config.seed)
        observation, info = env.reset(seed=episode_config.seed)
        self._latest = observation, info
        if episode_config.action_source:
            self._actor = Actor(
                episode_config.action_source,
                self._simulator.expert,
                env,
                episode_config.seed,
                self._settings.action,
            )
        if episode_config.file or episode_config.action_source:
            self._recording = Recording(self._observed())
        if episode_config.video:
            rate = getattr(env, "metadata", {}).get("render_fps") or _DEFAULT_FRAME_RATE
            self._video_writer = VideoWriter(episode_config.video, rate / self._settings.frame_skip)
            self._video_writer.add(env.render())
        self.inputs = self._mapper(observation, info, episode_config.goal)

    def step(self, outputs: Arrays) -> None:
        outcome = self.outcome
        action, chosen = self._choose(outputs)
        observation, reward, terminated, truncated, info = self._env.step(action)
        self._latest = observation, info
        reward, terminated = float(reward), bool(terminated)
        if not math.isfinite(reward):
            raise DivergedError(f"the reward is {reward}")
        outcome.total += reward
        outcome.best_reward = max(outcome.best_reward, reward)
        outcome.length += 1
        truncated = bool(truncated) or outcome.length >= self._horizon
        facts = {"return": outcome.total, "reward": reward, "length": outcome.length}
        self._success_tracker.note(
            info, facts | {"terminated": terminated, "truncated": truncated}, terminated or truncated
        )
        if (
            self._settings.stop_on_success
            and self._success_tracker.succeeded
            and not (terminated or truncated)
        ):
            truncated = True
            self._success_tracker.note(info, facts, ended=True)
        if self._recording:
            ends = {"terminated": np.bool_(terminated), "truncated": np.bool_(truncated)}
            self._recording.add(self._observed(), {**chosen, "reward": np.float64(reward), **ends})
        if self._video_writer and (
            outcome.length % self._settings.frame_skip == 0 or terminated or truncated
        ):
            self._video_writer.add(self._env.render())
        if terminated or truncated:
            outcome.met, outcome.info_keys, self.inputs = (
                self._success_tracker.met,
                sorted(self._success_tracker.keys_seen),
                None,
            )
        else:
            self.inputs = self._mapper(observation, info, self._episode_config.goal)

    def finish(self) -> None:
        if self._video_writer:
            self._video_writer.close()
        if self._recording and not self.outcome.error:
            if self._episode_config.file:
                write_arrays(self._episode_config.file, self._recording.arrays())
            else:
                self.outcome.episode = self._recording.arrays()

    def _observed(self) -> Arrays:
        if not self._actor:
            return dict(flat(self._latest[0], OBSERVATION))
        observed = self._mapper.recorded(*self._latest)
        if broken := [
            name for name, it in observed.items() if it.dtype.kind == "f" and not np.isfinite(it).all()
        ]:
            raise DivergedError(f"field {broken[0]!r} holds NaN or an infinite value")
        return observed

    def _choose(self, outputs: Arrays) -> tuple[Any, Arrays]:
        """The action for the environment, and copies of what is to be recorded of it."""
        if not self._actor:
            action = to_action(outputs, self._env.action_space, self._settings.action)
            return action, dict(flat(action, ACTION)) if self._recording else {}
        choice = self._actor.choose(outputs, *self._latest)
        self.outcome.guided += choice.guided
        self.outcome.agreed += choice.agreed
        fields = flat({ACTION: choice.action, EXECUTED: choice.executed, GUIDED: choice.guided}, "")
        # An expert, a policy and a space may each give another kind of integer.
        return choice.executed, {
            name: it.astype(np.int64) if it.dtype.kind in "iu" else it for name, it in fields
        }
