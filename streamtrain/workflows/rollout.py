"""`rollout`: measures a stored or loaded policy in environments."""

import math
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from streamtrain.envs.factory import EnvFactory, env_factories, pop_env_objects
from streamtrain.envs.latency import Latency
from streamtrain.envs.runner import EnvRunner
from streamtrain.errors import StreamtrainError, check_whole
from streamtrain.planning.recorded_env import FROM_DATA, with_recorded_env
from streamtrain.planning.sources import open_run_episodes, with_absolute_paths
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.description import DESCRIPTION, read_description
from streamtrain.runtime.policy import Policy
from streamtrain.settings.definitions import ENVIRONMENTS, Settings, in_group, settings_of
from streamtrain.settings.options import without_none
from streamtrain.settings.resolve import resolve
from streamtrain.training.loading import code_of, load_policy, model_source

DEFAULT_EPISODES, DEFAULT_SEED = 50, 1_000_000  # far from the seeds on which `fit` chooses checkpoints


def rollout(
    policy: Policy | str | os.PathLike[str],
    env: Any = None,
    *,
    episodes: int = DEFAULT_EPISODES,
    seed: int = DEFAULT_SEED,
    checkpoint: str | int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_episodes: str | os.PathLike[str] | None = None,
    render: bool = False,
    latency: float | None = None,
    overlap: bool = True,
    rate: float | None = None,
    quiet: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Run a policy, and return its success rate, return and length with 95% intervals, as plain values.

    The top level holds the first environment's results, and `environments` holds each one's by name.

    Args:
        policy: a policy from `load_policy`, or the path of a run or an export.
        env: a Gymnasium id or a function that makes an environment; a list of those, or a dict by name.
            Default: those of the run, with its settings for them.
        seed: the seed of the first episode. Each further episode takes the next number.
        checkpoint: which weights to use, as for `load_policy`.
        out: a folder for `videos`.
        save_episodes: a new or empty folder, to hold the episodes as files that `fit` reads.
        render: show the episodes as they run.
        latency: simulate plans that take this many milliseconds, rounded up to whole steps.
        overlap: the robot moves on during that time, as with `Controller`. If False, it waits.
        rate: the environment's steps per second, for `latency`. Default: the policy's.
        settings: any other flag of `streamtrain rollout`, spelled with underscores, such as `horizon=200`.
    """
    Settings.check_names(settings, settings_of("rollout"))
    chosen, factories = resolve_envs(None if isinstance(policy, Policy) else policy, settings | {"env": env})
    _check(chosen, episodes, seed, out, render)
    _check_latency(latency, overlap, rate)
    if not factories:
        raise StreamtrainError("give an environment, with --env ID or --env FILE.py:FUNCTION")
    if save_episodes is not None:
        RunFolder(save_episodes).check_unused("--save-episodes")
    if not isinstance(policy, Policy):
        policy = load_policy(policy, checkpoint=checkpoint, **code_of(chosen.model))
    elif checkpoint is not None:
        raise StreamtrainError("`checkpoint` needs the path of a run, not a policy that is already loaded")
    videos, files = (
        None if path is None else Path(path).expanduser().absolute() for path in (out, save_episodes)
    )
    delay = None if latency is None else Latency.of(policy.signature, latency, rate, overlap)
    results = {}
    for factory in factories:
        with (
            EnvRunner(factory, chosen, live=render, latency=delay) as runner,
            Display(quiet, stderr=True).counting(f"{factory.name}: episodes", episodes) as advance,
        ):
            results[factory.name] = runner.measure(
                policy, range(seed, seed + episodes), videos, files, advance
            )
            if delay:
                results[factory.name]["latency"] = {"ms": latency, "steps": delay.steps, "overlap": overlap}
    return {**results[factories[0].name], "environments": results}


def resolve_envs(
    policy: str | os.PathLike[str] | None, values: Mapping[str, Any]
) -> tuple[Settings, list[EnvFactory]]:
    """The settings and environments to act with. Given `values` win over those of the policy's run."""
    given = without_none(values)
    own = pop_env_objects(given)
    inherited = {} if policy is None else _inherited(policy, given, bool(own))
    settings = with_absolute_paths(resolve(Settings, given, inherited=inherited).settings)
    if not own and settings.env in ((), FROM_DATA) and policy is not None and RunFolder(policy).has_run:
        settings = _with_env_of_data(settings, RunFolder.open(policy))
    return settings, env_factories(own, settings)


def _with_env_of_data(settings: Settings, run: RunFolder) -> Settings:
    try:
        dataset, _ = open_run_episodes(run, {})
    except StreamtrainError:
        if settings.env:
            raise
        return settings
    return with_recorded_env(settings, dataset, is_needed=True)


def _inherited(path: str | os.PathLike[str], given: Mapping[str, Any], has_own: bool) -> dict[str, Any]:
    """The settings to take from a run or an export. Those for environments apply only to the run's own."""
    if ((export := Path(path).expanduser()) / DESCRIPTION).is_file():
        return {"define": read_description(export)["origin"]["define"]}
    if not RunFolder(path).has_run:
        return {}
    folder = RunFolder.open(path)
    run = folder.settings
    asked = with_absolute_paths(Settings.from_values({"env": given.get("env")})).env
    names = (
        [name for name in in_group(ENVIRONMENTS) if name not in ("videos", "combine_videos")]
        if not has_own and set(asked) <= set(run.env)
        else []
    )
    return {name: getattr(run, name) for name in (*names, "define")} | {"model": model_source(folder)}


def _check(settings: Settings, episodes: int, seed: int, out: object, render: bool) -> None:
    check_whole("--episodes", episodes, 1)
    check_whole("--seed", seed, 0)
    if settings.videos and render:
        raise StreamtrainError(
            "give --videos or --render, not both: an environment renders in one way at a time"
        )
    if settings.videos and out is None:
        raise StreamtrainError("`videos` needs a folder to put them in: give `out`")


def _check_latency(latency: float | None, overlap: bool, rate: float | None) -> None:
    if latency is None and (rate is not None or not overlap):
        raise StreamtrainError("--rate and --no-overlap need --latency")
    if latency is not None and not (isinstance(latency, Real) and 0 <= latency < math.inf):
        raise StreamtrainError(f"--latency must be a number of milliseconds from 0, not {latency!r}")
    if rate is not None and not (isinstance(rate, Real) and 0 < rate < math.inf):
        raise StreamtrainError(f"--rate must be a number above 0, not {rate!r}")
