"""Turning the bytes of a user's text file into a string."""

import math
from collections.abc import Sequence

_ENCODINGS = ("utf_8", "utf_16", "utf_32", "cp1252")


def decode(data: bytes, other_encodings: Sequence[str] = ()) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 with a byte-order mark, or Windows-1252. Raises ValueError otherwise."""
    from charset_normalizer import from_bytes  # slow to import, and most commands read no text file

    # The library's statistics misjudge short files and tables of numbers. A sample of one byte switches them
    # off, so that the choice depends only on which encodings can decode all of the data.
    match = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=[*_ENCODINGS, *other_encodings],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)
