"""The text of the settings for a user's own losses, metrics and optimiser, which may be given as objects.

Settings hold such an object as `<name>`, so that a resumed run can tell that it needs the object again.
"""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

_ENTRY = re.compile(r"(?:([^/=][^=]*)=)?(.*)", re.DOTALL)


def name_and_source(entry: str) -> tuple[str, str]:
    """Split `[NAME=]SOURCE`."""
    name, source = _ENTRY.fullmatch(entry).groups("")  # type: ignore[union-attr]
    return name.strip(), source.strip()


def is_object(source: str) -> bool:
    return source.startswith("<")


def is_code(source: str) -> bool:
    """Whether the source names a file or a module, rather than an object or one of Keras's own."""
    return ":" in source or source.endswith(".py")


def name_objects(values: dict[str, Any], objects: dict[str, Any]) -> None:
    """Turn these settings among `values` into text, and put the objects in `objects` under their texts."""

    def text(item: Any) -> str:
        if isinstance(item, str):
            return item
        name = re.sub(r"\W", "", getattr(item, "__name__", type(item).__name__))
        keys = (f"<{name}{f'_{number}' * (number > 1)}>" for number in count(1))
        return next(key for key in keys if objects.setdefault(key, item) is item)

    for setting in ("loss", "metrics"):
        if (given := values.get(setting)) is not None:
            values[setting] = [
                f"{name}{'=' * bool(name)}{text(item)}"
                for name, items in (given.items() if isinstance(given, Mapping) else [("", given)])
                for item in (items if isinstance(items, list | tuple) else [items])
                if item is not None
            ]
    if values.get("optimizer") is not None:
        values["optimizer"] = text(values["optimizer"])
    if isinstance(options := values.get("optimizer_options"), Mapping):
        values["optimizer_options"] = {
            name: ",".join(map(str, it)) if isinstance(it, list | tuple) else str(it)
            for name, it in options.items()
        }
