"""Parses selections of fields: `FIELD`, `FIELD[START:STOP]`, or several of these joined with commas."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from streamtrain.errors import StreamtrainError, unknown

_PART = re.compile(r"(?P<field>.+)\[(?!\])(?P<start>-?\d+)?(?P<colon>:(?P<stop>-?\d+)?)?\]")


@dataclass(frozen=True)
class Selection:
    field: str
    part: tuple[int | None, int | None] | None = None  # start and stop on the last axis

    @classmethod
    def parse(cls, text: str, names: Collection[str]) -> "Selection":
        match = None if text in names else _PART.fullmatch(text)
        field = match["field"] if match else text
        if field not in names:
            raise StreamtrainError(unknown("field", field, names))
        if not match:
            return cls(field)
        start, stop = (None if end is None else int(end) for end in match.group("start", "stop"))
        if not match["colon"] and start is not None:
            stop = start + 1 or None
        return cls(field, (start, stop))

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Select from the `[N, ...]` values of the field."""
        if self.part is None:
            return rows
        if rows.ndim < 2 or not range(rows.shape[-1])[slice(*self.part)]:
            raise StreamtrainError(f"{self} selects nothing of {self.field}, which is {list(rows.shape[1:])}")
        return rows[..., slice(*self.part)]

    def __str__(self) -> str:
        ends = ("" if end is None else end for end in self.part or ())
        return self.field + ("[{}:{}]".format(*ends) if self.part else "")


def parse_joined(text: str, names: Collection[str]) -> tuple[Selection, ...]:
    """Parse a list such as `a,b[0:3]`. A field's own name may contain a comma."""
    parts = [text] if text in names else [part.strip() for part in text.split(",")]
    return tuple(Selection.parse(part, names) for part in parts)


def joined(selections: Sequence[Selection], fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Concatenate the selections from `[N, ...]` fields along the last axis."""
    parts = [selection.take(fields[selection.field]) for selection in selections]
    if len(parts) == 1:
        return parts[0]
    parts = [part[:, None] if part.ndim == 1 else part for part in parts]
    if len({part.shape[1:-1] for part in parts}) > 1:
        shapes = (f"{name} {list(part.shape[1:])}" for name, part in zip(selections, parts, strict=True))
        raise StreamtrainError(f"cannot join {' and '.join(shapes)}: all axes but the last must agree")
    return np.concatenate(parts, axis=-1)
