"""Finds and removes the parts of the cache home, for `streamtrain cache`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from streamtrain.errors import StreamtrainError
from streamtrain.storage.cache import DATASETS, sources_of
from streamtrain.storage.cache_home import cache_folder, own_parts, stored_files
from streamtrain.storage.downloads import DOWNLOADS
from streamtrain.storage.files import as_path

_SHARED = {"index": "(indexes of HDF5 files)", DOWNLOADS: "(downloaded files)"}


class Part(NamedTuple):
    name: str
    size: int
    used: float  # the time at which it was last read or written
    paths: list[Path]


def cached_parts(datasets: Sequence[str]) -> list[Part]:
    """The parts that hold any file, last used first. With `datasets`, only those at or under them."""
    sources = {folder: sources_of(folder) for folder in own_parts(cache_folder(DATASETS))}
    for dataset in datasets:
        if not any(_is_within(source, dataset) for own in sources.values() for source in own):
            raise StreamtrainError(f"nothing is cached for {dataset}. `streamtrain cache` lists what is.")
    named = [
        (", ".join(own) or "(unfinished)", [folder])
        for folder, own in sources.items()
        if not datasets or any(_is_within(source, dataset) for source in own for dataset in datasets)
    ]
    if not datasets:
        named += [(name, own_parts(cache_folder(folder))) for folder, name in _SHARED.items()]
    parts = [
        Part(name, sum(it.size for it in files), max(it.used for it in files), paths)
        for name, paths in named
        if (files := list(stored_files(*paths)))
    ]
    return sorted(parts, key=lambda part: -part.used)


def _is_within(source: str, dataset: str) -> bool:
    wanted, found = (str(as_path(it, resolve_links=True)).rstrip("/") + "/" for it in (dataset, source))
    return found.startswith(wanted)


def clear(parts: Sequence[Part]) -> None:
    for path in (path for part in parts for path in part.paths):
        for file in stored_files(path):
            try:
                file.path.unlink(missing_ok=True)
            except OSError as error:
                raise StreamtrainError(f"cannot remove {file.path}: {error.strerror}") from None
        for folder, _, _ in os.walk(path, topdown=False):
            with suppress(OSError):  # a run may have written to it meanwhile
                os.rmdir(folder)
