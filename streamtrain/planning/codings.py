"""Reads `--angles`, `--quaternions`, `--two-valued` and `--relative-to` into a `Coding` for each vector."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from streamtrain.data.coding import Coding
from streamtrain.data.column_roles import ANGLE_PERIODS
from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.data.fields import MOST_COLUMNS, FieldSpec, Output, Spec, image_layout
from streamtrain.data.selection import Selection, parse_joined
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.settings.definitions import Settings


def is_vector(name: str, field: FieldSpec) -> bool:
    """Whether the field's columns can be named in these settings."""
    return len(field.shape) <= 1 and field.size <= MOST_COLUMNS and not image_layout(name, field)


def label_spec(output: Output, spec: Spec) -> FieldSpec:
    """One step of an output's label."""
    field = spec[output.field]
    if output.part is None:
        return field
    return FieldSpec((*field.shape[:-1], len(range(field.shape[-1])[slice(*output.part)])), field.dtype)


def with_codings(
    outputs: Sequence[Output], inputs: Spec, settings: Settings, spec: Spec
) -> tuple[tuple[Output, ...], dict[str, Coding]]:
    """The outputs with their codings and origins, and the codings of the inputs that have rotations."""
    labels = {it.name: label_spec(it, spec) for it in outputs if not it.kind.discrete}
    angles, quaternions = (
        _columns(flag, texts, (inputs, labels), "input or continuous output")
        for flag, texts in (("--angles", settings.angles), ("--quaternions", settings.quaternions))
    )
    two_valued = _columns("--two-valued", settings.two_valued, (labels,), "continuous output")
    for text, _, columns in quaternions:
        if len(columns) != 4:
            raise StreamtrainError(
                f"--quaternions: {text} has {len(columns)} columns, and a quaternion has 4"
            )
    named = ((name, it) for part in (angles, quaternions, two_valued) for _, name, own in part for it in own)
    for (name, column), count in Counter(named).items():
        if count > 1:
            raise StreamtrainError(
                f"{name}[{column}] is given twice in --angles, --quaternions or --two-valued"
            )

    def coding(name: str, field: FieldSpec) -> Coding:
        owners = name, name.removeprefix(GOAL_PREFIX)
        periods = {
            column: ANGLE_PERIODS[settings.angles[text]]
            for text, owner, columns in angles
            for column in columns
            if owner in owners and column < field.size
        }
        starts = {own[0] for _, owner, own in quaternions if owner in owners and own[-1] < field.size}
        return Coding(field.size, tuple(sorted(periods.items())), tuple(sorted(starts)))

    relative = _relative_texts(settings, labels)
    coded = []
    for output in outputs:
        if output.name in labels:
            own = (it for _, owner, columns in two_valued if owner == output.name for it in columns)
            found = replace(coding(output.name, labels[output.name]), two_valued=tuple(sorted(own)))
            output = _coded(output, found, relative.get(output.name, {}), labels, inputs, settings.decode)
        coded.append(output)
    found_inputs = {name: coding(name, field) for name, field in inputs.items()}
    return tuple(coded), {name: it for name, it in found_inputs.items() if it.has_rotations}


def _columns(
    flag: str, texts: Iterable[str], sides: Sequence[Spec], kind: str
) -> list[tuple[str, str, range]]:
    """Each text, with the field and the columns that it selects. It may name both an input and an output."""
    found = []
    for text in texts:
        _parsed(flag, text, [name for side in sides for name in side], kind)
        for side in sides:
            if text in side or text.rpartition("[")[0] in side:
                selection = Selection.parse(text, side)
                found.append((text, selection.field, _selected(flag, selection, side)))
    return list(dict.fromkeys(found))


def _parsed(flag: str, text: str, names: Collection[str], kind: str) -> Selection:
    try:
        return Selection.parse(text, names)
    except StreamtrainError:
        raise StreamtrainError(f"{flag}: {unknown(kind, text.rpartition('[')[0] or text, names)}") from None


def _selected(flag: str, selection: Selection, fields: Spec) -> range:
    field = fields[selection.field]
    if not is_vector(selection.field, field):
        raise StreamtrainError(
            f"{flag} needs a vector of up to {MOST_COLUMNS} numbers, but {selection.field} is {field}"
        )
    if not (columns := range(field.size)[slice(*selection.part or (None,))]):
        raise StreamtrainError(f"{flag}: {selection} selects nothing of {selection.field}, which is {field}")
    return columns


def _relative_texts(settings: Settings, labels: Spec) -> dict[str, dict[Selection, str]]:
    found: dict[str, dict[Selection, str]] = {}
    for name, text in settings.relative_to.items():
        selection = _parsed("--relative-to", name, labels, "continuous output")
        found.setdefault(selection.field, {})[selection] = text
    return found


def _coded(
    output: Output,
    coding: Coding,
    relative: Mapping[Selection, str],
    labels: Spec,
    inputs: Spec,
    decode: bool,
) -> Output:
    """Give an output its coding. Without any need for one, the loader subtracts its origin instead."""
    try:
        origins = {
            part: (Selection.parse(text, inputs),)
            if text.rpartition("[")[0] in inputs
            else parse_joined(text, inputs)
            for part, text in relative.items()
        }
    except StreamtrainError as error:
        raise StreamtrainError(f"--relative-to takes an input of the policy: {error}") from None
    by_column = any(part.part or len(sources) > 1 for part, sources in origins.items())
    needed = by_column or output.kind.needs_decoder or coding != Coding(coding.size)
    field = labels[output.name]
    if not needed and not (decode and field.size <= MOST_COLUMNS and not image_layout(output.field, field)):
        return replace(output, relative=next((sources[0] for sources in origins.values()), None))
    if field.size > MOST_COLUMNS or image_layout(output.field, field):
        raise StreamtrainError(f"output {output} is {field}, but it can have at most {MOST_COLUMNS} numbers")
    pairs: dict[int, tuple[str, int]] = {}
    for part, sources in origins.items():
        columns = _selected("--relative-to", part, labels)
        theirs = [(it.field, column) for it in sources for column in _selected("--relative-to", it, inputs)]
        if len(theirs) != len(columns):
            raise StreamtrainError(
                f"--relative-to: {part} has {len(columns)} columns, but {relative[part]} has {len(theirs)}"
            )
        pairs |= dict(zip(columns, theirs, strict=True))
    for start in coding.quaternions:
        if 0 < len(pairs.keys() & range(start, start + 4)) < 4:
            raise StreamtrainError(
                f"--relative-to must take all or none of the quaternion {output.name}[{start}:{start + 4}]"
            )
    return replace(output, coding=replace(coding, origins=tuple((at, *pairs[at]) for at in sorted(pairs))))
