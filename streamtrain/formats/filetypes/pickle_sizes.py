"""Checking the sizes that a pickle declares, before the unpickler allocates memory for them."""

import mmap
import pickle
import pickletools
import re

from streamtrain.data.limits import check_size
from streamtrain.storage.files import File

_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# The opcodes that are followed by a count of bytes, and that count's width.
_COUNTED = {
    op.code.encode("latin1"): _WIDTHS[op.arg.n]
    for op in pickletools.opcodes
    if op.arg and op.arg.n in _WIDTHS
} | {pickle.FRAME: 8}


def _harmless_run() -> re.Pattern[bytes]:
    """A pattern for opcodes that declare no size. It is many times faster than `pickletools.genops`."""
    codes: dict[bytes, bytes] = {}
    for op in pickletools.opcodes:
        code = op.code.encode("latin1")
        if code in _COUNTED or code in (pickle.STOP, pickle.PUT, pickle.LONG_BINPUT):
            continue
        if op.arg and op.arg.n == pickletools.UP_TO_NEWLINE:
            argument = rb"[^\n]*\n" * (2 if code in (pickle.GLOBAL, pickle.INST) else 1)
        else:
            argument = b"." * (op.arg.n if op.arg else 0)
        codes[argument] = codes.get(argument, b"") + re.escape(code)
    choices = [b"[%b]%b" % (alike, argument) for argument, alike in sorted(codes.items())]
    small_indices = [pickle.LONG_BINPUT + rb"..[\x00-\x0f]\x00", pickle.PUT + rb"\d{1,6}\n"]
    return re.compile(b"(?:%b){0,1000}" % b"|".join(choices + small_indices), re.DOTALL)


_HARMLESS = _harmless_run()


def check_claims(file: File, at: int = 0) -> None:
    """Raise ValueError if a declared size exceeds the file. Other damage is left to the unpickler."""
    check_size(f"{file.path}, which can only be read whole,", file.size)
    with file.open() as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        check_claims_in(data, at)


def check_claims_in(data: mmap.mmap | bytes, at: int = 0) -> None:
    while run := _HARMLESS.match(data, at):
        start, at = at, run.end()
        code = data[at : at + 1]
        if code in _COUNTED:
            first = at + 1 + _COUNTED[code]
            count = int.from_bytes(data[at + 1 : first], "little")
            if first + count > len(data):
                raise ValueError(f"it claims {count:,} more bytes at byte {at:,} of {len(data):,}")
            at = first if code == pickle.FRAME else first + count
        elif code in (pickle.LONG_BINPUT, pickle.PUT):
            at = _past_index(data, at)
        elif at == start:
            return


def _past_index(data: mmap.mmap | bytes, at: int) -> int:
    """Check a memo index, and return its end. The unpickler's memo grows to the largest index."""
    if data[at : at + 1] == pickle.PUT:
        stop = data.find(b"\n", at, at + 32) + 1
        index = int(data[at + 1 : stop])
    else:
        stop = at + 5
        index = int.from_bytes(data[at + 1 : stop], "little")
    if index > len(data):
        raise ValueError(f"it claims {index:,} objects in {len(data):,} bytes")
    return stop
