"""The function that simulator processes run: it steps a few environments, one per slot.

All of its state can be rebuilt. A process that replaces a crashed one replies that it does not know the
episode. The runner then sends all of that episode's actions, to be replayed from the seed.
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
from streamtrain.data.text_columns import is_instruction
from streamtrain.envs.action_source import ACTION, EXECUTED, GUIDED, ActionChooser, ActionSource, Expert
from streamtrain.envs.factory import EnvFactory
from streamtrain.envs.mapping import (
    DivergedError,
    ObservationMapper,
    flat_arrays,
    non_finite,
    observation_fields,
    to_action,
)
from streamtrain.envs.recording import Recording
from streamtrain.envs.success import SuccessTracker, parse_rules
from streamtrain.envs.video import VideoWriter
from streamtrain.errors import StreamtrainError, own_traceback
from streamtrain.runtime.signature import Arrays, Signature
from streamtrain.settings.definitions import Settings
from streamtrain.storage.atomic import write_arrays
from streamtrain.stream.worker import announce

_DEFAULT_HORIZON = 10_000  # steps, where neither the user nor the environment's spec sets a limit
_DEFAULT_FRAME_RATE = 30


@dataclass(frozen=True)
class EpisodeConfig:
    """Everything that determines an episode, apart from the policy."""

    seed: int
    goal: Arrays = field(default_factory=dict)
    video: Path | None = None
    file: Path | None = None
    horizon: int | None = None
    action_source: ActionSource | None = None  # set to collect the episode; None just runs the policy


class StepRequest(NamedTuple):
    slot: int
    begin: tuple[EpisodeConfig, Signature] | None  # start this episode first; None continues the current one
    steps: Sequence[Arrays]  # the policy's outputs


@dataclass
class Outcome:
    """The results of an episode so far."""

    seed: int
    total: float = 0.0  # the return
    best_reward: float = -math.inf
    length: int = 0
    met: dict[str, bool] = field(default_factory=dict)  # by success rule
    info_keys: Sequence[str] = ()
    error: str | None = None  # the exception that ended it: divergence, or one listed in --env-errors
    crash: str | None = None  # how its process died, if it did
    guided: int = 0  # steps on which the expert's action was used
    advised: int = 0  # steps for which the expert gave an action
    agreed: int = 0  # steps on which the policy chose the same action as the expert
    task: str | None = None  # its first instruction
    limited: int = 0  # steps on which a limit changed the command
    held: int = 0  # steps that had no action, since a plan was late
    episode: Arrays | None = None  # its recording, if it had an `action_source` and ended without error


class Reply(NamedTuple):
    outcome: Outcome
    inputs: Arrays | None  # None once the episode is over


def episode_name(seed: int) -> str:
    return f"seed {seed}"


class Simulator:
    def __init__(self, factory: EnvFactory, settings: Settings, live: bool, expert: Expert | None) -> None:
        self.factory = factory
        self.settings = settings
        self.live = live
        self.expert = expert
        self._mappers: dict[Signature, ObservationMapper] = {}
        self.rules = parse_rules(settings.success)
        self._envs: dict[int, tuple[Any, str | None]] = {}
        self._episodes: dict[int, _Episode] = {}

    def __call__(self, message: Sequence[StepRequest] | Literal["spaces", "close"]) -> list[Any]:
        """Handle a message. Each step request gets a `Reply`, or None if its episode is unknown here."""
        if message == "spaces":
            env = self._env(0, None)
            return [getattr(env, "observation_space", None), env.action_space]
        if message == "close":
            for slot in list(self._envs):
                self._close(slot)
            return []
        return [self._handle(request) for request in message]

    def _handle(self, request: StepRequest) -> Reply | None:
        if request.begin:
            config, signature = request.begin
            if signature not in self._mappers:
                self._mappers[signature] = ObservationMapper(
                    signature, self.settings.observations, self.settings.define, self.settings.instruction
                )
            self._episodes[request.slot] = _Episode(self, config, self._mappers[signature])
        if (episode := self._episodes.get(request.slot)) is None:
            return None
        outcome = episode.outcome
        try:
            announce(episode_name(outcome.seed))
            steps: Iterable[Arrays] = request.steps
            if request.begin:
                mode = "human" if self.live else "rgb_array" if config.video else None
                env = self._env(request.slot, mode)
                with episode.generators.installed():
                    episode.begin(env)
                steps = steps if signature.outputs else itertools.repeat({})  # no policy: run to the end
            with episode.generators.installed():
                for outputs in steps:
                    if (
                        episode.inputs is None
                    ):  # a replay may end sooner, if the simulator is not deterministic
                        break
                    announce(
                        episode_name(outcome.seed)
                    )  # restarts --load-timeout, which applies to each step
                    episode.step(outputs)
        except StreamtrainError as error:
            raise StreamtrainError(f"{self.factory.name}: {error}") from None
        except Exception as error:
            declared = {DivergedError.__name__, *self.settings.env_errors}
            if not declared & {kind.__name__ for kind in type(error).__mro__}:
                raise StreamtrainError(self._error_message(error, outcome, request.slot)) from None
            outcome.error, episode.inputs = f"{type(error).__name__}: {error}", None
            self._close(request.slot)
        if episode.inputs is None:
            self._episodes.pop(request.slot).finish()
        return Reply(outcome, episode.inputs)

    def _error_message(self, error: Exception, outcome: Outcome, slot: int) -> str:
        if type(error).__name__ == "DependencyNotInstalled":  # Gymnasium's, which says what to install
            return f"{self.factory.name}: {error}"
        if slot not in self._envs:
            return f"cannot make {self.factory.name}:\n\n{own_traceback(error)}"
        advice = f"\n\nTo count such episodes as failures, add --env-errors {type(error).__name__}"
        return (
            f"{self.factory.name} failed after {outcome.length} step(s) of the episode with seed "
            f"{outcome.seed}:\n\n{own_traceback(error)}{'' if isinstance(error, ImportError) else advice}"
        )

    def _env(self, slot: int, render_mode: str | None) -> Any:
        if slot in self._envs and render_mode not in (None, self._envs[slot][1]):
            self._close(slot)
        if slot not in self._envs:
            self._envs[slot] = self.factory(render_mode), render_mode
        return self._envs[slot][0]

    def _close(self, slot: int) -> None:
        with contextlib.suppress(Exception):  # a broken simulator may fail in this too
            self._envs.pop(slot)[0].close()


class _Episode:
    def __init__(self, simulator: Simulator, config: EpisodeConfig, mapper: ObservationMapper) -> None:
        self.outcome = Outcome(config.seed)
        self.inputs: Arrays | None = None
        self.generators = GlobalGenerators(config.seed)
        self._simulator = simulator
        self._settings = simulator.settings
        self._config = config
        self._mapper = mapper
        self._chooser: ActionChooser | None = None
        self._network = config.action_source.network if config.action_source else None
        self._state = self._network.start() if self._network else []
        self._video: VideoWriter | None = None
        self._recording: Recording | None = None

    def begin(self, env: Any) -> None:
        config, spec = self._config, getattr(env, "spec", None)
        self._env = env
        limit = self._settings.horizon or getattr(spec, "max_episode_steps", None) or _DEFAULT_HORIZON
        self._horizon = min(config.horizon or limit, limit)
        self._success = SuccessTracker(self._simulator.rules, getattr(spec, "reward_threshold", None))
        if hasattr(env, "unwrapped"):  # some environments, such as Meta-World's, ignore the seed of `reset`
            env.unwrapped.np_random = np.random.default_rng(config.seed)
        observation, info = env.reset(seed=config.seed)
        self._latest = observation, info
        self.outcome.task = self._mapper.task(observation, info)
        self._told = {
            name: it for name, it in info.items() if isinstance(it, str) and is_instruction(str(name))
        }
        if config.action_source:
            expert, selection = self._simulator.expert, self._settings.action
            self._chooser = ActionChooser(config.action_source, expert, env, config.seed, selection)
        if config.file or config.action_source:
            self._recording = Recording(self._observed())
        if config.video:
            rate = getattr(env, "metadata", {}).get("render_fps") or _DEFAULT_FRAME_RATE
            self._video = VideoWriter(config.video, rate / self._settings.frame_skip)
            self._video.add(env.render())
        self.inputs = self._mapper(observation, info, config.goal)

    def step(self, outputs: Arrays) -> None:
        outcome = self.outcome
        if self._network and self.inputs:
            outputs = self._network(self.inputs, self._state)
        action, chosen = self._choose(outputs)
        observation, reward, terminated, truncated, info = self._env.step(action)
        info = {**self._told, **info} if self._told else info  # an instruction may be given only on reset
        self._latest = observation, info
        reward, terminated = float(reward), bool(terminated)
        if not math.isfinite(reward):
            raise DivergedError(f"the reward is {reward}")
        outcome.total += reward
        outcome.best_reward = max(outcome.best_reward, reward)
        outcome.length += 1
        truncated = bool(truncated) or outcome.length >= self._horizon
        values = {"return": outcome.total, "reward": reward, "length": outcome.length}
        ended = terminated or truncated
        self._success.update(info, values | {"terminated": terminated, "truncated": truncated}, ended)
        if self._settings.stop_on_success and self._success.succeeded and not ended:
            ended = truncated = True
            self._success.update(info, values, ended=True)
        if self._recording:
            ends = {"terminated": np.bool_(terminated), "truncated": np.bool_(truncated)}
            self._recording.add(self._observed(), {**chosen, "reward": np.float64(reward), **ends})
        if self._video and (outcome.length % self._settings.frame_skip == 0 or ended):
            self._video.add(self._env.render())
        if ended:
            outcome.met, outcome.info_keys = self._success.met, sorted(self._success.keys_seen)
            self.inputs = None
        else:
            self.inputs = self._mapper(observation, info, self._config.goal)

    def finish(self) -> None:
        if self._video:
            self._video.close()
        if self._recording and not self.outcome.error:
            if self._config.file:
                write_arrays(self._config.file, self._recording.arrays())
            else:
                self.outcome.episode = self._recording.arrays()

    def _observed(self) -> Arrays:
        if not self._chooser:
            return observation_fields(self._latest[0])
        observed = self._mapper.recorded(*self._latest)
        if broken := non_finite(observed):
            raise DivergedError(f"field {broken[0]!r} holds NaN or an infinite value")
        return observed

    def _choose(self, outputs: Arrays) -> tuple[Any, Arrays]:
        """Return the action for the environment, and copies of the action fields to record."""
        if not self._chooser:
            action = to_action(outputs, self._env.action_space, self._settings.action)
            return action, dict(flat_arrays(action, ACTION)) if self._recording else {}
        choice = self._chooser.choose(outputs, *self._latest)
        self.outcome.guided += choice.guided
        self.outcome.advised += choice.agreed is not None
        self.outcome.agreed += bool(choice.agreed)
        fields = flat_arrays({ACTION: choice.action, EXECUTED: choice.executed, GUIDED: choice.guided}, "")
        # An expert, a policy and a space may each use a different integer dtype.
        recorded = {name: row.astype(np.int64) if row.dtype.kind in "iu" else row for name, row in fields}
        return choice.executed, recorded
