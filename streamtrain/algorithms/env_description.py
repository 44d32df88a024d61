"""Describes an environment for building a network, from its spaces and a few short episodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamtrain.data.defaults import MASK
from streamtrain.data.fields import FieldSpec, Output, Spec, check_numeric, image_layout
from streamtrain.data.statistics import Moments, Statistics
from streamtrain.data.task import Label, Task
from streamtrain.data.text import TextEncoder
from streamtrain.data.text_columns import EncodedColumn, TextColumn
from streamtrain.envs.action_source import ACTION, MAX_BOUND, ActionSource, half_range
from streamtrain.envs.mapping import OBSERVATION, ObservationMapper
from streamtrain.envs.runner import EnvRunner, NoPolicy
from streamtrain.envs.simulator import EpisodeConfig, Outcome
from streamtrain.errors import StreamtrainError, require
from streamtrain.runtime.signature import Arrays, InputPort
from streamtrain.settings.definitions import Settings

_EPISODES, _HORIZON, _FIRST_SEED = 8, 50, 400_000
_SPREADS_IN_A_RANGE = 8  # at most, since the first episodes cover little of what a trained policy will see
_REACH = 1000  # an input is taken to range over this many spreads, so it is hardly ever clipped


@dataclass(frozen=True)
class EnvDescription:
    fields: Spec  # of a collected episode
    inputs: Spec
    ids: tuple[str, ...]
    statistics: Statistics
    actions: Any  # the action space
    sample: Arrays
    length: float | None  # the mean length of the sample episodes; None if all reached the horizon
    measures_success: bool
    encoders: Mapping[str, TextEncoder]  # of an existing network's text inputs, which `fields` has as tokens

    @property
    def is_discrete(self) -> bool:
        """Whether each element of the action is one of several classes."""
        return hasattr(self.actions, "start")

    @property
    def is_binary(self) -> bool:
        return isinstance(self.actions, _spaces().MultiBinary)

    @property
    def masked(self) -> bool:
        return MASK in self.fields and self.is_discrete and self.fields[MASK].shape == self.allowed.shape

    @property
    def seen(self) -> Spec:
        """The fields that the policy sees: the inputs, and the action mask if there is one."""
        return self.inputs | ({MASK: self.fields[MASK]} if self.masked else {})

    @property
    def allowed(self) -> np.ndarray:
        """Which classes are in the action space, as bool `[*action shape, classes]`."""
        first = np.asarray(self.actions.start)[..., None]
        stop = first + np.asarray(getattr(self.actions, "nvec", getattr(self.actions, "n", 0)))[..., None]
        classes = np.arange(stop.max())
        return (classes >= first) & (classes < stop)

    def task(self, label: Label | None = None) -> Task:
        """The task of predicting the action, or another `label`, from the inputs."""
        label = label or self._action()
        return Task(self.inputs, {label.output.name: label}, self.statistics, encoders=self.encoders)

    def _action(self) -> Label:
        field, space = self.fields[ACTION], self.actions
        if self.is_discrete:
            output, classes = Output(ACTION, ACTION, None, 0, "categorical"), self.allowed.shape[-1]
            return Label(output, field, Moments.of(np.zeros((1, *field.shape))), classes)
        if self.is_binary:
            return Label(
                Output(ACTION, ACTION, None, 0, "binary"), field, Moments.of(np.zeros((1, *field.shape))), 0
            )
        half = half_range(space)
        low, high = (np.where(np.abs(end) < MAX_BOUND, end, 0.0) for end in (space.low, space.high))
        centre = np.clip(low / 2 + high / 2, space.low, space.high)
        moments = Moments(1, centre, half, centre - half, centre + half, False)
        return Label(Output(ACTION, ACTION, None, 0, "mse"), field, moments, 0)


def explore(
    runner: EnvRunner,
    settings: Settings,
    known: Sequence[InputPort],
    action_source: ActionSource,
    own_model: bool,
) -> EnvDescription:
    """Run a few short episodes, and describe the environment. `known` are an existing network's inputs."""
    policy = NoPolicy(known)
    configs = [
        EpisodeConfig(_FIRST_SEED + number, horizon=_HORIZON, action_source=action_source)
        for number in range(_EPISODES)
    ]
    encoders = {port.name: TextEncoder(port.text) for port in known if port.text}
    outcomes = runner.collect(policy, configs)
    for name in {name for it in outcomes for name in _texts(it)}.intersection(settings.inputs) - {*encoders}:
        raise StreamtrainError(
            f"{name!r} is text, and online training cannot know its words in advance. "
            "Train on demonstrations first, and give that run as --init-from."
        )
    outcomes = without_text(outcomes, encoders)
    if not (episodes := [outcome.episode for outcome in outcomes if outcome.episode]):
        cause = outcomes[0].error or outcomes[0].crash
        raise StreamtrainError(f"{runner.name} failed in each of its first {_EPISODES} episodes: {cause}")
    observations, actions = runner.spaces()
    _check_actions(actions, runner.name)
    rows = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    fields = {name: FieldSpec(values.shape[1:], values.dtype) for name, values in rows.items()}
    observed = [
        name
        for name, values in episodes[0].items()
        if len(values) > len(episodes[0][ACTION]) and name != MASK
    ]
    names = list(settings.inputs or [port.name for port in known] or settings.observations or observed)
    if not names:
        raise StreamtrainError(f"the observations of {runner.name} hold no numbers")
    check_numeric(names, {name: fields[name] for name in observed})
    discrete = [
        name
        for name in _discrete(observations, OBSERVATION)
        if name in names and name not in settings.observations
    ]
    ids = settings.ids if known or settings.ids or own_model else tuple(discrete)
    check_numeric(ids, {name: fields[name] for name in names})
    bounds = _bounds(
        observations, ObservationMapper(policy.signature, settings.observations, settings.define)
    )
    statistics = {
        name: _moments(rows[name], bounds.get(name), name in ids, bool(image_layout(name, fields[name])))
        for name in names
        if name in ids or fields[name].dtype != np.uint8 or not image_layout(name, fields[name])
    }
    length = len(rows[ACTION]) / len(episodes)
    description = EnvDescription(
        fields,
        {name: fields[name] for name in names},
        ids,
        statistics,
        actions,
        episodes[0],
        length if length < _HORIZON else None,
        any(runner.succeeded(outcome) is not None for outcome in outcomes),
        encoders,
    )
    if MASK in fields and not description.masked:
        raise StreamtrainError(
            f"info[{MASK!r}] has shape {fields[MASK].shape}, which does not fit {actions}. A mask has a flag "
            "for each class from 0 up; for MultiDiscrete, it has one such row per dimension."
        )
    return description


