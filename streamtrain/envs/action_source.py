"""How the actions of a collected episode come about: from a policy, an expert, and chance."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamtrain import user_code
from streamtrain.data.defaults import MASK
from streamtrain.envs.mapping import flat, to_action
from streamtrain.errors import StreamtrainError
from streamtrain.runtime.policy import RAW_SUFFIX, Arrays

ACTION, EXECUTED, GUIDED = "action", "executed_action", "guided"

_AGREEING = 0.1  # of half a range: continuous actions that are closer count as the same
WIDEST = 1e6  # bounds beyond this stand for none

Expert = Callable[..., Any]


@dataclass(frozen=True)
class ActionSource:
    """With neither a policy nor an expert, actions are random."""

    labels: bool = False  # the expert is asked at every step, and its answer is the `action`
    expert_share: float = 0.0  # of the steps, on which the expert is obeyed
    noise: float = 0.0  # the chance of a random discrete action; or a deviation, in halves of the range
    spread: np.ndarray | float | None = None  # draw from the policy's logits, or with this deviation


class Choice(NamedTuple):
    action: Any  # the expert's label, or else what was meant
    executed: Any
    guided: bool
    agreed: bool  # the policy would have done as the expert


def expert_from(given: Expert | str | None, flag: str) -> Expert | None:
    if given is not None and not isinstance(given, str) and not callable(given):
        raise StreamtrainError(f"{flag} takes a function, a class or FILE.py:NAME, not {given!r}")
    return user_code.load(given, flag) if isinstance(given, str) else given


def half_range(space: Any) -> np.ndarray:
    """Of a Box; 1 where it has no bounds."""
    half = space.high.astype(np.float64) / 2 - space.low / 2
    return np.where((half > 0) & (half < WIDEST), half, 1.0)


class Actor:
    """For one episode. All of its draws follow from the seed, so the episode can be played again."""

    def __init__(
        self, action_source: ActionSource, expert: Expert | None, env: Any, seed: int, chosen: str | None
    ) -> None:
        self._action_source = action_source
        self._env = env
        self._chosen = chosen
        self._rng = np.random.default_rng([seed, 3])
        self._space = copy.deepcopy(env.action_space)  # which environments may share
        self._space.seed(int(self._rng.integers(2**31)))
        self._expert: Any = None
        if expert is not None and (action_source.labels or action_source.expert_share):
            with user_code.reporting("making the expert"):
                self._expert = expert() if inspect.isclass(expert) else expert
            signature = inspect.signature(self._expert)
            self._wanted = {"env", "info"} & set(signature.parameters)
            try:
                signature.bind(None, **dict.fromkeys(self._wanted))
            except TypeError:
                raise StreamtrainError(
                    f"an expert takes the observation, and may also take `env` and `info`, not {signature}"
                ) from None

    def choose(self, outputs: Arrays, observation: Any, info: Mapping[str, Any]) -> Choice:
        action_source, mask = self._action_source, self._mask(info)
        advice = self._advice(observation, info, mask)
        guided = advice is not None and self._rng.random() < action_source.expert_share
        if action_source.spread is not None:
            drawn = self._drawn(outputs[ACTION + RAW_SUFFIX], action_source.spread)
            return Choice(drawn, to_action({ACTION: drawn}, self._space, None), False, False)
        own = to_action(outputs, self._space, self._chosen) if outputs else _random(self._space, mask)
        meant = executed = advice if guided else own
        if action_source.noise and (action_source.labels or not guided):
            executed = self._disturbed(meant, self._space, mask)
        agreed = advice is not None and _agree(own, advice, self._space)
        return Choice(advice if action_source.labels else meant, executed, guided, agreed)

    def _mask(self, info: Mapping[str, Any]) -> np.ndarray | None:
        if MASK not in info or type(self._space).__name__ != "Discrete":
            return None
        mask = np.asarray(info[MASK], bool)
        if mask.shape != (self._space.n,):
            raise StreamtrainError(f"info[{MASK!r}] has shape {mask.shape}, but the action is {self._space}")
        return mask.astype(np.int8) if mask.any() else None

    def _advice(self, observation: Any, info: Mapping[str, Any], mask: np.ndarray | None) -> Any:
        if self._expert is None:
            return None
        offered = {"env": self._env, "info": info}
        with user_code.reporting("the expert"):
            answer = self._expert(observation, **{name: offered[name] for name in self._wanted})
        if answer is None and not self._action_source.labels:
            return None
        values = dict(flat(list(answer) if isinstance(answer, tuple) else answer, ACTION))
        try:
            if not values or not all(np.isfinite(value).all() for value in values.values()):
                raise StreamtrainError
            advice = to_action(values, self._space, None)
        except StreamtrainError:
            raise StreamtrainError(f"the expert gave {answer!r}, which is not in {self._space}") from None
        if mask is not None and not mask[advice - self._space.start]:
            raise StreamtrainError(f"the expert chose {advice}, which info[{MASK!r}] rules out")
        return advice

    def _drawn(self, raw: np.ndarray, spread: np.ndarray | float) -> np.ndarray:
        if hasattr(self._space, "low"):
            return (raw + spread * self._rng.standard_normal(raw.shape)).astype(np.float32)
        return np.argmax(raw + self._rng.gumbel(size=raw.shape), axis=-1)

    def _disturbed(self, action: Any, space: Any, mask: np.ndarray | None) -> Any:
        if isinstance(space, Mapping):
            return {key: self._disturbed(action[key], part, None) for key, part in space.items()}
        if hasattr(space, "low") and space.dtype.kind == "f":
            moved = action + self._action_source.noise * half_range(space) * self._rng.standard_normal(
                space.shape
            )
            return np.clip(moved, space.low, space.high).astype(space.dtype)
        if self._action_source.noise > 1:
            raise StreamtrainError(
                f"--noise is a chance for {space}, so at most 1, not {self._action_source.noise:g}"
            )
        return _random(space, mask) if self._rng.random() < self._action_source.noise else action


def _random(space: Any, mask: np.ndarray | None) -> Any:
    return space.sample() if mask is None else space.sample(mask)


def _agree(own: Any, advice: Any, space: Any) -> bool:
    if isinstance(space, Mapping):
        return all(_agree(own[key], advice[key], part) for key, part in space.items())
    if hasattr(space, "low") and space.dtype.kind == "f":
        return bool((np.abs(own - advice) <= _AGREEING * half_range(space)).all())
    return bool(np.all(own == advice))
