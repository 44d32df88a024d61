"""Column names in selections: looks them up, and carries names and units through slices and joins."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from streamtrain.data.fields import FieldSpec, Spec
from streamtrain.data.metadata import Metadata, described, metadata_in
from streamtrain.data.selection import Selection, joined
from streamtrain.errors import StreamtrainError, printable, unknown


def by_position(text: str, spec: Spec) -> str:
    """Rewrite each `FIELD[COLUMN]` or `COLUMN` in a list of selections as `FIELD[INDEX]`."""
    if text in spec:
        return text
    return ",".join(_position(part.strip(), spec) or part for part in text.split(","))


def _position(text: str, spec: Spec) -> str | None:
    with suppress(StreamtrainError):
        Selection.parse(text, spec)
        return None  # fields and indices come before column names
    for name, field in spec.items():
        if text.startswith(f"{name}[") and text.endswith("]"):
            return _indexed(name, field, text[len(name) + 1 : -1])
    owners = [name for name, field in spec.items() if text in field.names]
    if len(owners) > 1:
        choices = " or ".join(printable(f"{name}[{text}]") for name in owners)
        raise StreamtrainError(f"several fields have a column {text!r}. Write {choices}.")
    return _indexed(owners[0], spec[owners[0]], text) if owners else None


def _indexed(name: str, field: FieldSpec, column: str) -> str:
    if not field.names or len(field.shape) > 1:
        raise StreamtrainError(
            f"the last axis of field {name!r} has no names, so {column!r} selects nothing. "
            "Write FIELD[INDEX] or FIELD[START:STOP]."
        )
    if column not in field.names:
        raise StreamtrainError(f"field {name!r}: {unknown('column', column, field.names)}")
    return f"{name}[{field.names.index(column)}]" if field.shape else name


def joined_spec(parts: Sequence[Selection], spec: Spec) -> FieldSpec:
    """The spec of the selections when they are joined, with the names and units of their columns."""
    used = {part.field: spec[part.field] for part in parts}
    rows = joined(parts, {name: np.zeros((0, *field.shape), field.dtype) for name, field in used.items()})
    if len(parts) == 1 and parts[0].part is None:
        return spec[parts[0].field]
    result = FieldSpec(rows.shape[1:], rows.dtype)
    if len(result.shape) > 1:  # perhaps images, with too many columns to list
        units = {field.units for field in used.values()}
        return replace(result, units=unit if isinstance(unit := units.pop(), str) and not units else "")
    known = metadata_in(used)

    def selected(texts: dict[str, Sequence[str]]) -> list[str]:
        steps = {name: np.array(texts[name], object).reshape(1, *used[name].shape) for name in used}
        return joined(parts, steps)[0].tolist()

    names = selected({name: known.column_names(name, field.size) for name, field in used.items()})
    if len(set(names)) < len(names):  # such as the same joints in a position and a velocity
        qualified = {name: [f"{name}[{column}]" for column in field.names] for name, field in used.items()}
        names = selected(
            {name: qualified[name] or known.column_names(name, used[name].size) for name in used}
        )
    found = Metadata(
        names={"": names} if len(used) > 1 or known.names else {},
        units={"": selected({name: known.column_units(name, field.size) for name, field in used.items()})},
    )
    return described({"": result}, found)[""]
