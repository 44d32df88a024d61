"""Words the problems for a terminal. They are grouped by kind, so that any number of them fit a screen."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from streamtrain.data.health.kinds import EXCLUDE
from streamtrain.errors import printable, shell_word

Record = Mapping[str, Any]  # as `as_records` gives it

_MOST_LINES = {"unusable": 20, "warning": 3, "remark": 2}  # of examples, for each kind
_MOST_KEYS = 5  # in a remedy


def grouped(records: Iterable[Record], severity: str, whole_list: str) -> list[str]:
    """A text for each kind of problem of this severity. `whole_list` says where to find them all."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        if record["severity"] == severity:
            groups.setdefault(record["kind"], []).append(record)
    return [_group(group, _MOST_LINES[severity], whole_list) for group in groups.values()]


def heading(group: Sequence[Record]) -> str:
    """The kind of a group of problems, the number of episodes, and why it matters."""
    keys = _episodes(group)
    count = f", in {len(keys):,} episode{'s' * (len(keys) > 1)}" if keys else ""
    return f"{group[0]['kind']}{count}." + f" {group[0]['why']}" * (not all(it["handled"] for it in group))


def remedy(group: Sequence[Record]) -> str:
    if all(record["handled"] for record in group):
        return "It needs no action with these settings."
    keys, text = _episodes(group), str(group[0]["remedy"])
    return (
        text.replace(EXCLUDE, " ".join(["--exclude", *map(shell_word, keys)]))
        if 0 < len(keys) <= _MOST_KEYS
        else text
    )


def _episodes(group: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(it["episode"] for it in group if it["episode"] is not None))


def _group(group: Sequence[Record], most_lines: int, whole_list: str) -> str:
    lines: list[str] = []
    for shown, record in enumerate(group):
        if len(lines) >= most_lines and shown < len(group) - 1:
            lines.append(f"and {len(group) - shown:,} more ({whole_list})")
            break
        place = "" if record["episode"] is None else f"{printable(record['episode'])}: "
        lines += map(printable, f"{place}{record['kind']}: {record['message']}".split("\n"))
    if group[0]["severity"] == "remark":
        return "\n  ".join(
            [heading(group) + f" {remedy(group)}" * all(it["handled"] for it in group), *lines]
        )
    return "\n  ".join([heading(group), *lines, remedy(group)])
