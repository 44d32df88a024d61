"""Remembers which parts of a file have passed their checksum, so that each version is verified once."""

from collections.abc import Callable

from streamtrain.storage.files import COLUMN_BYTES, File, known
from streamtrain.storage.index import Index

_LEAST_SHARED_BYTES = 16 << 20  # for a smaller file, an entry on disk would cost more than it saves


def verify_once(file: File, part: str, verify: Callable[[], None]) -> None:
    """Call `verify`, which raises for a damaged part, unless the part has passed before.

    For a large file that holds across processes and runs, and for a small one within the process.
    """
    if known.get(key := (file, part, "verified")):
        return
    index = Index.of(file) if file.size >= _LEAST_SHARED_BYTES else None
    if not (index and index.facts(group := f"checksum of {part}")):
        verify()
        if index:
            index.add(group, "verified", "")
    known.put(key, True, COLUMN_BYTES)
