"""Chooses the actions of a collected episode: from a policy, from an expert, or at random."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamtrain import user_code
from streamtrain.data.defaults import MASK
from streamtrain.envs.mapping import flat_arrays, mask_array, non_finite, to_action
from streamtrain.envs.numpy_network import NumpyNetwork
from streamtrain.errors import StreamtrainError
from streamtrain.runtime.signature import RAW_SUFFIX, Arrays

ACTION, EXECUTED, GUIDED = "action", "executed_action", "guided"

_AGREEMENT_TOLERANCE = 0.1  # continuous actions agree if closer than this fraction of half their range
MAX_BOUND = 1e6  # larger bounds are treated as unbounded

Expert = Callable[..., Any]
Masks = list[np.ndarray]  # for each element of a discrete action, which of its values are legal


@dataclass(frozen=True)
class ActionSource:
    """How to choose an episode's actions. With neither a policy nor an expert, they are random."""

    labels: bool = False  # the expert is asked at every step, and its answer is the `action`
    expert_share: float = 0.0  # the fraction of steps on which the expert's action is executed
    noise: float = (
        0.0  # the probability of a random discrete action, or a continuous one's std in half-ranges
    )
    longest_repeat: int = 1  # the most steps for which a random discrete action is kept
    spread: np.ndarray | float | None = None  # if set, sample the policy: by its logits, or with this std
    network: NumpyNetwork | None = None  # stands in for the policy, in the simulator's own process


class Choice(NamedTuple):
    action: Any  # the expert's label, or else the action before noise
    executed: Any
    guided: bool  # the expert's action was used
    agreed: bool | None  # the policy chose the same action as the expert, if that gave one


def expert_from(given: Expert | str | None, flag: str) -> Expert | None:
    if given is not None and not isinstance(given, str) and not callable(given):
        raise StreamtrainError(f"{flag} takes a function, a class or FILE.py:NAME, not {given!r}")
    return user_code.load(given, flag) if isinstance(given, str) else given


def half_range(space: Any) -> np.ndarray:
    """Half the range of each element of a Box space, or 1 where it is unbounded."""
    half = space.high.astype(np.float64) / 2 - space.low / 2
    return np.where((half > 0) & (half < MAX_BOUND), half, 1.0)


