"""HDF5 datasets whose values are in other files. If such a file is gone, the library reads zeros."""

from collections.abc import Hashable
from typing import Any

from h5py import h5d, h5g, h5l

from streamtrain.data.limits import check_depth
from streamtrain.errors import StreamtrainError
from streamtrain.formats.filetypes.hdf5_handles import name_bytes, name_text, open_handle
from streamtrain.storage.files import File
from streamtrain.storage.links import referenced_file


def has_sources(settings: Any) -> bool:
    """Whether a dataset with these creation properties is virtual, or keeps its bytes in raw files."""
    return settings.get_layout() == h5d.VIRTUAL or settings.get_external_count() > 0


def check_sources(file: File, name: str) -> None:
    """Raise an error that names the source of a dataset that is missing or incomplete."""
    try:
        _check(file, name, (), set())
    except StreamtrainError as error:
        raise _elsewhere(file, name, error) from None


def check_link(file: File, handle: Any, name: str) -> None:
    """If `name` or a group above it is a link into another file, check that it leads somewhere."""
    root = h5g.open(handle, b"/")  # `links` does not keep it open
    links, parts = root.links, name.strip("/").split("/")
    for path in (name_bytes("/".join(parts[: depth + 1])) for depth in range(len(parts))):
        if path not in root:
            return
        if links.get_info(path).type == h5l.TYPE_EXTERNAL:
            other, target = map(name_text, links.get_val(path))
            try:
                source = referenced_file(file, other, "HDF5_EXT_PREFIX")
                with open_handle(source, target) as inner:
                    h5g.get_objinfo(inner, name_bytes(target))
            except StreamtrainError as error:
                raise _elsewhere(file, name, error) from None


def _elsewhere(file: File, name: str, error: Exception) -> StreamtrainError:
    return StreamtrainError(f"{file.path}: field {name.strip('/')!r} is stored elsewhere, and {error}")


def _check(file: File, name: str, above: tuple[Hashable, ...], checked: set[Hashable]) -> None:
    place = file.identity, name.strip("/")
    if place in above:
        raise StreamtrainError(f"{name.strip('/')!r} in {file.path} contains itself")
    if place in checked:
        return
    checked.add(place)
    check_depth(file.path, len(above))
    with open_handle(file, name) as handle:
        check_link(file, handle, name)
        dataset = h5d.open(handle, name_bytes(name))
        settings = dataset.get_create_plist()
        _check_raw_files(
            file, settings, dataset.get_space().get_simple_extent_npoints() * dataset.dtype.itemsize
        )
        count = settings.get_virtual_count() if settings.get_layout() == h5d.VIRTUAL else 0
        sources = [
            (settings.get_virtual_filename(it), settings.get_virtual_dsetname(it)) for it in range(count)
        ]
    for other, target in dict.fromkeys(sources):
        if "%b" not in other + target:  # such a pattern stands for as many files as there are
            source = (
                file if other == "." else referenced_file(file, other.replace("%%", "%"), "HDF5_VDS_PREFIX")
            )
            _check(source, target, (*above, place), checked)


def _check_raw_files(file: File, settings: Any, size: int) -> None:
    for number in range(settings.get_external_count()):
        other, offset, length = settings.get_external(number)
        source, length = referenced_file(file, name_text(other), "HDF5_EXTFILE_PREFIX"), min(length, size)
        if source.size < offset + length:
            raise StreamtrainError(f"{source.path} is truncated: it ends before byte {offset + length:,}")
        size -= length
