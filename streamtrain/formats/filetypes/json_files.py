"""The small JSON files that describe a dataset."""

import json
from collections.abc import Iterator
from typing import Any

from streamtrain.data.limits import check_size
from streamtrain.storage.files import File, read_bytes, unreadable


def read_json(path: str) -> dict[str, Any]:
    """The JSON object in a file."""
    return _parsed(path, _content(path))


def read_json_lines(path: str) -> Iterator[dict[str, Any]]:
    """The JSON object on each line that is not blank."""
    for number, line in enumerate(_content(path).splitlines(), 1):
        if line.strip():
            yield _parsed(path, line, f"line {number}: ")


def _content(path: str) -> bytes:
    check_size(path, File.at(path).size)
    return read_bytes(path)


def _parsed(path: str, text: bytes, where: str = "") -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, "JSON", f"{where}{error}") from None
    if not isinstance(value, dict):
        raise unreadable(path, "JSON", f"{where}expected a JSON object, not {type(value).__name__}")
    return value
