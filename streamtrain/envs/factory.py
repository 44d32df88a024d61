"""From an id, a reference or a function to something that makes an environment in any process."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streamtrain import user_code
from streamtrain.errors import StreamtrainError, require
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import literal

# Packages that register their ids on import, by the start of those ids. A namespace is tried as it is.
_REGISTRARS = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "Meta-World/": "metaworld", "ALE/": "ale_py"}


@dataclass(frozen=True)
class EnvMaker:
    """`source` is a function, or an `EnvSpec`: a process that never registered the id can use that."""

    name: str
    source: Any
    options: dict[str, Any]
    horizon: int | None

    def __call__(self, render_mode: str | None) -> Any:
        options = dict(self.options)
        if not callable(self.source):
            if self.source.namespace == "Meta-World":
                options.setdefault("seed", 0)  # of its list of tasks, which every process must share
            options |= {"max_episode_steps": self.horizon} if self.horizon else {}
            options |= {"render_mode": render_mode} if render_mode else {}
            return importlib.import_module("gymnasium").make(self.source, **options)
        parameters = inspect.signature(self.source).parameters
        if render_mode and any(
            name == "render_mode" or it.kind is it.VAR_KEYWORD for name, it in parameters.items()
        ):
            options["render_mode"] = render_mode
        env = self.source(**options)
        if not all(hasattr(env, part) for part in ("reset", "step", "action_space")):
            raise StreamtrainError(
                f"{self.name} must return a Gymnasium environment, not {type(env).__name__}"
            )
        inner = env
        while self.horizon and inner is not None:
            if "_max_episode_steps" in vars(inner):  # Gymnasium's TimeLimit
                inner._max_episode_steps = self.horizon
            inner = vars(inner).get("env")
        if render_mode and getattr(env, "render_mode", None) != render_mode:
            raise StreamtrainError(
                f"{self.name} gives an environment whose render_mode is not {render_mode!r}. "
                "Let the function take render_mode, and pass it on."
            )
        return env


def is_reference(name: str) -> bool:
    """`FILE.py:NAME` or `package.module:NAME`, rather than an id such as `module:Task-v0`."""
    place, _, last = name.rpartition(":")
    return bool(place) and (place.endswith(".py") or last.isidentifier())


def take_own_envs(values: dict[str, Any]) -> dict[str, Any]:
    """Take `env` out of the values of settings if it is more than text, and give it by name."""
    given = values.get("env")
    items = list(given) if isinstance(given, list | tuple) else [given]
    if given is None or all(isinstance(item, str) for item in items):
        return {}
    del values["env"]
    if isinstance(given, Mapping):
        return {str(name): item for name, item in given.items()}
    named = {
        item if isinstance(item, str) else getattr(item, "__name__", "env").strip("<>"): item
        for item in items
    }
    if len(named) < len(items):
        raise StreamtrainError("two environments have the same name. Give them as a dict, by name.")
    return named


def env_makers(own: Mapping[str, Any], settings: Settings) -> list[EnvMaker]:
    options = {name: literal(text) for name, text in settings.env_options.items()}
    named = dict(own) or {
        name.rpartition(":")[2] if is_reference(name) else name: name for name in settings.env
    }
    if not own and len(named) < len(settings.env):
        named = {name: name for name in settings.env}
    return [EnvMaker(name, _source(given), options, settings.horizon) for name, given in named.items()]


def _source(given: Any) -> Any:
    gymnasium = require("gymnasium", "envs", "acting in an environment")
    if isinstance(given, gymnasium.Env) or not (isinstance(given, str) or callable(given)):
        raise StreamtrainError(
            f"an environment is given as an id or as a function that makes one, not as {type(given).__name__}"
        )
    if not isinstance(given, str):
        return given
    if is_reference(given):
        function: Callable[..., Any] = user_code.load(given, "--env")
        return function
    module, _, name = given.rpartition(":")
    if name.endswith(".py"):
        raise StreamtrainError(
            f"--env {given}: name the function that makes the environment, as {given}:NAME"
        )
    if module:
        user_code.module_of(f"{module}:_", "--env")
    elif name not in gymnasium.registry:
        known = (package for start, package in _REGISTRARS.items() if name.startswith(start))
        if (package := next(known, name.rpartition("/")[0])).isidentifier():
            with contextlib.suppress(ImportError):
                importlib.import_module(package)
    try:
        return gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise StreamtrainError(
            f"--env {given}: {error} If a package registers it, install that and write --env package:{name}"
        ) from None
