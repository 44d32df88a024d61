"""A policy's inputs and outputs, by field name. The fields of the ports are keys in stored files."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from streamtrain.data.resizing import layout_of
from streamtrain.data.text import TextCoding

Arrays = dict[str, np.ndarray]

# After an output's name:
NOISE_SUFFIX = " (noise)"  # its random input
RAW_SUFFIX = " (raw)"  # the network's raw output, such as logits
PLAN_SUFFIX = " (plan)"  # the whole chunk
LIMITED_SUFFIX = " (limited)"  # the columns that a limit has changed

HOLDS = ("last", "zero")


@dataclass(frozen=True)
class InputPort:
    name: str
    shape: tuple[int, ...]  # of one step
    dtype: str  # as the data holds it
    optional: bool = False  # all ones if it is left out, such as a mask of legal actions
    names: tuple[str, ...] = field(default=(), compare=False)  # of the columns; empty if unknown
    units: str | tuple[str, ...] = field(default="", compare=False)  # of all columns, or of each
    # The demonstrated range: of each column, or of all for an image or a large field. Empty if unknown.
    low: tuple[float, ...] = field(default=(), compare=False)
    high: tuple[float, ...] = field(default=(), compare=False)
    text: TextCoding | None = None  # the caller gives a string, which this turns into `shape` and `dtype`

    @cached_property
    def layout(self) -> str | None:
        return layout_of(self.name, self.shape, self.dtype)

    @property
    def kind(self) -> str:
        """What the caller gives, for messages."""
        return "text" if self.text else f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Motion:
    """How the columns of a flattened continuous output behaved in the demonstrations."""

    step: tuple[float, ...]  # the largest change from one step to the next
    gap: tuple[float, ...]  # the largest distance from the state column that it follows
    follows: tuple[tuple[int, str, int], ...]  # a column, an input, and that input's column
    hold: tuple[str | None, ...]  # what keeps the robot still: one of HOLDS, or None if that is unknown
    periods: tuple[float, ...]  # 0 unless it is an angle that wraps
    quaternions: tuple[int, ...]  # the first column of each
    two_valued: tuple[int, ...]


@dataclass(frozen=True)
class Limits:
    """What each column of a flattened output is kept within, or None where it is free."""

    low: tuple[float | None, ...]
    high: tuple[float | None, ...]
    step: tuple[float | None, ...]  # from the previous command; for an episode's first, from the state
    gap: tuple[float | None, ...]  # from the state, for the first action of each later plan


@dataclass(frozen=True)
class OutputPort:
    name: str
    shape: tuple[int, ...]  # of one step's action
    dtype: str  # of the label
    head: str
    key: str | int  # its key or position among the Keras model's outputs
    probabilities: bool = False  # the model ends in a softmax or sigmoid, rather than in logits
    chunk: int = 0  # steps that the model predicts at once; 0 for one step and no such axis
    execute: int = 1  # steps between two chunks
    ensemble: float | None = None  # average overlapping chunks, the i-th oldest with weight exp(-this * i)
    relative: str | None = None  # the input, or slice of one, that is added to the model's values
    bounds: tuple[tuple[float, ...], ...] = ()  # the lowest and the highest action, flattened
    noise_distribution: str | None = None  # for a sampling head; see `NoisePort`
    noise_shape: tuple[int, ...] = ()
    decoded: bool = False  # the Keras model itself gives one step's action; see `ActionDecoder`
    names: tuple[str, ...] = field(default=(), compare=False)  # of the columns; empty if unknown
    units: str | tuple[str, ...] = field(default="", compare=False)  # of all columns, or of each
    low: tuple[float, ...] = field(default=(), compare=False)  # as for an input
    high: tuple[float, ...] = field(default=(), compare=False)
    motion: Motion | None = field(default=None, compare=False)
    limits: Limits | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (self.chunk, *self.shape) if self.chunk else self.shape

    @property
    def noise(self) -> "NoisePort | None":
        name = self.name + NOISE_SUFFIX
        if self.noise_distribution:
            return NoisePort(name, self.noise_shape, self.noise_distribution)
        # Format version 1 stores only the name of these two heads. Do not add heads here.
        if self.head == "flow":
            return NoisePort(name, self.label_shape, "normal")
        return NoisePort(name, (1,), "uniform") if self.head == "mixture" else None


@dataclass(frozen=True)
class NoisePort:
    """Random float32 numbers that a sampling head takes at each step, beside the observation."""

    name: str
    shape: tuple[int, ...]
    distribution: str  # standard `normal`, or `uniform` from 0 to 1


@dataclass(frozen=True)
class Signature:
    """The ports of a policy. `inputs` are in the same order as the Keras model's inputs."""

    inputs: tuple[InputPort, ...]
    outputs: tuple[OutputPort, ...]
    rate: float | None = field(default=None, compare=False)  # the steps per second that it was trained at
    remembers: bool = field(default=False, compare=False)  # its actions depend on earlier observations
    # The inputs that the policy makes from the caller's fields, each as a selection such as `pos,vel[0:3]`.
    define: Mapping[str, str] = field(default_factory=dict, compare=False)
    # For a policy trained on ROS bags: how their topics became its inputs. See `RosInputs`.
    alignment: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @cached_property
    def noise(self) -> tuple[NoisePort, ...]:
        return tuple(port.noise for port in self.outputs if port.noise)

    @cached_property
    def horizon(self) -> int:
        """The number of steps for which one plan has every output."""
        return min((port.chunk or 1 for port in self.outputs), default=1)

    def executing(self, execute: int | None, ensemble: float | None) -> "Signature":
        """A copy with other values of `--execute` and `--ensemble`, which the weights do not depend on."""
        outputs = (
            replace(port, execute=execute or (port.chunk if ensemble is None else 1), ensemble=ensemble)
            if port.chunk
            else port
            for port in self.outputs
        )
        return replace(self, outputs=tuple(outputs))

    def to_json(self) -> dict[str, Any]:
        """What is unknown, and noise that the head's name implies, is left out, as in the first release."""
        data = asdict(self)
        for port, entry in zip(self.outputs, data["outputs"], strict=True):
            if port.noise == replace(port, noise_distribution=None).noise:
                del entry["noise_distribution"], entry["noise_shape"]
        later = (
            "rate",
            "remembers",
            "define",
            "alignment",
            "decoded",
            "names",
            "units",
            "low",
            "high",
            "motion",
            "limits",
            "text",
        )
        for entry in (data, *data["inputs"], *data["outputs"]):
            for name in [name for name in later if not entry.get(name, True)]:
                del entry[name]
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Signature":
        inputs, outputs = (
            [{key: _with_tuples(value) for key, value in port.items()} for port in data[side]]
            for side in ("inputs", "outputs")
        )
        for port in inputs:
            port["text"] = TextCoding(**port["text"]) if port.get("text") else None
        for port in outputs:
            for name, kind in (("motion", Motion), ("limits", Limits)):
                port[name] = kind(**port[name]) if port.get(name) else None
        ports = tuple(InputPort(**port) for port in inputs), tuple(OutputPort(**port) for port in outputs)
        mappings = (dict(data.get(name, {})) for name in ("define", "alignment"))
        return cls(*ports, data.get("rate"), data.get("remembers", False), *mappings)


def column_name(port: InputPort | OutputPort, column: int) -> str:
    """A column as messages name it, such as `state[2] (elbow)`."""
    place = f"{port.name}[{column}]" if port.shape else port.name
    return f"{place} ({port.names[column]})" if column < len(port.names) else place


def column_unit(port: InputPort | OutputPort, column: int) -> str:
    return port.units if isinstance(port.units, str) else port.units[column]


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value
