"""The base class of policies, which map one observation to one action and keep state between steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError, check_whole, listing
from streamtrain.runtime.signature import InputPort, Signature

Arrays = dict[str, np.ndarray]
State = list[Any]

RAW_SUFFIX = " (raw)"  # after an output's name, for the network's raw output, such as logits


class Policy(ABC):
    """Call `reset()` at the start of each episode, then `policy(observation)` once a step.

    The members with an underscore are for streamtrain's own rollouts, which step several episodes at once.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._rng = np.random.default_rng()
        self.reset()

    @property
    def _most_episodes(self) -> int | None:
        """The most episodes that `_step` can take at once, or None for any number."""
        return None

    @abstractmethod
    def _initial_state(self, count: int) -> State:
        """The state of `count` episodes that are about to begin."""

    @abstractmethod
    def _step(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        """Advance several episodes at once. Every array has one row per episode, and noise is among them."""

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode. A seed makes the following draws of sampling heads repeatable."""
        if seed is not None:
            self._rng = noise_generator(seed)
        self._state = self._initial_state(1)

    def __call__(self, observation: Mapping[str, Any]) -> Arrays:
        """Take one step of raw values, with no batch or time axis, and return outputs in the data's units.

        A categorical output is its class index, and a binary one is 0 or 1. An output with no axis is a
        NumPy scalar. Fields that the policy does not use are ignored. A rejected observation leaves the
        state unchanged.
        """
        arrays = checked(self.signature, observation)
        if self.signature.noise:
            arrays |= draw_noise(self.signature, self._rng)
        outputs, self._state = self._step(arrays, self._state)
        return {name: rows[0] for name, rows in outputs.items()}

    def _warm_up(self) -> None:
        """Take one step and reset, so that the first real step is not slower than the rest."""
        self({port.name: np.zeros(port.shape, port.dtype) for port in self.signature.inputs})
        self.reset()

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in self.signature.inputs)
        outputs = ", ".join(f"{port.name}: {port.head}{list(port.shape)}" for port in self.signature.outputs)
        return f"Policy({inputs} -> {outputs})"


def noise_generator(seed: int) -> np.random.Generator:
    """The generator of a policy's noise. It differs from `default_rng(seed)`, which environments use."""
    check_whole("`seed`", seed, 0)
    return np.random.default_rng([seed, 1])


def draw_noise(signature: Signature, rng: np.random.Generator, count: int = 1) -> Arrays:
    return {
        port.name: (rng.standard_normal if port.distribution == "normal" else rng.random)(
            (count, *port.shape), np.float32
        )
        for port in signature.noise
    }


def checked(signature: Signature, observation: Mapping[str, Any]) -> Arrays:
    """Check an observation, and return it as a batch of one in the dtypes that the policy was trained on."""
    if not isinstance(observation, Mapping):
        entries = listing(f"{port.name!r}: ..." for port in signature.inputs)
        raise StreamtrainError(f"a policy takes a dict, {{{entries}}}, not {type(observation).__name__}")
    arrays = {}
    for port in signature.inputs:
        if port.name not in observation:
            observation = dict(_unnested(observation))
        if port.name in observation:
            arrays[port.name] = _checked_value(port, observation[port.name])[None]
        elif port.optional:
            arrays[port.name] = np.ones((1, *port.shape), port.dtype)
        else:
            missing = listing(
                repr(it.name) for it in signature.inputs if it.name not in observation and not it.optional
            )
            raise StreamtrainError(f"the dict lacks {missing}. Its keys: {listing(map(repr, observation))}")
    return arrays


def _unnested(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value, and each item of a nested dict or tuple under its field name, such as `obs/pos`."""
    for key, value in values.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping | tuple):
            items = value if isinstance(value, Mapping) else dict(enumerate(value))
            yield from _unnested(items, f"{prefix}{key}/")


def _checked_value(port: InputPort, given: Any) -> np.ndarray:
    try:
        value = np.asarray(given)
    except ValueError as error:
        raise StreamtrainError(f"field {port.name!r} is not an array: {error}") from None
    if value.dtype.kind not in "biuf":
        raise StreamtrainError(f"field {port.name!r} must hold numbers, not {value.dtype}")
    if value.shape != port.shape:
        if value.size != 1 or value.ndim > 1 or port.shape not in ((), (1,)):
            hint = " Give no batch or time axis." * (value.ndim > len(port.shape))
            raise StreamtrainError(
                f"field {port.name!r} has shape {value.shape}, but one step of it is {port.shape}.{hint}"
            )
        value = value.reshape(port.shape)
    if value.dtype.kind == "f" and np.count_nonzero(np.isfinite(value)) < value.size:  # faster than all()
        raise StreamtrainError(f"field {port.name!r} holds NaN or an infinite value")
    if value.dtype == port.dtype:
        return value
    with np.errstate(invalid="ignore", over="ignore"):
        converted = value.astype(port.dtype)
    if converted.dtype.kind == "f":
        intact = bool(np.isfinite(converted).all())
    else:
        unit_range = (
            port.dtype == "uint8" and value.ndim > 1 and value.dtype.kind == "f" and 0 < value.max() <= 1
        )
        intact = not unit_range and (converted == value).all()
    if not intact:
        raise StreamtrainError(
            f"field {port.name!r} was {port.dtype} in training, but holds {value.dtype} values from "
            f"{value.min():g} to {value.max():g}. Give raw values, such as whole pixels from 0 to 255: "
            "the policy scales them itself."
        )
    return converted