def without_text(outcomes: list[Outcome], encoders: Mapping[str, TextEncoder]) -> list[Outcome]:
    """The outcomes with tokens in place of each text input, and without any other text."""

    def numeric(outcome: Outcome) -> Outcome:
        if not (texts := _texts(outcome)):
            return outcome
        episode = {name: rows for name, rows in (outcome.episode or {}).items() if name not in texts}
        for name, encoder in encoders.items():
            episode[name] = EncodedColumn(TextColumn.of(name, texts[name]), encoder).read()
        return replace(outcome, episode=episode)

    return list(map(numeric, outcomes))


def _texts(outcome: Outcome) -> Arrays:
    return {name: rows for name, rows in (outcome.episode or {}).items() if rows.dtype.kind == "U"}


def _spaces() -> Any:
    return require("gymnasium", "envs", "acting in an environment").spaces


def _check_actions(space: Any, name: str) -> None:
    counted = isinstance(space, _spaces().Discrete | _spaces().MultiDiscrete) and np.min(space.start) >= 0
    is_continuous = isinstance(space, _spaces().Box) and space.dtype.kind == "f"
    if not (counted or is_continuous or isinstance(space, _spaces().MultiBinary)):
        raise StreamtrainError(
            f"cannot learn the actions of {name}, which are {space}. They must be a Box of floats, "
            "MultiBinary, or Discrete or MultiDiscrete with none below 0. "
            "Wrap the environment in a gymnasium.ActionWrapper."
        )


def _leaves(space: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(space, Mapping | _spaces().Tuple):
        for key, part in space.items() if isinstance(space, Mapping) else enumerate(space):
            yield from _leaves(part, f"{name}/{key}".lstrip("/"))
    else:
        yield name, space


def _discrete(space: Any, name: str) -> list[str]:
    return [name for name, leaf in _leaves(space, name) if hasattr(leaf, "start")]


def _bounds(space: Any, mapper: ObservationMapper) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each field's bounds, found by mapping the space's lowest and highest corners like observations."""
    corners = {}
    for name, leaf in _leaves(space, ""):
        if hasattr(leaf, "low"):
            corners[name] = leaf.low, leaf.high
        elif hasattr(leaf, "start"):
            corners[name] = leaf.start, leaf.start + getattr(leaf, "nvec", getattr(leaf, "n", 0)) - 1
    try:
        low, high = (
            mapper.recorded(
                corners[""][end] if "" in corners else {name: ends[end] for name, ends in corners.items()}, {}
            )
            for end in (0, 1)
        )
    except StreamtrainError:  # an input is in `info`, or in a space with no bounds
        return {}
    return {
        name: (low[name].astype(np.float64), high[name].astype(np.float64))
        for name in low
        if low[name].dtype.kind != "U"
    }


def _moments(
    rows: np.ndarray, bounds: tuple[np.ndarray, np.ndarray] | None, are_ids: bool, is_image: bool
) -> Moments:
    """An input's statistics. No column is ignored or clipped, since one that is constant may vary later."""
    seen = Moments.of(rows.reshape(-1) if is_image else rows)
    usable = bounds is not None and bounds[0].shape == np.shape(seen.mean)
    low, high = bounds if bounds and usable else (seen.low, seen.high)
    bounded = usable & (np.abs(low) < MAX_BOUND) & (np.abs(high) < MAX_BOUND)
    low, high = np.where(bounded, low, seen.low), np.where(bounded, high, seen.high)
    if are_ids:
        return Moments(seen.count, seen.mean, seen.std, low, high, seen.whole)
    spread = np.maximum(np.where(seen.constant, 0, seen.std), bounded * (high - low) / _SPREADS_IN_A_RANGE)
    spread = np.where(spread > 0, spread, 1.0)
    return Moments(
        seen.count, seen.mean, spread, seen.mean - _REACH * spread, seen.mean + _REACH * spread, seen.whole
    )
