"""Limits on the memory that reading a file may allocate. A damaged header can claim any size."""

import os

from streamtrain.errors import StreamtrainError
from streamtrain.units import format_bytes, parse_bytes

_VARIABLE = "STREAMTRAIN_MAX_BYTES"
_DEFAULT_LIMIT = 8 << 30
MAX_STEPS = 100_000_000  # in one episode
MAX_PIXELS = 2**26  # per frame, twice 8K, for decoders that allocate on their own


def _limit() -> int:
    try:
        return parse_bytes(os.environ[_VARIABLE]) if os.environ.get(_VARIABLE) else _DEFAULT_LIMIT
    except ValueError as error:
        raise StreamtrainError(f"{_VARIABLE} must be {error}") from None


def check_size(what: str, size: int) -> None:
    """Reject a size that a file claims, before allocating it. `what` names the file or field."""
    if size < 0:
        raise StreamtrainError(f"{what} claims a negative size, so it is damaged")
    if size > 1 << 20 and size > (limit := _limit()):
        raise StreamtrainError(
            f"{what} would take {format_bytes(size)}, above the limit of {format_bytes(limit)} for one read. "
            f"If the file is intact, use --window, or raise the limit with {_VARIABLE}."
        )
