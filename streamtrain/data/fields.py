"""The shape and dtype of a field, the recognition of images, and the syntax of `--outputs`."""

import dataclasses
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from streamtrain.data.coding import Coding
from streamtrain.data.head_kinds import HEAD_KINDS, HeadKind
from streamtrain.data.resizing import layout_of
from streamtrain.data.selection import Selection
from streamtrain.errors import StreamtrainError, unknown

MOST_COLUMNS = 512  # a larger field, such as an embedding or a point cloud, is neither sampled nor checked

_OUTPUT = re.compile(
    r"(?:(?P<name>[^=]+)=)?(?P<source>[^=@]+?)(?:@(?P<shift>[+-]?\d+))?(?::(?P<head>[^:\[\]@]+))?"
)


@dataclass(frozen=True)
class FieldSpec:
    """The shape and dtype of one step of a field. Only these two are compared and printed.

    Attributes:
        names: the name of each column of the flattened step; empty if unknown.
        units: the unit of all columns, or a unit for each if they differ; "" if unknown.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    names: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    units: str | tuple[str, ...] = dataclasses.field(default="", compare=False)

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    @property
    def is_text(self) -> bool:
        """Whether a step holds one string."""
        return self.dtype.kind in "SUTO" and self.size == 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def step_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype if self.is_numeric else 'text'}{list(self.shape)}"


Spec = dict[str, FieldSpec]


def fields_record(spec: Spec) -> dict[str, dict[str, object]]:
    return {
        name: {"shape": list(field.shape), "dtype": "str" if field.is_text else field.dtype.name}
        for name, field in spec.items()
    }


def image_layout(name: str, field: FieldSpec) -> str | None:
    """`HWC`, `CHW` or `HW` if the field holds images, else None."""
    return layout_of(name, field.shape, field.dtype) if field.is_numeric else None


def shrunk(field: FieldSpec, layout: str, longest: int) -> tuple[int, int]:
    """An image's height and width after shrinking its longer side to at most `longest`, in proportion."""
    height, width = field.shape[1:] if layout == "CHW" else field.shape[:2]
    factor = min(1.0, longest / max(height, width))
    return max(1, round(height * factor)), max(1, round(width * factor))


def is_colour(name: str, field: FieldSpec) -> bool:
    """Whether the field holds RGB images from 0 to 255."""
    layout = image_layout(name, field)
    return layout in ("HWC", "CHW") and field.dtype == np.uint8 and field.shape[layout.index("C")] == 3


@dataclass(frozen=True)
class Output:
    """One thing that the model predicts, parsed from `[NAME=]FIELD[START:STOP][@SHIFT][:HEAD]`."""

    name: str
    field: str
    part: tuple[int | None, int | None] | None  # a slice of the last axis
    shift: int
    head: str
    chunk: int = 0  # steps predicted at once, on an axis of their own; 0 for one step and no such axis
    relative: Selection | None = None  # the input whose current value is subtracted from the label
    coding: Coding | None = None  # set if the model decodes its own actions; it then holds the origins too

    @classmethod
    def parse(cls, text: str, spec: Spec) -> "Output":
        match = _OUTPUT.fullmatch(text)
        if text in spec:  # a field's own name may contain =, @, : or brackets
            name, source, shift, head = None, text, None, None
        elif match:
            name, source, shift, head = match.group("name", "source", "shift", "head")
        else:
            raise StreamtrainError(
                f"cannot read the output {text!r}. Write [NAME=]FIELD[@SHIFT][:HEAD], "
                "such as action or next=joint_positions@1:l1"
            )
        selection = Selection.parse(source, spec)
        field, part = selection.field, selection.part
        check_numeric([field], spec)
        if part and not (spec[field].shape and range(spec[field].shape[-1])[slice(*part)]):
            raise StreamtrainError(f"output {text!r} selects nothing of {field}, which is {spec[field]}")
        if head is not None and head not in HEAD_KINDS:
            raise StreamtrainError(f"output {text!r}: {unknown('head', head, HEAD_KINDS)}")
        return cls(name or source, field, part, int(shift or 0), head or _default_head(spec[field]))

    @staticmethod
    def names_head(text: str, spec: Spec) -> bool:
        """Whether the text of an output ends in `:HEAD`."""
        return text not in spec and bool((match := _OUTPUT.fullmatch(text)) and match["head"])

    @property
    def kind(self) -> HeadKind:
        return HEAD_KINDS[self.head]

    def __str__(self) -> str:
        source = str(Selection(self.field, self.part))
        name = "" if self.name == source else f"{self.name}="
        return f"{name}{source}{f'@{self.shift}' if self.shift else ''}:{self.head}"


def check_numeric(names: Collection[str], spec: Spec) -> None:
    """Reject names that are not fields, and fields that hold no numbers."""
    for name in names:
        if name not in spec:
            raise StreamtrainError(unknown("field", name, spec))
        if not spec[name].is_numeric or not spec[name].size:
            raise StreamtrainError(
                f"field {name!r} is {spec[name]} and holds no numbers. Encode it in a loader's format()."
            )


def check_inputs(names: Collection[str], spec: Spec) -> None:
    """As `check_numeric`, but a field may also hold one text for each step."""
    check_numeric([name for name in names if not (name in spec and spec[name].is_text)], spec)


def _default_head(field: FieldSpec) -> str:
    if field.dtype.kind == "b":
        return "binary"
    return "categorical" if field.dtype.kind in "iu" and field.size == 1 else "mse"
