"""The rate, and the names and units of columns, from a LeRobot dataset's `info.json`."""

from typing import Any

from streamtrain.data.metadata import Metadata
from streamtrain.formats.lerobot.cameras import depth_unit
from streamtrain.formats.lerobot.catalog import Catalog


def catalog_metadata(catalog: Catalog) -> Metadata:
    names: dict[str, Any] = {}
    units: dict[str, Any] = {"timestamp": "s"}
    for field, feature in catalog.features.items():
        if feature.get("dtype") in ("image", "video"):  # its names are those of its axes
            units[field] = depth_unit(catalog, field)
            continue
        found, shape = _flattened(feature.get("names")), feature.get("shape")
        if not (isinstance(shape, list) and 1 < len(shape) == len(found)):  # also names of axes
            names[field] = found
        units[field] = feature.get("units") or feature.get("unit") or units.get(field)
    return Metadata(catalog.info.get("fps"), names, units)


def _flattened(names: Any, depth: int = 3) -> list[Any]:
    """Names come as `[...]`, `[[...]]`, `{"motors": [...]}`, several such groups, or `{name: index}`."""
    if not depth or not isinstance(names, dict | list):
        return [names]
    if isinstance(names, dict):
        if all(type(index) is int for index in names.values()):
            return sorted(names, key=names.__getitem__)
        groups = {group: _flattened(inner, depth - 1) for group, inner in names.items()}
        flat = [name for inner in groups.values() for name in inner]
        if all(isinstance(name, str) for name in flat) and len(set(flat)) < len(flat):  # two arms alike
            return [f"{group}.{name}" for group, inner in groups.items() for name in inner]
        return flat
    return [name for inner in names for name in _flattened(inner, depth - 1)]
