"""`collect`: records episodes from an environment as a dataset."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamtrain.algorithms.options import NOISE_HELP
from streamtrain.envs.action_source import ActionSource, Expert, expert_from
from streamtrain.envs.runner import EnvRunner, NoPolicy
from streamtrain.envs.simulator import EpisodeConfig, Outcome
from streamtrain.envs.success import NO_SUCCESS_RULE
from streamtrain.envs.writer import EpisodeWriter, episode_files
from streamtrain.errors import StreamtrainError
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.policy import Policy
from streamtrain.settings.definitions import settings_of
from streamtrain.settings.options import Options, option
from streamtrain.training.loading import code_of, load_policy
from streamtrain.workflows.rollout import resolve_envs

_GROUP = "collecting"
_MOST_DISCARDED = 500  # episodes in a row, after which collecting stops with an error


@dataclass(frozen=True)
class CollectOptions(Options):
    # fmt: off
    episodes: int | None = option(None, _GROUP, "N", least=1, help="number of episodes to add")
    steps: int | None = option(None, _GROUP, "N", least=1,
        help="add whole episodes until they hold N steps in total")
    expert_share: float | None = option(None, _GROUP, "X", least=0, most=1,
        help="fraction of the steps that --expert controls when there is also a --policy "
        "(default: 0, so it only labels)")
    noise: float = option(0.0, _GROUP, "X", least=0, help=NOISE_HELP)
    successes_only: bool = option(False, _GROUP, help="keep only the episodes that succeed")
    seed: int = option(0, _GROUP, "N", least=0, below=2**31,
        help="seed of the first episode; if --out has episodes, the seeds continue after theirs")
    # fmt: on


NAMES = [*CollectOptions.names(), *settings_of("collect")]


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
            class whose instances are such functions, one for each episode. Its answer is stored as `action`.
        policy: a policy from `load_policy`, or its path. With no policy and no expert, actions are random.
        settings: any other flag of `streamtrain collect`, spelled with underscores, such as `episodes=50`.
    """
    Options.check_names(settings, NAMES)
    options = CollectOptions.from_values(CollectOptions.pick(settings))
    stored = None if policy is None or isinstance(policy, Policy) else policy
    shared = {name: value for name, value in settings.items() if name not in CollectOptions.names()}
    chosen, factories = resolve_envs(stored, shared | {"env": env})
    if not factories or (len(factories) > 1 and env is not None):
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
    with (
        EnvRunner(factories[0], chosen, expert=expert) as runner,
        Display(quiet, stderr=True).bar(1.0) as show,
    ):
        seeds = itertools.count(max(options.seed, max(earlier, default=-1) + 1))
        for outcome in _outcomes(runner, acting, action_source, seeds, chosen.parallel, tally):
            if tally.keeps(outcome, runner.succeeded(outcome)):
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
    """Counts the episodes that are run and kept, and decides which to keep."""

    def __init__(self, options: CollectOptions) -> None:
        self.episodes = self.steps = 0
        self.most_episodes = options.episodes or math.inf
        self._options = options
        self._played = self._wins = self._measured = self._errors = self._discarded = 0
        self._total = 0.0

    @property
    def done(self) -> float:
        return max(self.episodes / self.most_episodes, self.steps / (self._options.steps or math.inf))

    def keeps(self, outcome: Outcome, success: bool | None) -> bool:
        complete, successes_only = outcome.episode is not None, self._options.successes_only
        if successes_only and complete and success is None and not self._measured:
            raise StreamtrainError(f"--successes-only: {NO_SUCCESS_RULE}")
        self._played += 1
        self._total += outcome.total
        self._measured += success is not None
        self._wins += bool(success)
        self._errors += not complete
        if complete and (success or not successes_only):
            self.episodes, self.steps, self._discarded = self.episodes + 1, self.steps + outcome.length, 0
            return True
        self._discarded += 1
        if self._discarded == _MOST_DISCARDED:
            raise StreamtrainError(
                f"none of the last {_MOST_DISCARDED} episodes could be kept; the latest "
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
            "success_rate": self._wins / self._played if self._measured else None,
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
    """Yield episodes in the order of their seeds, so that stopping at a limit does not favour short ones."""
    while True:
        count = int(min(parallel, tally.most_episodes - tally.episodes))
        yield from runner.collect(
            policy,
            [EpisodeConfig(seed, action_source=action_source) for seed in itertools.islice(seeds, count)],
        )
