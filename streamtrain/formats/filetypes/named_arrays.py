"""One way to list the named arrays of HDF5 and npz files."""

from streamtrain.data.columns import Column
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.columns import broken
from streamtrain.formats.common.folders import HDF5_SUFFIXES, suffix
from streamtrain.formats.filetypes.npz import read_members
from streamtrain.storage.files import File, read_bytes

ARRAY_SUFFIXES = (*HDF5_SUFFIXES, ".npz")

Stored = dict[str, Column]


def stored_arrays(file: File) -> Stored:
    """The arrays of a file as columns. Only their headers are read."""
    kind = suffix(file.path)
    if kind == ".npz" or (kind not in HDF5_SUFFIXES and read_bytes(file.path, 2) == b"PK"):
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