class ActionChooser:
    """Chooses the actions of one episode. Its randomness depends only on the seed, so it can be replayed."""

    def __init__(
        self, source: ActionSource, expert: Expert | None, env: Any, seed: int, selection: str | None
    ) -> None:
        self._source = source
        self._env = env
        self._selection = selection
        self._rng = np.random.default_rng([seed, 3])
        self._space = copy.deepcopy(env.action_space)  # environments may share one space object
        self._space.seed(int(self._rng.integers(2**31)))
        self._repeated: Any = None
        self._repeats_left = 0
        self._expert: Any = None
        if expert is not None and (source.labels or source.expert_share):
            with user_code.reporting("making the expert"):
                self._expert = expert() if inspect.isclass(expert) else expert
            signature = inspect.signature(self._expert)
            self._expert_keywords = {"env", "info"} & set(signature.parameters)
            try:
                signature.bind(None, **dict.fromkeys(self._expert_keywords))
            except TypeError:
                raise StreamtrainError(
                    f"an expert takes the observation, and may also take `env` and `info`, not {signature}"
                ) from None

    def choose(self, outputs: Arrays, observation: Any, info: Mapping[str, Any]) -> Choice:
        source, mask = self._source, self._mask(info)
        expert_action = self._ask_expert(observation, info, mask)
        guided = expert_action is not None and self._rng.random() < source.expert_share
        if source.spread is not None:
            sampled = self._sample(outputs[ACTION + RAW_SUFFIX], source.spread)
            return Choice(sampled, to_action({ACTION: sampled}, self._space, None), False, None)
        proposed = to_action(outputs, self._space, self._selection) if outputs else _random(self._space, mask)
        intended = executed = expert_action if guided else proposed
        if source.noise and (source.labels or not guided):
            executed = self._add_noise(intended, self._space, mask)
        agreed = None if expert_action is None else _agree(proposed, expert_action, self._space)
        return Choice(expert_action if source.labels else intended, executed, guided, agreed)

    def _mask(self, info: Mapping[str, Any]) -> Masks | None:
        space = self._space
        if MASK not in info or not hasattr(space, "start"):
            return None
        mask, sizes = mask_array(info[MASK]), np.ravel(space.nvec if space.shape else space.n).tolist()
        starts = np.ravel(space.start).tolist()
        if mask.shape == (sum(sizes),):  # one after another
            rows = np.split(mask, np.cumsum(sizes)[:-1])
        elif mask.shape == (*space.shape, max(sizes)):
            rows = [row[:size] for row, size in zip(mask.reshape(len(sizes), -1), sizes, strict=True)]
        elif mask.shape == (*space.shape, max(np.add(starts, sizes))):  # with the classes from 0
            rows = [
                it[a : a + n] for it, a, n in zip(mask.reshape(len(sizes), -1), starts, sizes, strict=True)
            ]
        else:
            raise StreamtrainError(f"info[{MASK!r}] has shape {mask.shape}, but the action is {space}")
        return [row if row.any() else ~row for row in rows]

    def _ask_expert(self, observation: Any, info: Mapping[str, Any], mask: Masks | None) -> Any:
        if self._expert is None:
            return None
        available = {"env": self._env, "info": info}
        with user_code.reporting("the expert"):
            answer = self._expert(observation, **{name: available[name] for name in self._expert_keywords})
        if answer is None and not self._source.labels:
            return None
        values = dict(flat_arrays(list(answer) if isinstance(answer, tuple) else answer, ACTION))
        try:
            if not values or non_finite(values):
                raise StreamtrainError
            expert_action = to_action(values, self._space, None)
        except StreamtrainError:
            raise StreamtrainError(f"the expert gave {answer!r}, which is not in {self._space}") from None
        if mask and not all(
            row[at] for row, at in zip(mask, np.ravel(expert_action - self._space.start), strict=True)
        ):
            raise StreamtrainError(f"the expert chose {expert_action}, which info[{MASK!r}] rules out")
        return expert_action

    def _sample(self, raw: np.ndarray, spread: np.ndarray | float) -> np.ndarray:
        if hasattr(self._space, "low"):
            return (raw + spread * self._rng.standard_normal(raw.shape)).astype(np.float32)
        if not hasattr(self._space, "start"):  # MultiBinary
            return (raw + self._rng.logistic(size=raw.shape) > 0).astype(np.int64)
        return np.argmax(raw + self._rng.gumbel(size=raw.shape), axis=-1)

    def _add_noise(self, action: Any, space: Any, mask: Masks | None) -> Any:
        if isinstance(space, Mapping):
            return {key: self._add_noise(action[key], part, None) for key, part in space.items()}
        noise = self._source.noise
        if hasattr(space, "low") and space.dtype.kind == "f":
            moved = action + noise * half_range(space) * self._rng.standard_normal(space.shape)
            return np.clip(moved, space.low, space.high).astype(space.dtype)
        if noise > 1:
            raise StreamtrainError(f"--noise is a probability for {space}, so at most 1, not {noise:g}")
        if self._repeats_left and (not mask or mask[0][self._repeated - space.start]):
            self._repeats_left -= 1
            return self._repeated
        if self._rng.random() >= noise:
            return action
        self._repeated = _random(space, mask)
        if self._source.longest_repeat > 1:  # mostly short, and now and then long (Dabney et al., 2021)
            self._repeats_left = min(int(self._rng.zipf(2)), self._source.longest_repeat) - 1
        return self._repeated


def _random(space: Any, mask: Masks | None) -> Any:
    if mask is None:
        return space.sample()
    choices = [space.np_random.choice(np.flatnonzero(row)) for row in mask]
    return (np.reshape(choices, space.shape) + space.start).astype(space.dtype)[()]


def _agree(proposed: Any, expert_action: Any, space: Any) -> bool:
    if isinstance(space, Mapping):
        return all(_agree(proposed[key], expert_action[key], part) for key, part in space.items())
    if hasattr(space, "low") and space.dtype.kind == "f":
        return bool((np.abs(proposed - expert_action) <= _AGREEMENT_TOLERANCE * half_range(space)).all())
    return bool(np.all(proposed == expert_action))
