"""`collect`: episodes from an environment, as a dataset."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamtrain.envs.action_source import ActionSource, Expert, expert_from
from streamtrain.envs.factory import env_makers, take_own_envs
from streamtrain.envs.runner import EnvRunner, NoPolicy
from streamtrain.envs.simulator import EpisodeConfig, Outcome
from streamtrain.envs.success import NO_MEASURE
from streamtrain.envs.writer import EpisodeWriter, episode_files
from streamtrain.errors import StreamtrainError
from streamtrain.planning.sources import with_absolute_paths
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.policy import Policy
from streamtrain.settings.definitions import ENVIRONMENTS, Settings, in_group
from streamtrain.settings.options import Options, option
from streamtrain.training.loading import code_of, load_policy
from streamtrain.workflows.rollout import settings_of_the_run

_GROUP = "collecting"
_MOST_IN_VAIN = 500  # episodes in a row


@dataclass(frozen=True)
class CollectOptions(Options):
    episodes: int | None = option(None, _GROUP, "N", "add this many", least=1)
    steps: int | None = option(
        None, _GROUP, "N", "or whole episodes until they have this many steps", least=1
    )
    expert_share: float | None = option(
        None, _GROUP, "X", "of the steps, beside a --policy (default: 0, so it only labels)", least=0, most=1
    )
    noise: float = option(
        0.0, _GROUP, "X", "the chance of a random action; if continuous, a deviation in half-ranges", least=0
    )
    successes_only: bool = option(False, _GROUP, None, "keep only the episodes that succeed")
    seed: int = option(
        0, _GROUP, "N", "of the first episode, unless the folder has that one", least=0, below=2**31
    )


SETTINGS = [
    *(name for name in in_group(ENVIRONMENTS) if name not in ("goals", "videos", "frame_skip")),
    *("model", "workers", "load_timeout"),
]
NAMES = [*CollectOptions.names(), *SETTINGS]


def collect(
    env: Any,
    out: str | os.PathLike[str],
    *,
    expert: Expert | str | None = None,
    policy: Policy | str | os.PathLike[str] | None = None,
    checkpoint: str | int | None = None,
    quiet: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Add episodes to the folder `out`, each in a file that is named for its seed.

    Returns the `episodes` and `steps` written; and of all episodes `played`, the `mean_return`, the
    `success_rate` and the `errors`.

    Args:
        env: a Gymnasium id, or a function that makes an environment.
        expert: a function from an observation to an action, which may also take `env` and `info`; or a
            class, of which each episode gets its own such function. Its answer is stored as `action`.
        policy: from `load_policy`, or a path for it. With neither it nor an expert, actions are random.
        settings: any other flag of `streamtrain collect`, spelled with underscores, such as `episodes=50`.
    """
    Options.check_names(settings, NAMES)
    options = CollectOptions.picked_from(settings)
    given = {
        name: value
        for name, value in (settings | {"env": env}).items()
        if value is not None and name in SETTINGS
    }
    own = take_own_envs(given)
    stored = None if policy is None or isinstance(policy, Policy) else policy
    chosen = with_absolute_paths(
        Settings.from_values((settings_of_the_run(stored, given, bool(own)) if stored else {}) | given)
    )
    makers = env_makers(own, chosen)
    if not makers or (len(makers) > 1 and env is not None):
        raise StreamtrainError("give one environment, with --env ID or --env FILE.py:FUNCTION")
    action_source = _action_source(options, expert is not None, policy is not None)
    if checkpoint is not None and not stored:
        raise StreamtrainError("--checkpoint needs the path of a run as --policy")
    writer = EpisodeWriter(out)
    if not (earlier := episode_files(writer.folder)):
        RunFolder(out).check_unused("--out")
    expert = expert_from(expert, "--expert")
    acting = (
        load_policy(stored, checkpoint=checkpoint, **code_of(chosen.model))
        if stored
        else policy or NoPolicy()
    )
    assert isinstance(acting, Policy)
    tally = _Tally(options)
    with EnvRunner(makers[0], chosen, expert=expert) as runner, Display(quiet, stderr=True).bar(1.0) as show:
        seeds = itertools.count(max(options.seed, max(earlier, default=-1) + 1))
        for outcome in _outcomes(runner, acting, action_source, seeds, chosen.parallel, tally):
            if tally.takes(outcome, runner.succeeded(outcome)):
                writer.write(outcome.episode or {}, number=outcome.seed)
            show(tally.done, lambda: f"collected {tally.episodes} episodes, {tally.steps:,} steps")
            if tally.done >= 1:
                break
    return tally.result()


def _action_source(options: CollectOptions, has_expert: bool, has_policy: bool) -> ActionSource:
    if not options.episodes and not options.steps:
        raise StreamtrainError("say how much to collect, with --episodes N or --steps N")
    if options.expert_share is not None and not (has_expert and has_policy):
        raise StreamtrainError("--expert-share needs both --expert and --policy")
    return ActionSource(has_expert, (options.expert_share or 0.0) if has_policy else 1.0, options.noise)


class _Tally:
    def __init__(self, options: CollectOptions) -> None:
        self.episodes = self.steps = 0
        self.most_episodes = options.episodes or math.inf
        self._options = options
        self._played = self._wins = self._judged = self._errors = self._in_vain = 0
        self._total = 0.0

    @property
    def done(self) -> float:
        return max(self.episodes / self.most_episodes, self.steps / (self._options.steps or math.inf))

    def takes(self, outcome: Outcome, success: bool | None) -> bool:
        whole, choosy = outcome.episode is not None, self._options.successes_only
        if choosy and whole and success is None and not self._judged:
            raise StreamtrainError(f"--successes-only: {NO_MEASURE}")
        self._played += 1
        self._total += outcome.total
        self._judged += success is not None
        self._wins += bool(success)
        self._errors += not whole
        if whole and (success or not choosy):
            self.episodes, self.steps, self._in_vain = self.episodes + 1, self.steps + outcome.length, 0
            return True
        self._in_vain += 1
        if self._in_vain == _MOST_IN_VAIN:
            raise StreamtrainError(
                f"none of the last {_MOST_IN_VAIN} episodes could be kept; the latest "
                f"{f'ended in {cause}' if (cause := outcome.error or outcome.crash) else 'did not succeed'}. "
                f"The {self.episodes} before them are written."
            )
        return False

    def result(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            "steps": self.steps,
            "played": self._played,
            "mean_return": self._total / self._played,
            "success_rate": self._wins / self._played if self._judged else None,
            "errors": self._errors,
        }


def _outcomes(
    runner: EnvRunner,
    policy: Policy,
    action_source: ActionSource,
    seeds: Iterator[int],
    parallel: int,
    tally: _Tally,
) -> Iterator[Outcome]:
    """In the order of their seeds, so that no budget favours short episodes."""
    while True:
        count = int(min(parallel, tally.most_episodes - tally.episodes))
        yield from runner.collect(
            policy,
            [EpisodeConfig(seed, action_source=action_source) for seed in itertools.islice(seeds, count)],
        )
