"""Checks on the settings for rollouts during training."""

import json
from collections.abc import Sequence

from streamtrain.errors import StreamtrainError, listing
from streamtrain.planning.sources import NO_TWIN
from streamtrain.settings.definitions import ENVIRONMENTS, ROLLOUTS, Settings, in_group, quick_settings
from streamtrain.settings.options import flag


def needing_an_env(settings: Settings) -> list[str]:
    """The settings that differ from their defaults, and have no effect without an environment."""
    defaults = quick_settings(Settings(quick=settings.quick))
    names = (*in_group(ENVIRONMENTS), *in_group(ROLLOUTS), "patience_on")
    return [name for name in names if getattr(settings, name) != getattr(defaults, name)]


def check_rollouts(settings: Settings, has_envs: bool, earlier: Sequence[str]) -> None:
    """Reject rollout settings that would have no effect, or that run.json could not store."""
    if has_envs and settings.twin == NO_TWIN:
        raise StreamtrainError("--env needs a twin to act with, so it cannot be combined with --twin none")
    if earlier and not has_envs:
        raise StreamtrainError(
            f"the run was given its environments in Python ({listing(earlier)}). Give them again."
        )
    for name in () if has_envs else needing_an_env(settings):
        raise StreamtrainError(f"{flag(name)} needs --env")
    if settings.patience_on != Settings.patience_on and not settings.patience:
        raise StreamtrainError("--patience-on needs --patience")
    for name, value in settings.env_options.items():
        if repr(json.loads(json.dumps(value, default=repr))) != repr(value):
            raise StreamtrainError(
                f"run.json cannot store the `env_options` value {name}={value!r}. "
                "Give `env` a function that sets it."
            )
