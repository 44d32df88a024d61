"""Turns an environment id, reference or function into a factory that works in any process."""

import contextlib
import importlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamtrain import user_code
from streamtrain.errors import StreamtrainError, require
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import literal

# Packages that register their ids on import. For other ids, the namespace is tried as a package name.
_ID_PACKAGES = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "Meta-World/": "metaworld", "ALE/": "ale_py"}


@dataclass(frozen=True)
class EnvFactory:
    """Makes an environment. `source` is a function, or an `EnvSpec`, which needs no registered id."""

    name: str
    source: Any
    options: dict[str, Any]
    horizon: int | None

    def __call__(self, render_mode: str | None) -> Any:
        options = dict(self.options)
        if not callable(self.source):
            if self.source.namespace == "Meta-World":
                options.setdefault("seed", 0)  # seeds its task list, which must match in every process
            options |= {"max_episode_steps": self.horizon} if self.horizon else {}
            options |= {"render_mode": render_mode} if render_mode else {}
            return importlib.import_module("gymnasium").make(self.source, **options)
        parameters = inspect.signature(self.source).parameters.values()
        if render_mode and any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters):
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
    """Whether `name` is `FILE.py:NAME` or `package.module:NAME`, rather than an id like `module:Task-v0`."""
    location, _, last = name.rpartition(":")
    return bool(location) and (location.endswith(".py") or last.isidentifier())


def pop_env_objects(values: dict[str, Any]) -> dict[str, Any]:
    """If the `env` setting holds Python objects, remove it from `values` and return them by name."""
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


def env_factories(own: Mapping[str, Any], settings: Settings) -> list[EnvFactory]:
    options = {name: literal(text) for name, text in settings.env_options.items()}
    named = dict(own) or {
        name.rpartition(":")[2] if is_reference(name) else name: name for name in settings.env
    }
    if not own and len(named) < len(settings.env):
        named = {name: name for name in settings.env}
    return [EnvFactory(name, _source(given), options, settings.horizon) for name, given in named.items()]


def _source(given: Any) -> Any:
    gymnasium = require("gymnasium", "envs", "running an environment")
    if isinstance(given, gymnasium.Env) or not (isinstance(given, str) or callable(given)):
        raise StreamtrainError(
            f"an environment is given as an id or as a function that makes one, not as {type(given).__name__}"
        )
    if not isinstance(given, str):
        return given
    if is_reference(given):
        return user_code.load(given, "--env")
    module, _, name = given.rpartition(":")
    if name.endswith(".py"):
        raise StreamtrainError(
            f"--env {given}: name the function that makes the environment, as {given}:NAME"
        )
    if module:
        user_code.module_of(f"{module}:_", "--env")
    elif name not in gymnasium.registry:
        known = (package for start, package in _ID_PACKAGES.items() if name.startswith(start))
        if (package := next(known, name.rpartition("/")[0])).isidentifier():
            with contextlib.suppress(ImportError):
                importlib.import_module(package)
    ids = gymnasium.envs.registration
    try:
        namespace, stem, version = ids.parse_env_id(name)
        if version is None and name not in gymnasium.registry:  # as `gymnasium.make` does
            name = ids.get_env_id(namespace, stem, ids.find_highest_version(namespace, stem))
        return gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise StreamtrainError(
            f"--env {given}: {error} If a package registers it, install that and write --env package:{name}"
        ) from None
