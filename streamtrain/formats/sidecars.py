"""The small JSON files that describe a dataset."""

import json
from typing import Any

from streamtrain.data.limits import check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.disk import File, read_bytes, unreadable


def read_json(path: str) -> dict[str, Any]:
    """The JSON object in a file."""
    check_size(path, File.at(path).size)
    try:
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise unreadable(path, "JSON", error) from None
    if not isinstance(content, dict):
        raise StreamtrainError(f"{path} should hold a JSON object, not {type(content).__name__}")
    return content
