"""What the names in a CSV header say: which columns form a vector, and their units."""

import re
from collections.abc import Collection, Mapping

from streamtrain.data.metadata import Metadata
from streamtrain.formats.csv.table import PLAIN_UNIT

_NUMBERED = re.compile(
    r"(?P<stem>.*?[^\W\d_])[_. ]?(?:\[(?P<bracketed>[0-9]+)\]|(?P<number>[0-9]+))"
    r"(?P<rest>[_.][^\W\d]+)?(?: ?[(\[].*[)\]])?"
)
# Round brackets also hold remarks, such as (left), so only a known unit counts there.
_BRACKETED_UNIT = re.compile(
    rf"(?P<name>.+?) ?(?:\[(?P<square>[^\d\[\]][^\[\]]*)\]"
    rf"|\((?P<round>{PLAIN_UNIT}|degrees|radians|seconds|met(?:er|re)s)\))"
)
_SUFFIXED_UNIT = re.compile(r".+_(deg|rad|mm|cm|ms|ns|Nm)")


def numbered_columns(names: Collection[str]) -> dict[str, tuple[str, ...]]:
    """The columns that are numbered from 0 or 1 without a gap, in numeric order, by their common name."""
    groups: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            number = int((match["bracketed"] or match["number"])[:9])
            groups.setdefault(match["stem"] + (match["rest"] or ""), []).append((number, name))
    vectors = {}
    for stem, group in groups.items():
        numbers, members = zip(*sorted(group), strict=True)
        is_run = numbers[0] <= 1 and numbers == tuple(range(numbers[0], numbers[0] + len(numbers)))
        if is_run and len(members) > 1 and stem not in names:
            vectors[stem] = members
    return vectors


def header_metadata(header: Mapping[str, str], fields: Collection[str]) -> Metadata:
    """The names and units of `fields`, given each column's entry in the row of units, by its header."""
    vectors = numbered_columns(header)
    names, units = {}, {}
    for field in fields:
        members = [_name_and_unit(name, header.get(name, "")) for name in vectors.get(field, [field])]
        units[field] = [unit for _, unit in members]
        if field in vectors:
            names[field] = [name for name, _ in members]
    return Metadata(None, names, units)


def _name_and_unit(heading: str, unit: str) -> tuple[str, str]:
    if match := _BRACKETED_UNIT.fullmatch(heading):
        heading, unit = match["name"], match["square"] or match["round"]
    elif match := _SUFFIXED_UNIT.fullmatch(heading):
        unit = unit or match[1]
    return heading, "" if unit == "-" else unit
