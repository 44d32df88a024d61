"""Takes the environment of rollouts from the `env_args` that robomimic files hold."""

import importlib.util
import re
from dataclasses import replace
from importlib import metadata
from typing import Any

from streamtrain.data.dataset import Dataset
from streamtrain.data.loader import inner_loaders
from streamtrain.errors import StreamtrainError, warn
from streamtrain.planning.rollouts import needing_an_env
from streamtrain.settings.definitions import Settings

FROM_DATA = ("data",)  # as `--env`

_ROBOSUITE, _GYM = 1, 2  # robomimic's `type`
_GYM_ID = re.compile(r"([\w-]+/)?[\w-]+")  # with no module or file, since a dataset must not name code to run


def with_recorded_env(settings: Settings, dataset: Dataset, is_needed: bool = False) -> Settings:
    """Fill in the data's environment for `--env data`, or if one is needed and none is given."""
    is_asked = settings.env == FROM_DATA
    if not is_asked and (settings.env or not (is_needed or needing_an_env(settings))):
        return settings
    readers = (getattr(loader, "_env_args", list) for loader in inner_loaders(dataset.loader))
    found = [arguments for read in readers for arguments in read()]
    if not found and not is_asked:
        return settings
    if not found:
        raise StreamtrainError("--env data needs robomimic files with `env_args`, and this data has none")
    if len({it["env_name"] for it in found}) > 1:
        raise StreamtrainError("the data's files were recorded in different environments. Give one as --env.")
    env, options = _translated(found[0])
    texts = {name: repr(value) for name, value in options.items()}
    return replace(settings, env=(env,), env_options=texts | settings.env_options)


def _translated(arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name, options = arguments["env_name"], arguments.get("env_kwargs") or {}
    if arguments.get("type") == _GYM and _GYM_ID.fullmatch(name):
        return name, options
    if arguments.get("type") != _ROBOSUITE:
        raise StreamtrainError(
            f"the data's environment {name!r} is neither robosuite's nor Gymnasium's. "
            "Give a function that makes it, as --env FILE.py:FUNCTION."
        )
    version = str(arguments.get("env_version") or "")
    series = re.match(r"\d+\.\d+\.", version)
    package = f"'robosuite=={series[0]}*'" if series else "robosuite"
    if importlib.util.find_spec("robosuite") is None:
        raise StreamtrainError(
            f"the data was recorded in robosuite's {name}, and robosuite is not installed. "
            f"Run: pip install {package}"
        )
    if series and not (installed := metadata.version("robosuite")).startswith(series[0]):
        warn(
            f"the data was recorded with robosuite {version}, and {installed} has other controllers and "
            f"observations. Run: pip install {package}"
        )
    return "streamtrain.envs.robosuite_env:robosuite", {**options, "env_name": name}
