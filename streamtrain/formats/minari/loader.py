"""Minari's datasets: one HDF5 file of episode groups, or an Arrow or Parquet file per episode."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column, Mapped, Rows
from streamtrain.data.defaults import Defaults
from streamtrain.data.fields import FieldSpec, Spec
from streamtrain.data.health.failures import Mark, field_mark, is_outcome, strongest
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.base import FileLoader
from streamtrain.formats.common.alignment import decoded
from streamtrain.formats.common.columns import Deferred, Repeated, as_text
from streamtrain.formats.common.folders import Survey, in_order
from streamtrain.formats.filetypes.arrow import Table
from streamtrain.formats.filetypes.arrow_values import is_array
from streamtrain.formats.filetypes.hdf5 import Group, group_mark
from streamtrain.formats.filetypes.images import as_frames
from streamtrain.formats.minari.catalog import Space, find_stores, holds_minari
from streamtrain.storage.files import File, Location

_TUPLE_MEMBER = re.compile(r"(?<=/)_index_([0-9]+)(?=/|$)")
_PER_ACTION = ("actions", "rewards", "terminations", "truncations")


class MinariLoader(FileLoader):
    """Minari datasets of any version and storage.

    A key is the episode's number, after the dataset's folder if there are several. The final observation,
    which has no action, is dropped. The members of a tuple are named `0`, `1` and so on.
    """

    format_name = "minari"

    def __init__(self, path: Location, **options: Any) -> None:
        super().__init__(path, **options)
        stores = find_stores(self.path)
        names = [os.path.relpath(store.folder, self.path).removesuffix("/data") for store in stores]
        if any(store.spaces != stores[0].spaces for store in stores):
            raise StreamtrainError(
                f"{self.path} holds Minari datasets with different spaces ({listing(names)}). "
                "Give the path of one."
            )
        self._stores = dict(zip(names if len(stores) > 1 else [""], stores, strict=True))

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        return holds_minari(survey)

    def list_episodes(self) -> list[str]:
        return [
            f"{name}/{number}" if name else number
            for name, store in self._stores.items()
            for number in store.episodes
        ]

    def load(self, key: str) -> Episode:
        return self._matched_by_name(key, _episode(self._fields(key)))

    def default_fields(self, spec: Spec) -> Defaults:
        spaces = next(iter(self._stores.values())).spaces
        numeric = [name for name, field in spec.items() if field.is_numeric and field.size]
        inputs = [name for name in numeric if name.partition("/")[0] == "observations"]
        actions = [name for name in numeric if name.partition("/")[0] == "actions"]
        notes = [
            f"{name} has classes below 0, so it is predicted as a number"
            for name in actions
            if name in spaces and spaces[name].lowest < 0
        ]
        if not actions:
            notes.append("the actions are not numbers: name another field with --outputs FIELD@1")
        outputs = [name + _head(spaces.get(name), spec[name]) for name in actions]
        return Defaults(tuple(inputs), tuple(outputs), notes=tuple(notes))

    def _fields(self, key: str) -> "_Hdf5Fields | _ArrowFields":
        name, _, number = key.rpartition("/")
        store = self._stores[name]
        if store.main_file:
            return _Hdf5Fields(Group.at(File.at(store.main_file), f"{store.episodes[number]}/"), store.spaces)
        return _ArrowFields(
            Table.at(File.at(os.path.join(store.folder, store.episodes[number]))), store.spaces
        )

    def _metadata_parts(self) -> Sequence[str]:
        return list(self._stores)

    def _metadata_part_of(self, key: str) -> str:
        return key.rpartition("/")[0]

    def _stated_metadata(self, part: str) -> Metadata:
        return self._stores[part].metadata

    def _stored_mark(self, key: str) -> Mark | None:
        """Success is often reported only with the final observation, which the episode's fields lack."""
        fields = self._fields(key)
        names = list(filter(is_outcome, fields.names))
        mark = field_mark({name: fields.column(name, fields.length() + 1) for name in names})
        if isinstance(fields, _Hdf5Fields):
            return strongest(mark, group_mark(fields.group.file, fields.group.prefix))
        return mark


