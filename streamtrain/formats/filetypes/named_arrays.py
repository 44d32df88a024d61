"""One way to list the named arrays of HDF5 and npz files."""

import math
from contextlib import suppress

from streamtrain.data.columns import Column
from streamtrain.data.health.failures import Mark
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.attributes import from_attributes, is_metadata
from streamtrain.formats.common.columns import broken, read_whole
from streamtrain.formats.common.folders import HDF5_SUFFIXES, suffix
from streamtrain.formats.filetypes.npz import read_members
from streamtrain.storage.files import COLUMN_BYTES, File, known, read_bytes

ARRAY_SUFFIXES = (*HDF5_SUFFIXES, ".npz")

_LARGEST_ATTRIBUTE = 10_000  # values

Stored = dict[str, Column]


def stored_arrays(file: File) -> Stored:
    """The arrays of a file as columns. Only their headers are read."""
    if _is_npz(file):
        return read_members(file)
    from streamtrain.formats.filetypes.hdf5 import Group  # so that reading npz does not import h5py

    group = Group(file, "/")
    stored: Stored = {}
    for name in group.names:
        try:
            stored[name] = group.locate(name)
        except StreamtrainError as error:
            stored[name] = broken(str(error))
    return stored


def stored_metadata(file: File) -> Metadata:
    """What an HDF5 file's attributes say. An npz file has none, so small arrays such as `fps` stand in."""
    return known.get((file, "metadata")) or known.put((file, "metadata"), _metadata(file), 2 * COLUMN_BYTES)


def attribute_mark(file: File) -> Mark | None:
    """How the episode in an HDF5 file ended, according to the file's attributes."""
    if _is_npz(file):
        return None
    from streamtrain.formats.filetypes.hdf5 import group_mark

    return group_mark(file, "/")


def attribute_instruction(file: File) -> str | None:
    if _is_npz(file):
        return None
    from streamtrain.formats.filetypes.hdf5 import group_instruction

    return group_instruction(file, "/")


def _metadata(file: File) -> Metadata:
    if _is_npz(file):
        stored = read_members(file)
        general = {}
        for name in filter(is_metadata, stored):
            with suppress(StreamtrainError):
                if math.prod(stored[name].shape) <= _LARGEST_ATTRIBUTE:
                    general[name] = read_whole(stored[name])
        return from_attributes(general, {name: {} for name in stored})
    from streamtrain.formats.filetypes.hdf5 import Group

    return Group(file, "/").metadata()


def _is_npz(file: File) -> bool:
    kind = suffix(file.path)
    return kind == ".npz" or (kind not in HDF5_SUFFIXES and read_bytes(file.path, 2) == b"PK")
