"""What a policy takes and gives, in the user's own field names."""

from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class InputPort:
    name: str
    shape: tuple[int, ...]  # of one step
    dtype: str  # as the data holds it


@dataclass(frozen=True)
class OutputPort:
    name: str
    shape: tuple[int, ...]  # of one step's label
    dtype: str  # of the label
    head: str
    key: str | int  # among the Keras model's outputs
    probabilities: bool = False  # the model ends in a softmax or sigmoid, rather than in logits


@dataclass(frozen=True)
class Signature:
    """`inputs` are in the order of the Keras model's own."""

    inputs: tuple[InputPort, ...]
    outputs: tuple[OutputPort, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        inputs, outputs = (
            [{**port, "shape": tuple(port["shape"])} for port in data[side]] for side in ("inputs", "outputs")
        )
        return cls(tuple(InputPort(**port) for port in inputs), tuple(OutputPort(**port) for port in outputs))