class _Hdf5Fields:
    def __init__(self, group: Group, spaces: dict[str, Space]) -> None:
        self.group = group
        self.spaces = spaces
        self.label = f"{group.file.path}: {group.prefix.rstrip('/')}"
        self.names = _field_names(group.names)

    def length(self) -> int:
        for name, stored in self.names.items():
            if name.partition("/")[0] in _PER_ACTION and (shape := self.group.column(stored).shape):
                return shape[0]
        raise StreamtrainError(f"{self.label} has no actions")

    def column(self, name: str, length: int) -> Column:
        label, space = f"{self.label}, field {name!r}", self.spaces.get(name)
        column = self.group.column(self.names[name])
        if not (space and column.dtype == np.uint8 and column.shape[1:] == space.shape):
            column = _shaped(decoded(column, label), space.shape if space else None)
        if not column.shape:
            return Repeated(column, length)
        has_final_row = column.shape[0] == length + 1 and name.partition("/")[0] not in _PER_ACTION
        return Rows(column, 0, length) if has_final_row else column


class _ArrowFields:
    def __init__(self, table: Table, spaces: dict[str, Space]) -> None:
        self.table = table
        self.spaces = spaces
        self.names = [name for name, kind in table.types.items() if is_array(kind)]

    def length(self) -> int:
        """The number of steps. The last row holds the final observation, with padded actions and rewards."""
        return max(self.table.rows - 1, 0)

    def column(self, name: str, length: int) -> Column:
        column = self.table.column(name, 0, length)
        if column.dtype.kind == "O" and len(column.shape) == 1 and length:
            column = as_frames(column, self.table.label(name), False) or as_text(column)
        if name in self.spaces:
            return _shaped(column, self.spaces[name].shape)
        if (written := self.table.metadata(name).get(b"shape")) is not None:
            return _shaped(column, tuple(int(side) for side in re.findall(rb"[0-9]+", written)))
        # An environment may put anything in its infos, and only reading shows gaps and ragged lists.
        return ArrayColumn(column.read()) if name.startswith("infos/") else column


def _episode(fields: _Hdf5Fields | _ArrowFields) -> dict[str, Column]:
    length = fields.length()
    make = partial(fields.column, length=length)
    columns: dict[str, Column] = {}
    for name in fields.names:
        if name.partition("/")[0] in ("observations", *_PER_ACTION):
            columns[name] = Deferred(make, name)
        else:  # an info that only some steps report would otherwise make the episode unusable
            with suppress(StreamtrainError):
                column = make(name)
                if column.shape[0] == length and column.dtype.kind in "biufU":
                    columns[name] = column
    if "rewards" in columns:
        columns["rewards"] = Deferred(_as_floats, columns["rewards"])
    return columns


def _as_floats(rewards: Column) -> Column:
    """Make rewards floats. Minari stores integers for an episode whose rewards all happened to be whole."""
    return rewards if rewards.dtype.kind == "f" else Mapped(rewards, lambda rows: rows.astype(np.float64))


class _Reshaped(Column):
    def __init__(self, source: Column, shape: tuple[int, ...]) -> None:
        self.source = source
        self.shape = (source.shape[0], *shape)
        self.dtype = source.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        self.source.read_into(out.reshape(len(out), *self.source.shape[1:]), start)


def _shaped(column: Column, shape: tuple[int, ...] | None) -> Column:
    """Give a column's rows the shape of its space, if they hold that many values."""
    if shape is None or not column.shape or column.shape[1:] == shape:
        return column
    return _Reshaped(column, shape) if math.prod(column.shape[1:]) == math.prod(shape) else column


@lru_cache(maxsize=64)
def _field_names(stored: tuple[str, ...]) -> dict[str, str]:
    """The stored name of each field. A tuple's members get the names that they have in Arrow."""
    return {_TUPLE_MEMBER.sub(r"\1", name): name for name in in_order(stored)}


def _head(space: Space | None, field: FieldSpec) -> str:
    """What to append to an action's name, where its dtype alone would suggest the wrong head."""
    taken_for_class = field.dtype.kind in "iu" and field.size == 1
    if space is None:
        return ""
    if space.kind == "MultiBinary":
        return ":binary"
    if space.kind in ("Discrete", "MultiDiscrete") and space.lowest >= 0:
        return "" if taken_for_class else ":categorical"
    return ":mse" if taken_for_class else ""
