"""The attributes of a Zarr store's groups and arrays."""

import json
from typing import Any

from streamtrain.formats.zarr.store import Store


def attributes(store: Store, node: str) -> dict[str, Any]:
    """The attributes of a node, or of the root for "". Empty if they are absent or damaged."""
    for name in (".zattrs", "zarr.json"):  # of Zarr 2 and 3
        if store.version(key := f"{node}/{name}".lstrip("/")):
            try:
                stored = json.loads(store.read(key))
                return dict(stored if name == ".zattrs" else stored["attributes"])
            except (ValueError, TypeError, KeyError, RecursionError):
                break
    return {}
