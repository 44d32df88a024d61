"""A policy's inputs and outputs, by field name. The fields of the ports are keys in stored files."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

NOISE_SUFFIX = " (noise)"  # after an output's name, for its random input


@dataclass(frozen=True)
class InputPort:
    name: str
    shape: tuple[int, ...]  # of one step
    dtype: str  # as the data holds it
    optional: bool = False  # all ones if it is left out, such as a mask of legal actions
    names: tuple[str, ...] = field(default=(), compare=False)  # of the columns; empty if unknown
    units: str | tuple[str, ...] = field(default="", compare=False)  # of all columns, or of each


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

    @cached_property
    def noise(self) -> tuple[NoisePort, ...]:
        return tuple(port.noise for port in self.outputs if port.noise)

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
            if not port.decoded:
                del entry["decoded"]
        for entry in (data, *data["inputs"], *data["outputs"]):
            for name in [name for name in ("rate", "names", "units") if not entry.get(name, True)]:
                del entry[name]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        inputs, outputs = (
            [{**port, "shape": tuple(port["shape"]), **meaning_in(port)} for port in data[side]]
            for side in ("inputs", "outputs")
        )
        for port in outputs:
            port["bounds"] = tuple(map(tuple, port.get("bounds", ())))
            port["noise_shape"] = tuple(port.get("noise_shape", ()))
        ports = tuple(InputPort(**port) for port in inputs), tuple(OutputPort(**port) for port in outputs)
        return cls(*ports, data.get("rate"))


def meaning_in(entry: dict[str, Any]) -> dict[str, Any]:
    """The names and units of a stored port."""
    units = entry.get("units", "")
    return {
        "names": tuple(entry.get("names", ())),
        "units": units if isinstance(units, str) else tuple(units),
    }
